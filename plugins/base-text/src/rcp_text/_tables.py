"""Rows of TSV and CSV files."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import rcp
from rcp_text.lines import MAX_LINE_CHARACTERS, read_lines
from rcp_text.locations import format_of

_TITLE_LINES = 20
_NAME = re.compile(r"[^\W\d]\w*+(?:[.-]\w++)*+")
# A lone surrogate, which no decoded text holds.
_HIDDEN_RETURN = "\udc0d"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def table_rows(
    path: Path, fields: Sequence[str], headerless: bool
) -> Iterator[tuple[str, dict[str, str] | rcp.InputError]]:
    """Each row's place, and its cells by column or its fault. See `Records.read`."""
    rows = _cells(path)
    start, header = next(rows, (0, []))
    lowered = {field.lower(): field for field in fields}
    header = [name.strip() for name in header]
    if not set(fields) <= set(header):
        header = [lowered.get(name.lower(), name) for name in header]
    if assumed := start and not set(fields) <= set(header):
        if not headerless or len(header) != len(fields) or set(fields) & set(header):
            separator = "tabs" if format_of(path) == ".tsv" else "commas"
            raise rcp.InputError(
                f"{path}:{start}: expected a header with {', '.join(fields)}, and found"
                f" {len(header)} column(s): {str(header)[:200]}",
                f"Put the header first, with {separator} between columns; or name other fields.",
            )
        below = [_are_names(cells) for _, cells in islice(rows, _TITLE_LINES)]
        if _are_names(header) and below.count(False) > below.count(True):
            raise rcp.InputError(
                f"{path}:{start}: {str(header)[:200]} looks like a header, but not one with"
                f" {', '.join(fields)}",
                "Name its columns in data.source and data.target. If it is text, add a header.",
            )
        header, rows = list(fields), _cells(path)
    if twice := [field for field in fields if header.count(field) > 1]:
        raise rcp.InputError(f"{path}:{start}: two columns are named {twice[0]}", "Rename one.")
    for number, cells in rows:
        if assumed and number <= _TITLE_LINES and {c.strip().lower() for c in cells} == {*lowered}:
            raise rcp.InputError(
                f"{path}:{number}: this looks like the header, but is not the first line",
                "Remove the lines above it.",
            )
        place = f"{path}:{number}"
        if len(cells) == len(header):
            yield place, dict(zip(header, cells, strict=True))
        else:
            cause = f"{place}: {len(cells)} column(s), not {len(header)}"
            remedy = "Remove separators and line breaks from the text, or save it as JSON lines."
            yield place, rcp.InputError(cause, remedy)


def _are_names(cells: Sequence[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells)


def _cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    return _tsv_cells(path) if format_of(path) == ".tsv" else _csv_cells(path)


def _tsv_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """In a corpus a quotation mark is text, so only a spreadsheet's unmistakable ones are undone.

    That is a quoted cell with doubled marks inside, and any quoted cell below a quoted header.
    """
    all_quoted = None
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip(" \t"):
            continue
        cells = line.split("\t")
        if all_quoted is None:
            all_quoted = all(re.fullmatch(r'"[\w.#-]*"', cell) for cell in cells)
        if all_quoted or '""' in line:
            cells = [
                cell[1:-1].replace('""', '"')
                if (all_quoted or '""' in cell[1:-1]) and _QUOTED.fullmatch(cell)
                else cell
                for cell in cells
            ]
        yield number, cells


def _csv_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(map(_for_csv, read_lines(path)), strict=True)
    try:
        for cells in filter(any, reader):
            yield reader.line_num, [cell.replace(_HIDDEN_RETURN, "\r") for cell in cells]
    except csv.Error as error:
        raise rcp.InputError(f"{path}:{reader.line_num}: {error}", "Check its quotes.") from None


def _for_csv(line: str) -> str:
    """`csv` would take a return inside the line for its end."""
    inner = line.rstrip("\r")
    return inner.replace("\r", _HIDDEN_RETURN) + line[len(inner) :] + "\n"
