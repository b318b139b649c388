"""Labelled records, and the meaning of their labels."""

from __future__ import annotations

import contextlib
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import rcp
from rcp_masked_lm.glue.reviews import Reviews
from rcp_masked_lm.glue.tasks import COLA_COLUMNS
from rcp_text.locations import format_of, listed
from rcp_text.records import Records

_MOST_CLASSES = 1000
_MISSING = ("", "nan", "inf", "-inf")


@dataclass(frozen=True)
class Problem:
    fields: tuple[str, ...]
    """One or two texts, then the label."""
    labels: tuple[str, ...]
    """Empty for regression, or until they are found in the data."""
    regression: bool
    score: str
    columns: tuple[str, ...] | None = None
    """What GLUE's own TSV files call the fields."""
    headerless: bool = False
    """Whether a TSV file may be laid out like CoLA's."""


@dataclass(frozen=True)
class RecordTable:
    records: Records
    problem: Problem

    @property
    def fingerprint(self) -> str:
        return self.records.fingerprint

    def rows(self) -> Iterator[tuple[str, ...]]:
        """The texts and then the label of each record."""
        names, headerless = self._layout()
        rows = self.records.read(names, headerless)
        return ((row[3], row[1]) for row in rows) if headerless else rows

    def place(self, index: int) -> str:
        return next(islice(self.records.rows(*self._layout()), index, None))[0]

    def _layout(self) -> tuple[Sequence[str], bool]:
        problem, origin = self.problem, self.records.origin
        is_tsv = isinstance(origin, Path) and format_of(origin) == ".tsv"
        if not is_tsv or not (problem.columns or problem.headerless):
            return problem.fields, False
        # A file saved from the Hub has the Hub's names.
        with contextlib.suppress(rcp.InputError):
            next(self.records.rows(problem.fields), None)
            return problem.fields, False
        return problem.columns or COLA_COLUMNS, problem.headerless


Table = RecordTable | Reviews


def find_tables(split: str, locations: str | Sequence[str] | None, problem: Problem) -> list[Table]:
    """Quick and offline."""
    tables: list[Table] = []
    for location in listed(locations):
        if location.startswith("demo://"):
            tables.append(Reviews.parse(split, location, pair=len(problem.fields) > 2))
        else:
            tables += (RecordTable(records, problem) for records in Records.find(split, location))
    return tables


def found_labels(tables: Sequence[Table]) -> tuple[str, ...]:
    """The classes that occur: sorted as numbers if they all are, or else as text."""
    spellings: dict[str | float, str] = {}
    for table in tables:
        for index, row in enumerate(table.rows()):
            label, fault = row[-1].strip(), ""
            number = _number(label)
            folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            earlier = spellings.setdefault(folded if number is None else number, label)
            if folded in _MISSING:
                raise rcp.InputError(
                    f"{table.place(index)}: the label '{label}' is no class", "Mend the record."
                )
            if earlier != label:
                fault = f"the label '{label}' was spelt '{earlier}' before"
            elif number is not None and not number.is_integer():
                fault = f"the label {label} is not a whole number"
            elif len(spellings) > _MOST_CLASSES:
                fault = f"there are over {_MOST_CLASSES:,} different labels"
            if fault:
                raise rcp.InputError(
                    f"{table.place(index)}: {fault}",
                    "Check data.label. Set data.regression for a quantity, or data.labels to the"
                    " classes if they are meant so.",
                )
    if len(spellings) < 2:
        raise rcp.InputError(
            f"data.train has {len(spellings)} class(es)", "Check its files and data.label."
        )
    if all(isinstance(key, float) for key in spellings):
        return tuple(sorted(spellings.values(), key=float))
    return tuple(sorted(spellings.values()))


def examples(
    tables: Sequence[Table], labels: Sequence[str]
) -> Iterator[tuple[tuple[str, ...], float]]:
    """Each record's texts, and its class number; or its quantity, if there are no `labels`."""
    numbers = {name: number for number, name in enumerate(labels)}
    if all(_number(name) is None for name in labels):
        numbers |= {str(number): number for number in range(len(labels))}
    for table in tables:
        for index, row in enumerate(table.rows()):
            label = row[-1].strip()
            value = numbers.get(label) if labels else _number(label)
            if value is None:
                wanted = f"one of {', '.join(labels)[:200]}" if labels else "a number"
                hidden = "GLUE's test labels are not public; `rcp generate` predicts them."
                raise rcp.InputError(
                    f"{table.place(index)}: the label '{label[:80]}' is not {wanted}",
                    hidden if label == "-1" else "Mend the record, or check [data].",
                )
            yield row[:-1], value


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
