"""Shards of text that can be read on from a bookmark, without parsing what lies before it."""

from __future__ import annotations

import codecs
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import rcp
from rcp_text.cache import digest
from rcp_text.hub import HubSplit
from rcp_text.lines import MAX_LINE_CHARACTERS, open_bytes
from rcp_text.locations import format_of
from rcp_text.records import BadRecords, Records, Row, field_text, parse_json

_STREAM_LOCK = threading.Lock()
_BLOCK = 1 << 20


class Bookmark(NamedTuple):
    """The place just before a record."""

    number: int = 0
    """Records before it, or lines in a JSONL file."""
    offset: int = 0
    """Bytes before it in a JSONL file, once decompressed."""
    skipped: int = 0
    """Bad records before it."""


_Unread = tuple[int, int, str, Callable[[], Any]]
"""A record's number, offset and place, and a function that parses it."""


@dataclass(frozen=True)
class Shard:
    records: Records
    part: int = 0
    stream: Any = None
    """That part of a Hub data set, as a `datasets.IterableDataset`, if it is not downloaded."""

    @classmethod
    def streamed(cls, records: Records) -> list[Shard]:
        """A file, or each of the files of a Hub data set, which is then read as it is needed."""
        if not isinstance(records.origin, HubSplit):
            return [cls(records)]
        whole = records.origin.load(streaming=True)
        parts = whole.num_shards
        return [cls(records, part, whole.shard(parts, part)) for part in range(parts)]

    def __str__(self) -> str:
        return f"{self.records.origin}{'' if self.stream is None else f', shard {self.part}'}"

    def glance(self) -> str:
        """A fingerprint that reads little: a file's size and both its ends."""
        origin = self.records.origin
        if isinstance(origin, HubSplit):
            name = None if os.path.isabs(origin.path) else origin.path
            return digest([name, origin.config, origin.revision, origin.split, self.part])
        if not isinstance(origin, Path):
            return self.records.fingerprint
        try:
            with origin.open("rb") as file:
                ends, size = hashlib.sha256(file.read(_BLOCK)), origin.stat().st_size
                file.seek(max(size - _BLOCK, 0))
                ends.update(file.read())
        except OSError as error:
            cause = f"cannot read {origin}: {error.strerror}"
            raise rcp.InputError(cause, "Check the file.") from None
        return digest([format_of(origin), size, ends.hexdigest()])

    def texts(
        self, fields: Sequence[str], start: Bookmark, bad: BadRecords
    ) -> Iterator[tuple[Bookmark, str]]:
        """Each record from `start` on, as the first of `fields` that it has."""
        bad.count = start.skipped
        for number, offset, place, parse in self._unread(fields, start, bad):
            try:
                row = parse()
                known = (name for name in fields if isinstance(row, dict) and name in row)
                text = field_text(row, next(known, fields[0]), place)
            except rcp.InputError as error:
                bad.skip(error)
            else:
                yield Bookmark(number, offset, bad.count), text

    def _unread(self, fields: Sequence[str], start: Bookmark, bad: BadRecords) -> Iterator[_Unread]:
        origin = self.records.origin
        if isinstance(origin, Path) and _is_json_lines(origin):
            return _json_lines(origin, start)
        rows: Iterator[Row]
        if self.stream is None:
            rows = islice(self.records.rows(fields[:1], bad=bad), start.number, None)
        else:
            rows = self._from_hub(start.number)
        return (
            (number, 0, place, partial(_same, row))
            for number, (place, row) in enumerate(rows, start.number)
        )

    def _from_hub(self, done: int) -> Iterator[Row]:
        try:
            for number, row in enumerate(_in_turns(self.stream.skip(done)), done + 1):
                yield f"{self}, record {number}", row
        except Exception as error:  # The library passes on the errors of many others.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise rcp.RunError(
                f"cannot read on in {self}: {cause}",
                "Check the network and the data set, then run the same command to go on.",
            ) from error


def _in_turns(stream: Iterable[Any]) -> Iterator[Any]:
    """Readers of a data set share its saved place, which each resets and then starts from.

    If another thread moved it in between, records would be lost.
    """
    rows = (row for once in [stream] for row in once)
    while True:
        with _STREAM_LOCK:
            taken = list(islice(rows, 1))
        if not taken:
            return
        yield taken[0]


def _same(row: Any) -> Any:
    return row


def _is_json_lines(path: Path) -> bool:
    """False for one array, UTF-16 and lines that end in returns, which are left to `Records`."""
    if format_of(path) not in (".jsonl", ".ndjson", ".json"):
        return False
    with open_bytes(path) as stream:
        head = stream.read(1 << 14).removeprefix(codecs.BOM_UTF8).lstrip()
    return not (head.startswith(b"[") or b"\0" in head[:8] or b"}\r{" in head)


def _json_lines(path: Path, start: Bookmark) -> Iterator[_Unread]:
    number, offset = start.number, start.offset
    with open_bytes(path) as stream:
        _advance(stream, offset)
        while line := stream.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise rcp.InputError(
                    f"{path}:{number + 1}: the line is over {len(line):,} bytes long", "Split it."
                )
            # Files that were joined with `cat` have a mark at each joint.
            if content := line.removeprefix(codecs.BOM_UTF8).strip():
                parse = partial(_parsed, content, path, number + 1)
                yield number, offset, f"{path}:{number + 1}", parse
            number, offset = number + 1, offset + len(line)


def _advance(stream: IO[bytes], offset: int) -> None:
    """A compressed stream has to be decompressed up to there."""
    if stream.seekable():
        stream.seek(offset)
        return
    while offset and (block := stream.read(min(offset, _BLOCK))):
        offset -= len(block)


def _parsed(line: bytes, path: Path, number: int) -> Any:
    try:
        return parse_json(line.decode(), path, number)
    except UnicodeDecodeError:
        raise rcp.InputError(
            f"{path}:{number}: not valid UTF-8", "Convert the file to UTF-8, as with iconv."
        ) from None
