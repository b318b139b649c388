"""A run folder's layout, ownership and locks."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from rcp import _plugins
from rcp._errors import InputError
from rcp._hooks import SPECS
from rcp._recipe.resolved import Recipe
from rcp._recipe.source import Source
from rcp._run.checkpoints import FORMAT, Checkpoints, check_format
from rcp._run.disk import replace_text, to_json, writing
from rcp._run.metrics import Metrics
from rcp._secrets import redacted


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.recipe_file = self.path / "recipe.toml"
        # A resumed run's recipe waits here until the workers have found that it fits.
        self.launch_file = self.path / ".launch.toml"
        self.log_file = self.path / "run.log"
        self.result_file = self.path / "result.json"
        self.failure_file = self.path / ".failure"
        self.assets = self.path / "assets"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = Metrics(self.path / "metrics.jsonl")
        self._marker = self.path / "run.json"

    def __str__(self) -> str:
        with contextlib.suppress(ValueError, OSError):
            return str(self.path.relative_to(Path.cwd()))
        return str(self.path)

    @property
    def exists(self) -> bool:
        return "rcp_format" in self.record()

    def record(self) -> dict[str, Any]:
        """`run.json`: the folder's format, and the changes accepted along the way."""
        record = _read_json(self._marker)
        if "rcp_format" in record:
            check_format(record["rcp_format"], self.path)
        return record

    def check_claim(self) -> None:
        if self.exists or not self.path.exists():
            return
        if not self.path.is_dir() or any(p.suffix != ".partial" for p in self.path.iterdir()):
            raise InputError(
                f"{self} exists and is not a run folder", "Choose a new or empty folder with --out."
            )

    def claim(self) -> None:
        """Make the folder, unless something that is not a run is in the way."""
        self.check_claim()
        if not self.exists:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            replace_text(self._marker, to_json({"rcp_format": FORMAT, "changes": []}, 2))

    def note_changes(self, step: int, changes: Sequence[str]) -> None:
        record = self.record()
        record["changes"] += [{"step": step, "change": change} for change in changes]
        replace_text(self._marker, to_json(record, 2))

    @contextlib.contextmanager
    def lock(self, holder: str) -> Iterator[None]:
        """The system drops the lock with its process, however that ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / f".{holder}.lock")
        with writing(self.path):
            try:
                # Long enough for the workers of a command that was just killed to follow it.
                lock.acquire(timeout=2)
            except Timeout:
                raise InputError(
                    f"{self} is in use by a running rcp",
                    "Wait for it, stop it, or choose another --out.",
                ) from None
        try:
            yield
        finally:
            lock.release()

    def write_recipe(self, recipe: Recipe, file: Path) -> None:
        document = recipe.document()
        for tables in (document, *document.get("stages", ())):
            for table in (tables[kind] for kind in SPECS if kind in tables):
                if local := _plugins.local_file(table.get("use", "")):
                    table["use"] = f"./{self._keep_code(local[0])}:{local[1]}"
        replace_text(file, tomli_w.dumps(document))

    def read_recipe(self, overrides: Sequence[str] = ()) -> Recipe:
        return Source(self.recipe_file, overrides).resolve()

    def result(self) -> dict[str, Any]:
        return _read_json(self.result_file)

    def write_result(self, result: dict[str, Any]) -> None:
        replace_text(self.result_file, to_json(result, 2))

    def write_failure(self, recipe: Recipe, message: str) -> None:
        with contextlib.suppress(Exception):  # The disk may be the failure.
            self.write_result(
                {
                    "status": "failed",
                    "recipe": recipe.name,
                    "profile": recipe.profile,
                    "steps": max(self.checkpoints.steps(), default=0),
                    "error": redacted(message),
                    "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
                }
            )

    def _keep_code(self, source: Path) -> str:
        content = source.read_bytes()
        relative = Path("code", hashlib.sha256(content).hexdigest()[:8], source.name)
        copy = self.path / relative
        if not copy.is_file() or copy.read_bytes() != content:
            with writing(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
        return relative.as_posix()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
