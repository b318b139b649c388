"""Tables and messages for a terminal or a pipe."""

from __future__ import annotations

import re
from collections.abc import Sequence

import click

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    click.echo(_printable(text), err=True)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines. Nothing is cut, so that a pipe gets every figure."""
    cells = [[_printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def show(lines: Sequence[str]) -> None:
    """The first line is the heading."""
    click.secho(lines[0], bold=True)
    for line in lines[1:]:
        click.echo(line)


def _printable(text: str) -> str:
    """Text from someone's run folder must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
