"""The labelled data source: its classes, its tokenizer and its splits."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray

import rcp
from rcp_masked_lm import vocabulary as vocabularies
from rcp_masked_lm.batch import LabelledBatch, Tokens
from rcp_masked_lm.glue.components import LabelledSettings
from rcp_masked_lm.glue.reading import Table, examples, found_labels
from rcp_masked_lm.splits import EVALUATION_ROWS, Shuffle
from rcp_text.batching import chunks, shuffled_rows
from rcp_text.cache import cached, digest
from rcp_text.sequences import Ints, Sequences, SequenceWriter, mapped
from rcp_text.vocabulary import Vocabulary

_LABELS_FILE = "labels.json"
_FLAWS = ("cut to sequence_tokens", "with an empty text")


@dataclass(frozen=True)
class Examples:
    summary: rcp.Summary
    ids: Sequences
    types: Sequences
    labels: NDArray[Any]
    chosen: Ints
    """The numbers of the examples in use."""
    shuffle: Shuffle | None
    """None for evaluation."""
    data: LabelledData

    def plan(self, state: Mapping[str, Any] | None) -> Iterator[rcp.Step]:
        sizes = self.ids.lengths()[self.chosen]
        if self.shuffle:
            return shuffled_rows(sizes, self.shuffle.batch_size, self.shuffle.seed, state)
        steps = chunks(np.argsort(sizes, kind="stable").tolist(), EVALUATION_ROWS)
        return (rcp.Step(rows, sizes[rows].tolist()) for rows in steps)

    def load(self, examples: Sequence[int], seeds: Sequence[int]) -> LabelledBatch:
        rows = self.chosen[list(examples)]
        tokens = Tokens.of(*self.ids.take(rows), self.types.take(rows)[0])
        return LabelledBatch(tokens, torch.from_numpy(self.labels[rows]))

    def spell(self, example: int, seed: int) -> list[tuple[str, bool]]:
        row, names = self.chosen[example], self.data.labels
        text = self.data.tokenizer.decode(self.ids[row].tolist(), skip_special_tokens=False)
        label = names[self.labels[row]] if names else f"{self.labels[row]:g}"
        return [(f"{text} -> ", False), (label, True)]

    def inputs(self) -> Iterator[bytes]:
        return (self.ids[row].tobytes() for row in self.chosen)


class LabelledData:
    def __init__(self, settings: LabelledSettings, context: rcp.Context) -> None:
        self.settings, self._context = settings, context
        self.problem, self.sequence_tokens = settings.problem(), settings.sequence_tokens
        self.vocab_size = settings.vocab_size
        self._splits: dict[str, Examples | None] = {}

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The classes, in the order of the model's outputs; none for regression."""
        if self.problem.labels or self.problem.regression:
            return self.problem.labels
        if not (kept := self._context.assets / _LABELS_FILE).exists():
            rcp.write_whole(kept, json.dumps(found_labels(self.settings.tables("train"))))
        return tuple(json.loads(kept.read_bytes()))

    def outputs(self) -> int:
        return len(self.labels) or 1

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """A pretrained model has put its own into the run already."""
        if found := vocabularies.given(self.settings.tokenizer, self._context):
            return found
        tables = self.settings.tables("train")

        def texts() -> Iterator[str]:
            return (text for table in tables for row in table.rows() for text in row[:-1])

        return vocabularies.learnt(texts, self._key(tables), self.vocab_size, self._context)

    def encode(self, rows: Sequence[Sequence[str]]) -> list[tokenizers.Encoding]:
        """Texts or pairs as the model reads them. A cut one has `overflowing`."""
        texts = [text for row in rows for text in row]
        sides = iter(self.tokenizer.encode_batch(texts, add_special_tokens=False))
        return [self._joined([next(sides) for _ in row]) for row in rows]

    def split(self, name: str) -> Examples | None:
        if name not in self._splits:
            tables = self.settings.tables(name)
            self._splits[name] = self._prepare(name, tables) if tables else None
        return self._splits[name]

    def estimate(self) -> rcp.Estimate:
        settings = self.settings
        rows = settings.train_examples
        steps = rows and math.ceil(rows / settings.batch_size)
        return rcp.Estimate(settings.batch_size * self.sequence_tokens, steps)

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        inner = vocabularies.wrapping(self.vocabulary)
        inner.encode_special_tokens = True
        return inner

    def _joined(self, sides: list[tokenizers.Encoding]) -> tokenizers.Encoding:
        """Cut as by the library's `longest_first`, whose own cost is quadratic for a pair."""
        room = self.sequence_tokens - self.tokenizer.num_special_tokens_to_add(len(sides) > 1)
        for done, side in enumerate(sorted(sides, key=len)):
            share = room // (len(sides) - done)
            # Joining pairs up all that overflowed, and only the last cut's overflow is kept.
            side.truncate(share + 1)
            side.truncate(share)
            room -= len(side)
        return self.tokenizer.post_process(sides[0], sides[1] if sides[1:] else None)

    def _key(self, tables: Sequence[Table]) -> list[Any]:
        return [self.problem.fields, *(table.fingerprint for table in tables)]

    def _prepare(self, name: str, tables: Sequence[Table]) -> Examples:
        settings, seed = self.settings, self._context.seed
        key = [self._key(tables), self.labels, self.vocabulary.fingerprint, self.sequence_tokens]
        folder = cached("labelled-2", key, lambda new: self._write(tables, new), self._context.log)
        labels = mapped(folder / "labels", "float32")
        if not len(labels):
            raise rcp.InputError(f"data.{name} has no example", "Check its files.")
        chosen, shuffle, steps = np.arange(len(labels)), None, None
        if name == "train":
            if settings.train_examples:
                drawn = np.random.RandomState(seed).permutation(chosen)
                chosen = np.sort(drawn[: settings.train_examples])
            shuffle = Shuffle(settings.batch_size, seed)
            steps = math.ceil(len(chosen) / settings.batch_size)
        ids, types = Sequences.open(folder / "ids"), Sequences.open(folder / "types")
        counts = {"tokens": int(ids.lengths()[chosen].sum())}
        if self.labels:
            labels = labels.astype(np.int64)
            if len(self.labels) <= 10:
                found = np.bincount(labels[chosen], minlength=len(self.labels)).tolist()
                counts |= {f"labelled {c}": n for c, n in zip(self.labels, found, strict=True)}
        counts["more left out by train_examples"] = len(labels) - len(chosen)
        flaws = mapped(folder / "flaws", "bool").reshape(-1, len(_FLAWS))[chosen]
        counts |= dict(zip(_FLAWS, flaws.sum(0).tolist(), strict=True))
        summary = rcp.Summary(digest([key, len(chosen)]), len(chosen), steps, counts)
        return Examples(summary, ids, types, labels, chosen, shuffle, self)

    def _write(self, tables: Sequence[Table], folder: Path) -> None:
        with (
            SequenceWriter(folder / "ids", self.vocabulary.size) as ids,
            SequenceWriter(folder / "types", 2) as types,
            (folder / "labels").open("wb") as labels,
            (folder / "flaws").open("wb") as flaws,
        ):
            for chunk in chunks(examples(tables, self.labels), 2000):
                texts, values = zip(*chunk, strict=True)
                encodings = self.encode(texts)
                ids.extend([encoding.ids for encoding in encodings])
                types.extend([encoding.type_ids for encoding in encodings])
                labels.write(np.array(values, dtype=np.float32).tobytes())
                for encoding, row in zip(encodings, texts, strict=True):
                    flaws.write(bytes([bool(encoding.overflowing), not all(map(str.strip, row))]))
