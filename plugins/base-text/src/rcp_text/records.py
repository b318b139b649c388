"""Named fields from JSON, tables, Parquet, plain text and Hub data sets."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import rcp
from rcp_text import _demo, _json
from rcp_text._tables import REPEATED_HEADER, has_header, table_rows
from rcp_text.cache import content_digest, digest
from rcp_text.hub import HubSplit
from rcp_text.lines import is_valid, misread, read_lines
from rcp_text.locations import demo_split, find_files, format_of, is_hub, listed, plain_name, sliced
from rcp_text.reading import USUAL, BadRecords, Column, Field, Reading, columns_of

__all__ = ["Records"]

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".tsv", ".csv", ".parquet")
STRUCTURED = (*_JSON, *_TABLES)
_COMPRESSION_RATIO = 2.8

Row = tuple[str, Any]
"""A record's place, for messages, and its content. That of an unreadable one is its error."""
Demos = Mapping[str, Callable[[str], Sequence[Any]]]
"""For each NAME of `demo://NAME:SPLIT`, what makes a split: its texts, or tuples of them."""
DOCUMENTS: Demos = {"python": _demo.documents}


@dataclass(frozen=True)
class Demo:
    location: str
    make: Callable[[], Sequence[Any]]

    def __str__(self) -> str:
        return self.location


@dataclass(frozen=True)
class Records:
    """One file, Hub split or demo split, read as a stream."""

    origin: Path | HubSplit | Demo
    reading: Reading = USUAL
    bounds: tuple[str, str] | None = None
    """Of a slice of a file's records: each a number, a percentage or empty."""

    @classmethod
    def find(
        cls,
        key: str,
        locations: str | Sequence[str] | None,
        reading: Reading = USUAL,
        demos: Demos = DOCUMENTS,
    ) -> list[Records]:
        """Quick and offline, so fit for `check_inputs`. `key` names the setting in errors."""
        found: list[Records] = []
        for location in listed(locations):
            if is_hub(location):
                found.append(cls(HubSplit.parse(key, location, reading.assets), reading))
            elif location.startswith("demo://"):
                name, split = demo_split(key, location, *demos)
                found.append(cls(Demo(location, partial(demos[name], split)), reading))
            else:
                pattern, bounds = sliced(location)
                found += (cls(file, reading, bounds) for file in find_files(key, pattern))
        return found

    @cached_property
    def fingerprint(self) -> str:
        """Follows the content and the format, not the path."""
        if tag := self.reading.tag:
            return digest([replace(self, reading=replace(self.reading, tag="")).fingerprint, tag])
        if self.bounds:
            return digest([replace(self, bounds=None).fingerprint, self.bounds])
        if isinstance(self.origin, Path):
            other = [self.reading.encoding] * (self.reading.encoding != USUAL.encoding)
            return digest([format_of(self.origin), content_digest(self.origin), *other])
        if isinstance(self.origin, Demo):
            return digest(self.origin.make())
        files = [content_digest(Path(file["filename"])) for file in self._dataset.cache_files]
        return digest([files or self._dataset._fingerprint, self.origin.split])

    @property
    def name(self) -> str:
        """A file's name without its suffixes."""
        return plain_name(self.origin).stem if isinstance(self.origin, Path) else str(self.origin)

    def text_bytes(self) -> float | None:
        """Roughly, once decompressed. None for data that is not here yet."""
        if isinstance(self.origin, Demo):
            return len(json.dumps(self.origin.make(), ensure_ascii=False))
        return text_bytes(self.origin) if isinstance(self.origin, Path) else None

    def class_names(self, field: Column) -> Sequence[str]:
        """What a Hub data set's numbers in that field stand for, if it says."""
        is_hub = isinstance(self.origin, HubSplit)
        return getattr(self._dataset.features.get(field), "names", ()) if is_hub else ()

    def read(
        self, fields: Sequence[Field], bad: BadRecords | None = None
    ) -> Iterator[tuple[str, ...]]:
        """The `fields` of every record as text, numbers included.

        A field may be nested (`"translation.en"`); a bare name is also looked for one level down.
        In plain text, each line is a record with one field.
        """
        return (texts for _, texts in self.placed(fields, bad))

    def placed(
        self, fields: Sequence[Field], bad: BadRecords | None = None, positional: bool = False
    ) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Like `read`, with each record's place for messages."""
        for place, row in self.rows(fields, positional):
            if (texts := self.texts(place, row, fields, bad)) is not None:
                yield place, texts

    def texts(
        self, place: str, row: Any, fields: Sequence[Field], bad: BadRecords | None
    ) -> tuple[str, ...] | None:
        """The fields of one of `rows`, or None if it is skipped."""
        bad_records = bad or BadRecords()
        if row is REPEATED_HEADER:
            bad_records.counts[REPEATED_HEADER] += 1
            return None
        try:
            first, *rest = (self._text(row, field, place) for field in fields)
            return self.reading.tagged(first), *rest
        except rcp.InputError as error:
            if not bad:
                raise
            bad.skip(error)
        return None

    def rows(
        self, fields: Sequence[Field], positional: bool = False, done: int = 0
    ) -> Iterator[Row]:
        """Each record's place and unchecked content, after the first `done`."""
        if self.bounds:
            whole = partial(replace(self, bounds=None).rows, fields, positional)
            total = sum(1 for _ in whole()) if "%" in "".join(self.bounds) else 0
            first, end = (_place(bound, total) for bound in self.bounds)
            return islice(whole(), (first or 0) + done, end)
        path, layout, encoding = self.origin, self.layout(fields), self.reading.encoding
        rows: Iterable[Row]
        if isinstance(path, Demo):
            made = ([row] if isinstance(row, str) else row for row in path.make())
            names = [columns_of(field)[0] for field in fields]
            rows = _numbered(path, (dict(zip(names, row, strict=False)) for row in made))
        elif isinstance(path, HubSplit):
            batches = self._dataset.with_format("arrow").iter(1000)
            rows = _numbered(path, (row for batch in batches for row in batch.to_pylist()))
        elif layout == "parquet":
            return _numbered(path, _parquet_rows(path, done), done)
        elif layout == "table":
            rows = table_rows(
                path, fields, self.reading, positional and self.reading.as_in_format_1
            )
        elif layout == "document":
            rows = _numbered(path, _json.document_rows(path, encoding, fields))
        else:
            field = fields[0] if layout == "plain" else None
            lines = enumerate(read_lines(path, False, encoding), 1)
            rows = filter(None, (line_row(path, number, line, field) for number, line in lines))
        return islice(rows, done, None)

    def has(self, fields: Sequence[Field]) -> bool:
        """Whether its first record has these fields."""
        try:
            row = next(self.rows(fields), ("", None))[1]
        except rcp.InputError:
            return False
        return _has(row, fields)

    def in_forms(
        self, forms: Sequence[Sequence[Field]], bad: BadRecords
    ) -> Iterator[tuple[str, int, list[Any]]]:
        """Each record's place, the first of `forms` whose fields it has, and their values, then
        the whole record. A list stays one, and plain text is of the last form."""
        is_plain = self.layout(forms[-1]) == "plain" and not any(
            f[1:] and self.has(f) for f in forms
        )
        header = forms[-1] if is_plain else next(filter(self.has, forms), forms[0])
        for place, row in self.rows(header):
            form = next((n for n, fields in enumerate(forms) if _has(row, fields, None)), None)
            fields = header if form is None else forms[form]
            values = [_value(row, columns_of(field)[0]) for field in fields]
            if form is not None and all(isinstance(value, list) for value in values):
                yield place, form, [*values, row]
            elif (texts := self.texts(place, row, fields, bad)) is not None:
                yield place, forms.index(fields), [*texts, row]

    def first_line(self) -> str:
        """That is not blank, if it is a text file."""
        return next(self._filled_lines(), "")

    def layout(self, fields: Sequence[Field]) -> str:
        """`"plain"`, JSON's `"lines"` or `"document"`, `"table"`, `"parquet"` or `"other"`."""
        if not isinstance(self.origin, Path):
            return "other"
        if (suffix := format_of(self.origin)) in _TABLES:
            return "parquet" if suffix == ".parquet" else "table"
        lines = self._filled_lines()
        first = next(lines, "").strip()
        if suffix in _JSON or (first.startswith("{") and isinstance(_json.parsed(first), dict)):
            is_whole = _json.is_one_document(first, next(lines, "").strip(), fields)
            return "document" if is_whole else "lines"
        is_named = not self.reading.as_in_format_1 and has_header(first[:4096], fields[0])
        return (
            "table"
            if fields[1:] or isinstance(columns_of(fields[0])[0], int) or is_named
            else "plain"
        )

    def _filled_lines(self) -> Iterator[str]:
        is_text = isinstance(self.origin, Path) and format_of(self.origin) != ".parquet"
        lines = read_lines(self.origin, False, self.reading.encoding) if is_text else ()  # type: ignore[arg-type]
        return filter(str.strip, lines)

    def _text(self, row: Any, field: Field, place: str) -> str:
        if not isinstance(field, tuple):
            return _column_text(row, field, place)
        present = [column for column in field if _value(row, column) not in (_ABSENT, None)]
        taken = (present or field)[: 1 if self.reading.as_in_format_1 else None]
        return "\n".join(filter(None, (_column_text(row, column, place) for column in taken)))

    @cached_property
    def _dataset(self) -> Any:
        assert isinstance(self.origin, HubSplit)
        return self.origin.load()


def text_bytes(file: Path) -> float:
    is_packed = file != plain_name(file) or format_of(file) == ".parquet"
    return file.stat().st_size * (_COMPRESSION_RATIO if is_packed else 1)


def line_row(path: Path, number: int, line: str, field: Field | None) -> Row | None:
    """A line of plain text as the value of `field`, or else one of JSON, unless that is blank."""
    place = f"{path}:{number}"
    if not is_valid(line):
        return place, misread(place)
    if field is not None:
        return place, {columns_of(field)[0]: line}
    return (place, _json.parsed(line, path, number)) if line.strip() else None


def _place(bound: str, total: int) -> int | None:
    if bound.endswith("%"):
        return round(int(bound[:-1]) * total / 100)
    return int(bound) if bound else None


def _numbered(origin: object, rows: Iterable[Any], done: int = 0) -> Iterator[Row]:
    for number, row in enumerate(rows, done + 1):
        yield f"{origin}, record {number}", row


def _parquet_rows(path: Path, done: int) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        first, end = 0, file.num_row_groups
        while first < end and done >= (size := file.metadata.row_group(first).num_rows):
            first, done = first + 1, done - size
        for batch in file.iter_batches(1000, row_groups=range(first, end)):
            yield from batch.slice(min(done, len(batch))).to_pylist()
            done = max(done - len(batch), 0)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = f"{path} is not a valid Parquet file: {error}"
        raise rcp.InputError(cause, "Fetch it again.") from None


_ABSENT = object()


def _has(row: Any, fields: Sequence[Field], *missing: object) -> bool:
    absent = (_ABSENT, *missing)
    return all(any(_value(row, c) not in absent for c in columns_of(one)) for one in fields)


def _value(row: Any, column: Column) -> Any:
    if isinstance(row, Mapping) and column in row:
        return row[column]
    if isinstance(column, int):
        values = list(row.values()) if isinstance(row, Mapping) else row
        is_there = isinstance(values, list) and abs(column) <= len(values)
        return values[column - (column > 0)] if is_there else _ABSENT
    if "." not in column and isinstance(row, Mapping):
        found = [v[column] for v in row.values() if isinstance(v, dict) and column in v]
        return found[0] if len(found) == 1 else _ABSENT
    for part in column.split("."):
        row = row.get(part, _ABSENT) if isinstance(row, Mapping) else _ABSENT
    return row


def _column_text(row: Any, column: Column, place: str) -> str:
    if isinstance(row, rcp.InputError):
        raise row
    if (value := _value(row, column)) is _ABSENT and not isinstance(row, Mapping):
        raise rcp.InputError(
            f"{place}: not an object", f'Write records like {{"{column}": "..."}}.'
        )
    if value is _ABSENT:
        raise rcp.InputError(
            f"{place}: no field '{column}' among: {', '.join(map(str, row))[:200]}",
            "Mend the record, or name another field in [data].",
        )
    if isinstance(value, list | dict | bytes):
        fault = f"a {type(value).__name__}, not text"
    elif value is None or (isinstance(value, float) and not math.isfinite(value)):
        fault = f"{json.dumps(value)}, not text"
    elif is_valid(text := str(value)):
        return text
    else:
        fault = "not valid UTF-8"
    raise rcp.InputError(f"{place}: '{column}' is {fault}", "Mend or remove the record.")
