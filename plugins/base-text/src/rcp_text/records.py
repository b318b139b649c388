"""Named fields from JSON lines, TSV, CSV, Parquet, plain text and Hub data sets."""

from __future__ import annotations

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
from rcp_text.locations import demo_split, find_files, format_of, is_hub, listed
from rcp_text.tables import table_rows

STRUCTURED = (".jsonl", ".ndjson", ".json", ".tsv", ".csv", ".parquet")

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
                found.append(cls(DemoSplit(demo_split(key, location, "python"))))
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
                yield tuple(field_text(row, field, place) for field in fields)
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
                return table_rows(path, fields, headerless)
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
            yield from _numbered(path, [parse_json("\n".join(parts), path, number)])
        else:
            try:
                yield f"{path}:{number}", parse_json(line, path, number)
            except rcp.InputError as error:
                _skip(error, bad)
        first = False


def parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise rcp.InputError(
            f"{path}:{line + getattr(error, 'lineno', 1) - 1}: not valid JSON:"
            f" {getattr(error, 'msg', error)}",
            "Each line must be one whole object, or the file one array of them.",
        ) from None


def field_text(row: Any, field: str, place: str) -> str:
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
