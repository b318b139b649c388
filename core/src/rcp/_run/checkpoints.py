"""Checkpoint folders: published whole, checked when read, and deleted only once replaced."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rcp._errors import InputError, RunError
from rcp._run.disk import checksum, sync, write_whole, writing
from rcp._run.state import State

FORMAT = 1
MANIFEST = "manifest.json"
_FROZEN = "frozen.txt"
_NAME = re.compile(r"step-(\d{8,})")


class Damaged(RunError):
    pass


def refuse_newer(version: object, newest: int, path: Path) -> None:
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{path} has format {version}, and this rcp reads formats up to {newest}",
            "Upgrade rcp. Nothing was changed.",
        )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State

    @classmethod
    def open(cls, path: Path, to_resume: bool = False) -> Checkpoint:
        """Read the manifest, and check the weights against it, or to resume, every file."""
        manifest = _read_manifest(path)
        for name, expected in manifest["files"].items():
            with _reading(path / name):
                is_needed = to_resume or not name.startswith(("optimizer", "engine."))
                if is_needed and checksum(path / name) != expected:
                    raise ValueError("its size or checksum does not match")
        return cls(path, State.stored(manifest["state"]))

    def digest(self) -> str:
        files = _read_manifest(self.path)["files"]
        return f"{_seal({n: sums for n, sums in files.items() if n.startswith('model')}):08x}"

    def frozen(self) -> list[Path]:
        return _frozen(self.path)


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._frozen_checksum = functools.cache(checksum)

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def glance(self) -> State | None:
        """The newest state that can be read, without the cost of checking its tensors."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return State.stored(_read_manifest(self.path(step))["state"])
        return None

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest valid checkpoint. It is an error if there are only damaged ones."""
        faults = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open(self.path(step), to_resume=True)
            except Damaged as fault:
                faults.append(fault.cause)
                continue
            for cause in faults:
                warn(f"{cause}. Using {checkpoint.path.name} instead.")
            return checkpoint
        if faults:
            raise RunError(
                "\n".join([*faults, "No checkpoint is left to resume from."]),
                "Restore one from a copy. Or start a new run, from any weights that are left with"
                " train.init_from.",
            )
        return None

    def tidy(self, latest: int) -> None:
        """Remove what a killed save left, and set the damaged ones after `latest` aside."""
        for leftover in self.root.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        for leftover in self.root.glob("step-*/.*.partial"):
            with writing(leftover):
                leftover.unlink()
        for path in (self.path(step) for step in self.steps() if step > latest):
            with writing(path):
                path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))

    def aside(self, step: int) -> Path:
        """Where a checkpoint is written before it is published."""
        return self.root / f".{self.path(step).name}.partial"

    def publish(self, state: State) -> None:
        aside = self.aside(state.step)
        files = {file.name: checksum(file) for file in sorted(aside.iterdir())}
        frozen = [file for folder in _frozen(aside) for file in sorted(folder.iterdir())]
        files |= {f"../{f.parent.name}/{f.name}": self._frozen_checksum(f) for f in frozen}
        (aside / MANIFEST).write_text(_manifest(state, files))
        for file in (*frozen, *_frozen(aside), *aside.iterdir(), aside):
            sync(file)
        aside.rename(self.path(state.step))
        sync(self.root)

    def amend(self, state: State) -> None:
        """Replace the state of a published checkpoint, whose tensors stay."""
        path = self.path(state.step)
        write_whole(path / MANIFEST, _manifest(state, _read_manifest(path)["files"]))
        sync(path)

    def surplus(self, keep: int, spared: Collection[int]) -> list[int]:
        return [step for step in self.steps()[:-keep] if step not in spared]

    def rotate(self, keep: int, spared: Collection[int]) -> None:
        for step in self.surplus(keep, spared):
            # Renamed first: a kill must not leave half a checkpoint under a real name. On NFS a
            # file that someone is reading cannot go yet, and is left to `tidy`.
            shutil.rmtree(self.path(step).rename(self.aside(step)), ignore_errors=True)

    def way_back(self, suspect: int) -> str:
        """Advice for a run whose last update to change the weights, `suspect`, may be the ruin."""
        steps = self.steps()
        if not (valid := [n for n in steps if n < suspect] or [n for n in steps if n == suspect]):
            return "No trained checkpoint was saved."
        later = " To go on from it, delete the later ones." if valid[-1] != steps[-1] else ""
        return f"The last good checkpoint is {self.path(valid[-1])}.{later}"

    def choose(self, which: str, state: State, keep: int) -> list[Checkpoint]:
        """The checkpoints whose mean is `"best"`, `"last"`, `"average"` or a step's number."""
        last = state.step
        if which == "average":
            earlier = [n for n in state.averaged or self.steps() if 0 < last - n < state.stage_step]
            steps = [*earlier, last][-keep:]
        elif which in ("best", "last"):
            steps = [state.best_step if which == "best" and state.best_step is not None else last]
        elif which.isdecimal() and int(which) in self.steps():
            steps = [int(which)]
        else:
            kept = ", ".join(map(str, self.steps()))
            raise InputError(
                f"{self.root} has no checkpoint '{which}'",
                f"Choose from: best, last, average, {kept}.",
            )
        return [Checkpoint.open(self.path(step)) for step in steps]

    def last_state(self) -> State:
        """Unlike `glance`, it never passes an earlier checkpoint off as the last."""
        if not (steps := self.steps()):
            raise InputError(f"{self.root.parent} has no checkpoint", "Train it with `rcp run`.")
        return State.stored(_read_manifest(self.path(steps[-1]))["state"])


def _frozen(checkpoint: Path) -> list[Path]:
    """The folder of weights that it shares with the other checkpoints, if any."""
    file = checkpoint / _FROZEN
    return [checkpoint.parent / Path(file.read_text()).name] if file.exists() else []


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    """A fault of the file system is not damage: that would set a valid checkpoint aside."""
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise Damaged(
            f"{file} is damaged: {cause}",
            "Restore it from a copy, or name another checkpoint's folder. `rcp run` goes on from"
            " the latest one that is whole.",
        ) from None
    except OSError as error:
        raise RunError(f"cannot read {file}: {error.strerror}", "Mend that.") from None


def _read_manifest(folder: Path) -> dict[str, Any]:
    with _reading(folder / MANIFEST):
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        stored = manifest.pop("crc32", None)
        # A newer format may be sealed in another way. If it is this one's seal that a flipped bit
        # in the number has broken, that is damage.
        if stored != _seal({**manifest, "format": FORMAT}):
            refuse_newer(manifest["format"], FORMAT, folder)
        if stored != _seal(manifest):
            raise ValueError("its checksum does not match")
    return manifest


def _manifest(state: State, files: dict[str, Any]) -> str:
    manifest = {"format": FORMAT, "step": state.step, "state": asdict(state), "files": files}
    # Through JSON first, so that the checksum is of what will be read back.
    manifest = json.loads(json.dumps(manifest))
    return json.dumps({**manifest, "crc32": _seal(manifest)}, indent=2) + "\n"


def _seal(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
