"""Data sets through the `datasets` library: `hf://OWNER/NAME[/CONFIG][@REVISION]:SPLIT`.

A local data set folder goes in the name's place, as `hf://./folder:train` or `hf:///abs:train`.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rcp

__all__ = ["local_dataset"]

_FORM = re.compile(r"hf://(?P<path>.+):(?P<split>\w[\w.-]*(\[[^\]]*\])?)", re.DOTALL)
_PROBE_SECONDS = 8


def local_dataset(folder: Path, split: str) -> Any:
    """One split of a data set's folder, as a `datasets.Dataset`."""
    return HubSplit(os.path.abspath(folder), None, None, split).load()


@dataclass(frozen=True)
class HubSplit:
    path: str
    config: str | None
    revision: str | None
    split: str

    @classmethod
    def parse(cls, key: str, location: str) -> HubSplit:
        """Quick and offline. `key` names the setting in errors."""
        usage = "Write it like hf://wmt/wmt14/de-en:train, or hf://./folder:train."
        if not (match := _FORM.fullmatch(location)):
            raise rcp.SettingError(key, f"{location} names no split", usage)
        path, split = match["path"], match["split"]
        if os.path.isabs(path):
            if os.path.isdir(path):
                return cls(path, None, None, split)
            if (Path(path).parent / "README.md").is_file():
                return cls(str(Path(path).parent), Path(path).name, None, split)
            raise rcp.SettingError(key, f"there is no data set folder {path}", "Correct the path.")
        name, _, revision = path.partition("@")
        parts = name.split("/")
        if len(parts) not in (2, 3) or not all(parts):
            raise rcp.SettingError(key, f"{name} is not OWNER/NAME or OWNER/NAME/CONFIG", usage)
        return cls(
            "/".join(parts[:2]), parts[2] if len(parts) == 3 else None, revision or None, split
        )

    def __str__(self) -> str:
        return f"hf://{self.path}{f'/{self.config}' if self.config else ''}:{self.split}"

    def load(self, streaming: bool = False) -> Any:
        """A `datasets.Dataset`, memory-mapped from its cache, or an `IterableDataset`."""
        local = os.path.isabs(self.path)
        if not local:
            self._probe()
        with self._explained(local):
            import datasets

            if not os.isatty(2):
                datasets.disable_progress_bars()
            if Path(self.path, "dataset_dict.json").is_file() and local:
                saved = datasets.load_from_disk(self.path)
                if self.split not in saved:
                    raise ValueError(f"its splits are {', '.join(map(str, saved))}")
                return saved[self.split].to_iterable_dataset() if streaming else saved[self.split]
            return datasets.load_dataset(
                self.path,
                self.config,
                split=self.split,
                revision=self.revision,
                streaming=streaming,
            )

    def _probe(self) -> None:
        """Offline, `datasets` retries for a long time before it gives up. Ask once instead."""
        import huggingface_hub
        from huggingface_hub.constants import HF_HOME

        def letters(name: str) -> str:
            return re.sub(r"[\W_]", "", name.lower())

        home = Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"))
        if any(letters(folder.name) == letters(self.path) for folder in home.glob("*")):
            return  # An earlier download may serve.
        with self._explained(local=False):
            huggingface_hub.dataset_info(self.path, revision=self.revision, timeout=_PROBE_SECONDS)

    @contextlib.contextmanager
    def _explained(self, local: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library passes on the errors of many others.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            where, remedy = " from the Hugging Face Hub", (
                "Check the name, the network and `hf auth login`, or point the setting at local"
                " files with --set. data.valid and data.test may also be none."
            )  # fmt: skip
            if local:
                where, remedy = "", "Check the folder's files, configuration and splits."
            raise rcp.InputError(f"cannot load {self}{where}: {cause}", remedy) from error
