"""Named fields from JSON lines, TSV, CSV, Parquet, plain text and Hub data sets."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import rcp
from rcp_text.cache import content_digest, digest
from rcp_text.demo import DemoSplit
from rcp_text.hub import HubSplit
from rcp_text.lines import MAX_LINE_CHARACTERS, read_lines
from rcp_text.locations import find_files, format_of, is_hub, listed

STRUCTURED = (".jsonl", ".ndjson", ".json", ".tsv", ".csv", ".parquet")
_TITLE_LINES = 20

Row = tuple[str, Any]
"""A record's place, for messages, and its content."""


@dataclass
class BadRecords:
    """Lets up to `limit` unreadable records of one file be skipped, and counts them."""

    limit: int
    log: Callable[[str], None]
    count: int = 0

    def skip(self, error: rcp.InputError) -> None:
        if self.count >= self.limit:
            raise rcp.InputError(
                error.cause,
                f"{error.remedy} To skip such records, raise data.max_bad_records, which is"
                f" {self.limit:,}.",
            )
        self.count += 1
        self.log(f"Skipping {error.cause}")


@dataclass(frozen=True)
class Records:
    """One file, Hub split or demo split, read as a stream."""

    origin: Path | HubSplit | DemoSplit

    @classmethod
    def find(cls, key: str, locations: str | Sequence[str] | None) -> list[Records]:
        """Quick and offline, so fit for `check_inputs`. `key` names the setting in errors."""
        found: list[Records] = []
        for location in listed(locations):
            if is_hub(location):
                found.append(cls(HubSplit.parse(key, location)))
            elif location.startswith("demo://"):
                found.append(cls(DemoSplit.parse(key, location)))
            else:
                found += map(cls, find_files(key, location))
        return found

    @cached_property
    def fingerprint(self) -> str:
        """Follows the content and the format, not the path."""
        if isinstance(self.origin, Path):
            return digest([format_of(self.origin), content_digest(self.origin)])
        if isinstance(self.origin, DemoSplit):
            return digest(self.origin.documents())
        files = [content_digest(Path(file["filename"])) for file in self._dataset.cache_files]
        return digest([files or self._dataset._fingerprint, self.origin.split])

    def read(
        self, fields: Sequence[str], headerless: bool = False, bad: BadRecords | None = None
    ) -> Iterator[tuple[str, ...]]:
        """The `fields` of every record as text, numbers included.

        A field may be nested (`"translation.en"`); a bare name is also looked for one level down.
        A table's first line is its header; with `headerless`, one that has exactly as many columns
        as there are fields may do without. Any other file is plain text, with a record per line.
        """
        for place, row in self.rows(fields, headerless, bad):
            try:
                yield tuple(_text(row, field, place) for field in fields)
            except rcp.InputError as error:
                _skip(error, bad)

    def rows(
        self, fields: Sequence[str], headerless: bool = False, bad: BadRecords | None = None
    ) -> Iterator[Row]:
        """Each record's place and unchecked content."""
        path = self.origin
        if isinstance(path, DemoSplit):
            return _numbered(path, [[{"text": text} for text in path.documents()]])
        if isinstance(path, HubSplit):
            batches = self._dataset.with_format("arrow").iter(1000)
            return _numbered(path, (batch.to_pylist() for batch in batches))
        match format_of(path):
            case ".jsonl" | ".ndjson" | ".json":
                return _json_rows(path, bad)
            case ".tsv" | ".csv":
                return _table_rows(path, fields, headerless)
            case ".parquet":
                return _numbered(path, _parquet_batches(path))
        if len(fields) != 1:
            raise rcp.InputError(
                f"{path} is plain text, which cannot hold {' and '.join(fields)}",
                f"Give a file that ends in one of: {', '.join(STRUCTURED)}.",
            )
        lines = enumerate(read_lines(path, strict=not bad), 1)
        return ((f"{path}:{number}", {fields[0]: line}) for number, line in lines)

    @cached_property
    def _dataset(self) -> Any:
        assert isinstance(self.origin, HubSplit)
        return self.origin.load()


def _skip(error: rcp.InputError, bad: BadRecords | None) -> None:
    if not bad:
        raise error
    bad.skip(error)


def _numbered(origin: object, batches: Iterable[list[Any]]) -> Iterator[Row]:
    for number, row in enumerate(chain.from_iterable(batches), 1):
        yield f"{origin}, record {number}", row


def _parquet_batches(path: Path) -> Iterator[list[Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1000):
            yield batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise rcp.InputError(
            f"{path} is not a sound Parquet file: {error}", "Fetch it again."
        ) from None


def _json_rows(path: Path, bad: BadRecords | None) -> Iterator[Row]:
    lines = enumerate(read_lines(path, strict=not bad), 1)
    first = True
    for number, line in lines:
        if not line.strip():
            continue
        if first and line.lstrip().startswith("["):
            parts, size = [line], len(line)
            for _, more in lines:
                parts.append(more)
                if (size := size + len(more)) > 4 * MAX_LINE_CHARACTERS:
                    raise rcp.InputError(
                        f"{path} is too large for one array", "Save it as JSON lines."
                    )
            yield from _numbered(path, [_parse_json("\n".join(parts), path, number)])
        else:
            try:
                yield f"{path}:{number}", _parse_json(line, path, number)
            except rcp.InputError as error:
                _skip(error, bad)
        first = False


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise rcp.InputError(
            f"{path}:{line + getattr(error, 'lineno', 1) - 1}: not valid JSON:"
            f" {getattr(error, 'msg', error)}",
            "Each line must be one whole object, or the file one array of them.",
        ) from None


def _table_rows(path: Path, fields: Sequence[str], headerless: bool) -> Iterator[Row]:
    rows = _cells(path)
    start, header = next(rows, (0, []))
    header = [name.strip() for name in header]
    if guessed := start and not set(fields) <= set(header):
        named = {name.lower().strip('"') for name in header} & {field.lower() for field in fields}
        if not headerless or len(header) != len(fields) or named:
            separator = "tabs" if format_of(path) == ".tsv" else "commas"
            raise rcp.InputError(
                f"{path}:{start}: expected a header with {', '.join(fields)}, and found"
                f" {len(header)} column(s): {str(header)[:200]}",
                f"Put the header first, with {separator} between columns; or name other fields.",
            )
        header, rows = list(fields), _cells(path)
    lowered = {name.lower() for name in header} if guessed else None
    if twice := [field for field in fields if header.count(field) > 1]:
        raise rcp.InputError(f"{path}:{start}: two columns are named {twice[0]}", "Rename one.")
    for number, cells in rows:
        if number <= _TITLE_LINES and {cell.strip().lower() for cell in cells} == lowered:
            raise rcp.InputError(
                f"{path}:{number}: this looks like the header, but is not the first line",
                "Remove the lines above it.",
            )
        if len(cells) != len(header):
            raise rcp.InputError(
                f"{path}:{number}: {len(cells)} column(s), not {len(header)}",
                "Remove separators and line breaks from the text, or save it as JSON lines.",
            )
        yield f"{path}:{number}", dict(zip(header, cells, strict=True))


def _cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    if format_of(path) == ".tsv":
        # In text corpora a quotation mark is text, so TSV has no quoting.
        for number, line in enumerate(read_lines(path), 1):
            if line.strip(" "):
                yield number, line.split("\t")
        return
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader((line + "\n" for line in read_lines(path)), strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if cells)
    except csv.Error as error:
        raise rcp.InputError(f"{path}:{reader.line_num}: {error}", "Check its quotes.") from None


def _text(row: Any, field: str, place: str) -> str:
    if not isinstance(row, Mapping):
        raise rcp.InputError(f"{place}: not an object", f'Write records like {{"{field}": "..."}}.')
    try:
        value = row[field] if field in row else _nested(row, field)
    except (KeyError, TypeError, ValueError):
        raise rcp.InputError(
            f"{place}: no field '{field}' among: {', '.join(map(str, row))[:200]}",
            "Mend the record, or name another field in [data].",
        ) from None
    if not isinstance(value, str | int | float):
        found = "null" if value is None else f"a {type(value).__name__}"
        raise rcp.InputError(
            f"{place}: '{field}' is {found}, not text", "Mend or remove the record."
        )
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise rcp.InputError(f"{place}: '{field}' is not valid UTF-8", "Mend the record.") from None
    return text


def _nested(row: Any, field: str) -> Any:
    if "." not in field:
        (value,) = [
            inner[field] for inner in row.values() if isinstance(inner, dict) and field in inner
        ]
        return value
    for part in field.split("."):
        row = row[part]
    return row
