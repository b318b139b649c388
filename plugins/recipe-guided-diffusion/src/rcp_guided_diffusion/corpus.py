"""Finding a split's files and folders, and reading their pairs as a stream."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import rcp
from rcp_guided_diffusion import demo
from rcp_text.cache import content_digest, digest
from rcp_text.hub import local_dataset
from rcp_text.locations import Locations, demo_split
from rcp_text.reading import BadRecords, Column, Reading
from rcp_text.records import Records

if TYPE_CHECKING:
    from rcp_guided_diffusion.components import ParaphrasePairs

_FOLDER_SPLITS = {"train": "train", "valid": "val"}
_FOLDER_MARK = "dataset_dict.json"


class Pair(NamedTuple):
    source: str
    target: str
    style: str = ""


Group = list[Pair]
"""The pairs of one record, which are kept or skipped together."""


@dataclass(frozen=True)
class Texts:
    records: Records
    settings: ParaphrasePairs

    @property
    def fingerprint(self) -> str:
        named = [self.records.name] if self.settings.style_word_ratio else []
        return digest([self.records.fingerprint, self._fields, self.settings.parallel, *named])

    @property
    def origin(self) -> object:
        return self.records.origin

    def groups(self, bad: BadRecords) -> Iterator[Group]:
        if self.settings.style_word_ratio:
            for text, style in self.originals(bad):
                yield [Pair(text.strip(), text.strip(), style)]
            return
        for values in self.records.read(self._columns, bad):
            cells = [value.strip() for value in values]
            if self.settings.parallel:
                versions = list(zip(cells, self.settings.styles, strict=True))
                yield [Pair(source, *version) for source in cells for version in versions]
            else:
                yield [Pair(*cells)]

    def originals(self, bad: BadRecords | None = None) -> Iterator[tuple[str, str]]:
        """Each text, without need of a paraphrase, and its style or else its file's name."""
        records, settings, columns = self.records, self.settings, self._columns[1:]
        is_table = "\t" in records.first_line() and isinstance(columns[0], int)
        if records.layout([str(settings.target)]) == "plain" and not is_table:
            lines = records.read([str(settings.target)], bad)
            yield from ((line, records.name) for (line,) in lines)
        elif settings.parallel:
            for texts in records.read(settings.styles):
                yield from zip(texts, settings.styles, strict=True)
        else:
            for text, *style in records.read(columns, bad):
                yield text, style[0].strip() if style else records.name

    @property
    def _fields(self) -> tuple[Column, ...]:
        settings = self.settings
        style = [settings.style] if settings.style else []
        return settings.styles if settings.parallel else (settings.source, settings.target, *style)

    @property
    def _columns(self) -> tuple[Column, ...]:
        """Format 1 took a file with tabs and no header for one of the authors'."""
        if self.records.reading.as_in_format_1 and self._fields[:2] == ("paraphrase", "text"):
            cells = {*self.records.first_line().lower().replace('"', "").split("\t")}
            if len(cells) > 1 and {*map(str.strip, cells)}.isdisjoint(self._fields[:2]):
                return (-2, -1, -3)[: self.records.first_line().count("\t") + 1]
        return self._fields


@dataclass(frozen=True)
class Demo:
    split: str

    @property
    def fingerprint(self) -> str:
        return digest(demo.messages(self.split))

    def groups(self, bad: BadRecords) -> Iterator[Group]:
        for plain, *originals in demo.messages(self.split):
            for text, style in zip(originals, demo.STYLES, strict=True):
                yield [Pair(plain, text, style)]


@dataclass(frozen=True)
class Tokenised:
    """One split of the authors' `DatasetDict` on disk."""

    folder: Path
    split: str

    @property
    def fingerprint(self) -> str:
        files = sorted((self.folder / self.split).glob("*.arrow"))
        return digest([content_digest(file) for file in files])

    @cached_property
    def dataset(self) -> Any:
        return local_dataset(self.folder, self.split)

    def rows(self, tokens: int, vocab_size: int) -> Iterator[list[tuple[list[int], str]]]:
        """Each row's ids and style, as a group of one."""
        if "input_ids" not in self.dataset.column_names:
            raise rcp.InputError(f"{self} has no column input_ids", "Give a tokenised folder.")
        for row in self.dataset.to_iterable_dataset():
            if len(ids := row["input_ids"]) != 2 * tokens:
                cause = f"{self} has rows of {len(ids)} ids, not {2 * tokens}"
                raise rcp.InputError(cause, "Set data.sequence_tokens to half the length of a row.")
            if min(ids) < 0 or max(ids) >= vocab_size:
                raise rcp.InputError(
                    f"{self} has ids from {min(ids):,} to {max(ids):,}, and the tokenizer has"
                    f" {vocab_size:,}",
                    "Set data.tokenizer to the one that made it.",
                )
            yield [(ids, str(row.get("label", "")))]

    def __str__(self) -> str:
        return str(self.folder / self.split)


Part = Texts | Demo | Tokenised


def find_parts(split: str, settings: ParaphrasePairs, reading: Reading) -> list[Part]:
    """Quick and offline. `split` is also the setting that errors name."""
    parts: list[Part] = []
    for location in settings.locations(split):
        matches = [location] if os.path.exists(location) else sorted(glob.glob(location))
        folders = [Path(name) for name in matches if Path(name, _FOLDER_MARK).is_file()]
        if location.startswith("demo://"):
            parts.append(Demo(demo_split(split, location, "messages")[1]))
        elif folders:
            parts += [_tokenised(split, folder) for folder in folders]
        else:
            parts += [
                Texts(records, settings) for records in Records.find(split, location, reading)
            ]
    if settings.parallel and not all(isinstance(part, Texts) for part in parts):
        raise rcp.SettingError(split, "has no field for each style", "Set data.parallel to false.")
    return parts


def read_examples(
    locations: Locations, settings: ParaphrasePairs, context: rcp.Context
) -> dict[str, list[str]]:
    """Example texts by style."""
    examples: dict[str, list[str]] = {}
    for records in Records.find("examples", locations, settings.reading(context)):
        for text, style in Texts(records, settings).originals():
            if text.strip():
                examples.setdefault(style, []).append(text.strip())
    if not examples:
        raise rcp.SettingError("examples", "holds no text", "Put an example on each line.")
    return examples


def _tokenised(split: str, folder: Path) -> Tokenised:
    name = _FOLDER_SPLITS.get(split, "test")
    if not (folder / name).is_dir():
        raise rcp.SettingError(split, f"{folder} has no split '{name}'", "Copy the whole folder.")
    return Tokenised(folder, name)
