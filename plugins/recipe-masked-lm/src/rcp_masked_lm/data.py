"""The pretraining data source: the run's tokenizer, and its three splits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rcp
from rcp_masked_lm import vocabulary as vocabularies
from rcp_masked_lm.components import MaskedText
from rcp_masked_lm.masking import Masking
from rcp_masked_lm.rows import Cutting, cut
from rcp_masked_lm.shards import Expected, Shards
from rcp_masked_lm.sources import Documents, Source
from rcp_masked_lm.splits import ShardRows, Shuffle, TextRows
from rcp_text.cache import digest
from rcp_text.locations import listed
from rcp_text.sequences import Ints
from rcp_text.vocabulary import Vocabulary, require_rows

_BYTES_PER_TOKEN = 4.2


class MaskedData:
    def __init__(self, settings: MaskedText, context: rcp.Context) -> None:
        self._settings, self._context = settings, context
        self.vocab_size, self.sequence_tokens = settings.vocab_size, settings.sequence_tokens

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if not (found := self._given()):
            raise rcp.InputError(
                "the run has no tokenizer, since it was imported or trained on shards",
                "Set data.tokenizer to the model's own: a name, a folder or a vocab.txt.",
            )
        return found

    def split(self, name: str) -> TextRows | ShardRows | None:
        source = self._source(name)
        if not source.documents and not source.shards:
            return None
        split = self._shards(name, source) if source.shards else self._text(name, source)
        if not split.summary.examples:
            raise rcp.InputError(f"data.{name} holds no text", "Check its files and data.text.")
        return split

    def estimate(self) -> rcp.Estimate:
        step_tokens = self._settings.batch_size * self.sequence_tokens
        files = [records.origin for records in self._source("train").documents]
        sizes = [file.stat().st_size for file in files if isinstance(file, Path)]
        if not sizes or len(sizes) < len(files):
            return rcp.Estimate(step_tokens)
        tokens = sum(sizes) / _BYTES_PER_TOKEN
        return rcp.Estimate(step_tokens, math.ceil(tokens / step_tokens), round(2.1 * tokens))

    def _given(self) -> Vocabulary | None:
        if found := vocabularies.given(self._settings.tokenizer, self._context):
            require_rows(found.size, self.vocab_size)
        return found

    def _source(self, name: str) -> Source:
        return Source.find(name, getattr(self._settings, name))

    def _text(self, name: str, source: Source) -> TextRows:
        settings, log = self._settings, self._context.log
        documents = Documents(source.documents, settings.text, settings.max_bad_records, log)
        if name == "train" and not self._given():
            vocabularies.learnt(documents.sample, documents.key(), self.vocab_size, self._context)
        vocabulary = self.vocabulary
        cls, sep, mask = (vocabularies.special(vocabulary, r) for r in ("cls", "sep", "mask"))
        masking = Masking(settings.mask_fraction, cls, sep, mask, vocabulary.size)
        key = [*documents.key(), vocabulary.fingerprint]
        found = documents.tokenized(vocabulary, name)
        cutting = Cutting(self.sequence_tokens - 2, settings.short_fraction)
        rows, frequencies = cut(found.sequences, key, vocabulary, cutting, log)
        unknown = vocabulary.special("unk")
        counts = {
            "documents": len(found.sequences),
            "tokens": len(rows.ids),
            "unknown tokens": 0 if unknown is None else int(frequencies[unknown]),
            "empty documents skipped": int((found.sequences.lengths() == 0).sum()),
            **found.counts,
        }
        summary = self._summary(name, [key, vars(cutting)], len(rows), counts)
        split = partial(TextRows, summary, found.sequences, rows, vocabulary, masking)
        if name != "train":
            return split(None, self._unigram_nll())
        if (known := self._train_counts()) is None or not np.array_equal(known, frequencies):
            rcp.write_whole(self._counts_file, frequencies.tobytes())
        return split(self._shuffle)

    def _shards(self, name: str, source: Source) -> ShardRows:
        known = self._given()
        size, cls = (known.size, known.special("cls")) if known else (self.vocab_size, None)
        expected = Expected(size, self.sequence_tokens, cls)
        shards = Shards.checked(source.shards, expected, self._context.log)
        if shards.counts["rows without a target"] == sum(shards.rows):
            raise rcp.InputError(
                f"the shards of data.{name} have no masked position", "Make them again."
            )
        counts = {"shards": len(shards.paths), **shards.counts}
        summary = self._summary(name, shards.digests, sum(shards.rows), counts)
        return ShardRows(summary, shards, known, self._shuffle if name == "train" else None)

    @property
    def _shuffle(self) -> Shuffle:
        return Shuffle(self._settings.batch_size, self._context.seed)

    def _summary(self, name: str, key: Any, rows: int, counts: Mapping[str, int]) -> rcp.Summary:
        settings = self._settings
        if name == "train":
            return rcp.Summary(digest(key), rows, math.ceil(rows / settings.batch_size), counts)
        used = min(rows, settings.valid_examples or rows) if name == "valid" else rows
        counts = {**counts, "rows past valid_examples": rows - used}
        return rcp.Summary(digest([key, used]), used, None, counts)

    @property
    def _counts_file(self) -> Path:
        """Keyed by the training text's locations, so that scoring does not need the text."""
        key = [self.vocabulary.fingerprint, listed(self._settings.train), self._settings.text]
        return rcp.cache_folder() / "masked-counts-1" / digest(key)

    def _train_counts(self) -> Ints | None:
        try:
            counts = np.fromfile(self._counts_file, np.int64)
        except OSError:
            return None
        return counts if len(counts) == self.vocabulary.size else None

    def _unigram_nll(self) -> NDArray[np.float32] | None:
        """From the training text's counts, each raised by one."""
        if (counts := self._train_counts()) is None:
            return None
        return (-np.log((counts + 1) / (counts + 1).sum())).astype(np.float32)
