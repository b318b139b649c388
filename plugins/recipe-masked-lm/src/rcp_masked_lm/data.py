"""Documents as rows to mask, or ExtremeBERT's shards."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import rcp
from rcp_masked_lm.encoder_data import EncoderData
from rcp_masked_lm.masking import EachToken, Masking
from rcp_masked_lm.rows import Cutting
from rcp_masked_lm.shards import Expected, Shards
from rcp_masked_lm.sources import articles
from rcp_masked_lm.splits import ShardRows, Shuffle, TextRows
from rcp_text.cache import digest
from rcp_text.records import Records
from rcp_text.sequences import Sequences
from rcp_text.vocabulary import sampled

if TYPE_CHECKING:
    from rcp_masked_lm.components import MaskedText  # noqa: F401

# Kept with the run, so that scoring does not need the training text.
_COUNTS = ".token-counts"
_DOCUMENTS_AT_ONCE = 1 << 14


class MaskedData(EncoderData["MaskedText"]):
    def texts_to_learn(self) -> tuple[Any, Callable[[], Iterable[str]]]:
        is_trained = any(self.context.assets.parent.glob("checkpoints/step-*"))
        if self.sources("train").shards or is_trained:
            raise rcp.InputError(
                "the run has no tokenizer, since it was imported or trained on shards",
                "Set data.tokenizer to the model's own: a name, a folder or a vocab.txt.",
            )
        readers = [partial(self._documents, None, file) for file in self.sources("train").parts]
        return self._key("train"), partial(sampled, readers)

    def build_split(self, name: str) -> TextRows | ShardRows:
        return self._shards(name) if self.sources(name).shards else self._text(name)

    def estimate(self) -> rcp.Estimate:
        step_tokens = self.settings.batch_size * self.settings.sequence_tokens
        if not (tokens := self.rough_tokens(self.sources("train").parts)):
            return rcp.Estimate(step_tokens)
        return rcp.Estimate(step_tokens, math.ceil(tokens / step_tokens), round(2.1 * tokens))

    def _key(self, name: str) -> list[Any]:
        return [self.settings.text, *(file.fingerprint for file in self.sources(name).parts)]

    def _documents(self, counts: Counter[str] | None, file: Records) -> Iterator[str]:
        texts = (text for (text,) in file.read([self.settings.text], self.bad_records(counts)))
        if self.settings.rows != "documents":
            return texts if self.settings.rows == "packed" else filter(str.strip, texts)
        is_plain = file.layout([self.settings.text]) == "plain"
        return articles(texts, Counter() if counts is None else counts) if is_plain else texts

    def _text(self, name: str) -> TextRows:
        settings, tokenizer, files = self.settings, self.tokenizer, self.sources(name).parts
        cls, sep, mask = map(self.special, ("cls", "sep", "mask"))
        fraction = (name == "train" and settings.train_mask_fraction) or settings.mask_fraction
        ids = fraction, cls, sep, mask, tokenizer.size
        key, longest = [*self._key(name), tokenizer.fingerprint], settings.sequence_tokens
        if is_framed := settings.rows != "documents":
            key += [settings.rows, longest]

        def encode(texts: list[str], counts: Counter[str]) -> list[Any]:
            rows = tokenizer.encode(texts)
            if settings.rows == "lines":
                counts[f"cut to {longest:,} tokens"] += sum(len(row) > longest - 2 for row in rows)
                rows = [row[: longest - 2] for row in rows]
            return [[[cls, *row, sep] for row in rows] if is_framed else rows]

        found = self.prepared(
            key,
            lambda counts: chain.from_iterable(map(partial(self._documents, counts), files)),
            encode,
            {"ids": tokenizer.size},
        )
        rows = documents = found["ids"]
        cutting = Cutting(longest - 2, settings.short_fraction)
        if settings.rows == "packed":
            rows = Sequences(documents.ids, np.arange(0, len(documents.ids) + 1, longest))
        elif not is_framed:
            rows = self._rows(documents, cutting, found.fingerprint)
        masking = EachToken(*ids, tokenizer.special_ids) if is_framed else Masking(*ids)
        empty = int((documents.lengths() == 0).sum())
        counts = {
            "documents": len(documents),
            "tokens": len(rows.ids),
            "empty documents skipped": empty,
        }
        summary = self._summary(name, [key, vars(cutting)], len(rows), counts | found.counts)
        split = partial(TextRows, summary, documents, rows, tokenizer, masking)
        if name != "train":
            return split(None, self._unigram_nll())
        if self.tag is None and not (file := self.context.assets / _COUNTS).exists():
            rcp.write_whole(file, found.frequencies.tobytes())
        return split(Shuffle(settings.batch_size, self.context.seed))

    def _rows(self, documents: Sequences, cutting: Cutting, key: str) -> Sequences:
        is_stop, numbers = cutting.stops(self.tokenizer), range(len(documents))
        parts = [numbers[n : n + _DOCUMENTS_AT_ONCE] for n in numbers[::_DOCUMENTS_AT_ONCE]]

        def ends(parts: list[range], _: object) -> list[Any]:
            return [
                [
                    cutting.ends(documents, np.array(part), is_stop) if part else [0]
                    for part in parts
                ]
            ]

        found = self.prepared(
            [key, vars(cutting)], lambda _: [range(0), *parts], ends, {"ends": "int64"}
        )
        return Sequences(documents.ids, found["ends"].ids)

    def _shards(self, name: str) -> ShardRows:
        known, settings = self.given_tokenizer(), self.settings
        size, cls = (known.size, known.special("cls")) if known else (self.vocab_size, None)
        expected = Expected(size, settings.sequence_tokens, cls)
        shards = Shards.checked(self.sources(name).shards, expected, self.context.log)
        if shards.counts["rows without a target"] == sum(shards.rows):
            raise rcp.InputError(
                f"the shards of data.{name} have no masked position", "Make them again."
            )
        counts = {"shards": len(shards.paths), **shards.counts}
        summary = self._summary(name, shards.digests, sum(shards.rows), counts)
        shuffle = Shuffle(settings.batch_size, self.context.seed) if name == "train" else None
        return ShardRows(summary, shards, known, shuffle)

    def _summary(self, name: str, key: Any, rows: int, counts: Mapping[str, int]) -> rcp.Summary:
        settings = self.settings
        if name == "train":
            return rcp.Summary(digest(key), rows, math.ceil(rows / settings.batch_size), counts)
        used = min(rows, settings.valid_examples or rows) if name == "valid" else rows
        counts = {**counts, "rows past valid_examples": rows - used}
        return rcp.Summary(digest([key, used]), used, None, counts)

    def _unigram_nll(self) -> NDArray[np.float32] | None:
        """From the training text's counts, each raised by one."""
        if not (file := self.context.assets / _COUNTS).exists():
            return None
        counts = np.fromfile(file, np.int64) + 1
        return (-np.log(counts / counts.sum())).astype(np.float32)
