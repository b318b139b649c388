"""Talking to the user: on standard error, with a copy in `run.log`."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rcp._secrets import redacted

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Console:
    """Processes other than the first are `silent`."""

    def __init__(self, log_file: Path | None = None, silent: bool = False) -> None:
        self._log_file = log_file
        self._silent = silent
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        if self._silent:
            return
        text = redacted(text)
        self.record(text)
        if self._bar:
            self._bar.console.out(printable(text), highlight=False)
        else:
            with contextlib.suppress(OSError):  # A closed terminal must not end the run.
                print(printable(text), file=sys.stderr, flush=True)

    def record(self, text: str) -> None:
        if self._log_file and not self._silent:
            with (
                contextlib.suppress(OSError),
                self._log_file.open("a", encoding="utf-8", errors="replace") as file,
            ):
                file.write(printable(redacted(text)) + "\n")

    def routine(self, text: str) -> None:
        """A line that the live display makes needless on a terminal."""
        (self.record if self._bar else self.say)(text)

    def show(self, fraction: float, text: str) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=fraction, description=text)

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """On a terminal, keep what `show` is given in a line below all else."""
        if self._silent or not sys.stderr.isatty():
            yield
            return
        from rich import console, progress

        columns = progress.BarColumn(12), progress.TextColumn("{task.description}", markup=False)
        terminal = console.Console(stderr=True)
        with progress.Progress(
            *columns, console=terminal, transient=True, refresh_per_second=4, redirect_stdout=False
        ) as bar:
            bar.add_task("starting", total=1)
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None


def printable(text: str) -> str:
    """Text from data must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24:,}d {hours % 24}h"
    return (
        f"{hours}h {minutes:02}m"
        if hours
        else f"{minutes}m {whole:02}s"
        if minutes
        else f"{whole}s"
    )


def figures(metrics: Mapping[str, float | None]) -> str:
    def shown(value: float | None) -> str:
        return "nan" if value is None else f"{value:.2f}" if abs(value) >= 13 else f"{value:.4f}"

    return "  ".join(f"{name} {shown(value)}" for name, value in metrics.items())
