"""What the command line asks of the workers, beyond the recipe."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rcp._errors import InputError


@dataclass(frozen=True)
class Request:
    folder: Path
    stop_after: int | None = None
    accept_changes: bool = False

    def arguments(self) -> tuple[str, ...]:
        stop = () if self.stop_after is None else (f"--stop-after={self.stop_after}",)
        return (str(self.folder.absolute()), *stop, *["--accept-changes"] * self.accept_changes)

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Request:
        parser = argparse.ArgumentParser(prog="rcp worker")
        parser.add_argument("folder", type=Path)
        parser.add_argument("--stop-after", type=int)
        parser.add_argument("--accept-changes", action="store_true")
        return cls(**vars(parser.parse_args(arguments)))

    def refusal(self, differences: Sequence[str]) -> InputError:
        listed = "".join(f"\n  {difference}" for difference in differences)
        return InputError(
            f"{self.folder} was trained with other settings or data:{listed}",
            "Choose another --out for a new run, or pass --accept-changes to go on with these.",
        )
