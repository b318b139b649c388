"""Checkpoint folders: published whole, checked when read, and deleted only once replaced."""

from __future__ import annotations

import json
import re
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rcp._errors import InputError, RunError
from rcp._run.disk import sync, writing
from rcp._run.state import State

FORMAT = 1
_NAME = re.compile(r"step-(\d{8,})")


class Damaged(RunError):
    pass


def check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version}, and this rcp reads format {FORMAT}", "Upgrade rcp."
        )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Read the manifest, and check every file against it."""
        file = path / "manifest.json"
        try:
            manifest = json.loads(file.read_bytes())
            if manifest.pop("crc32") != _manifest_checksum(manifest):
                raise ValueError("its checksum does not match")
            check_format(manifest["format"], path)
            for name, expected in manifest["files"].items():
                if _checksum(file := path / name) != expected:
                    raise ValueError("its size or checksum does not match")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, PermissionError):
                raise RunError(f"cannot read {file}: {error.strerror}", "Mend that.") from None
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise Damaged(
                f"{file} is damaged: {cause}", "Restore it from a copy, or use another checkpoint."
            ) from None
        return cls(path, State(**manifest["state"]))


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest sound checkpoint. It is an error if there are only damaged ones."""
        faults = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open(self.path(step))
            except Damaged as fault:
                faults.append(fault.cause)
                continue
            for cause in faults:
                warn(f"{cause}. Using {checkpoint.path.name} instead.")
            return checkpoint
        if faults:
            raise RunError(
                "\n".join([*faults, "No sound checkpoint is left."]),
                f"Restore one from a copy, or move {self.root} away to train from the start.",
            )
        return None

    def tidy(self, latest: int) -> None:
        """Remove what a killed save left, and set the damaged ones after `latest` aside."""
        for leftover in self.root.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        for path in (self.path(step) for step in self.steps() if step > latest):
            with writing(path):
                path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))

    def aside(self, step: int) -> Path:
        """Where a checkpoint is written before it is published."""
        return self.root / f".{self.path(step).name}.partial"

    def publish(self, state: State) -> None:
        aside, path = self.aside(state.step), self.path(state.step)
        files = {file.name: _checksum(file) for file in sorted(aside.iterdir())}
        manifest = {"format": FORMAT, "step": state.step, "state": asdict(state), "files": files}
        # Through JSON first, so that the checksum is of what will be read back.
        manifest = json.loads(json.dumps(manifest))
        manifest["crc32"] = _manifest_checksum(manifest)
        (aside / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        for file in (*aside.iterdir(), aside):
            sync(file)
        aside.rename(path)
        sync(self.root)

    def rotate(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                # Renamed first: a kill must not leave half a checkpoint under a real name.
                shutil.rmtree(self.path(step).rename(self.aside(step)))

    def choose(self, which: str, latest: Checkpoint, keep: int) -> list[Checkpoint]:
        """The checkpoints whose mean is `"best"`, `"last"`, `"average"` or a step's number."""
        best, last = latest.state.best_step, latest.state.step
        if which == "average":
            first = last - latest.state.stage_step
            steps = [step for step in self.steps() if first < step < last][::-1][: keep - 1]
            steps = [*reversed(steps), last]
        elif which in ("best", "last"):
            steps = [best if which == "best" and best is not None else last]
        elif which.isdecimal() and int(which) in self.steps():
            steps = [int(which)]
        else:
            kept = ", ".join(map(str, self.steps()))
            raise InputError(
                f"{self.root} has no checkpoint '{which}'",
                f"Choose from: best, last, average, {kept}.",
            )
        return [latest if step == last else Checkpoint.open(self.path(step)) for step in steps]


def _checksum(path: Path) -> dict[str, int]:
    crc = size = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc, size = zlib.crc32(block, crc), size + len(block)
    return {"bytes": size, "crc32": crc}


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
