"""Pairs as rows of ids: the paraphrase, then the text, each padded."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import rcp
from rcp_guided_diffusion import BOS, EOS, PAD, SPECIALS, style_words
from rcp_guided_diffusion.corpus import Group, Pair, Part, Texts, Tokenised
from rcp_guided_diffusion.splits import Pairs, Rows, padded
from rcp_text.cache import digest
from rcp_text.data import TextData
from rcp_text.tokenizer import Tokenizer
from rcp_text.vocabulary import Specials, sampled

if TYPE_CHECKING:
    from rcp_guided_diffusion.components import ParaphrasePairs  # noqa: F401

_STYLE = "style: "


class PairData(TextData["ParaphrasePairs"]):
    specials = Specials(SPECIALS, ("<s> $A </s>", "<s> $A </s> </s> $B </s>"), "ids")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        found = super().tokenizer
        if [found.id_of(token) for token in ("<s>", "<pad>", "</s>")] != [BOS, PAD, EOS]:
            raise rcp.InputError(
                "the model's tokenizer does not have <s>, <pad> and </s> as ids 0, 1 and 2",
                "Use a model of the RoBERTa family.",
            )
        return found

    def texts_to_learn(self) -> tuple[Any, Callable[[], Iterable[str]]]:
        def texts(part: Part) -> Iterator[str]:
            if isinstance(part, Tokenised):
                cause = f"{part} holds ids, from which no tokenizer can be learnt"
                raise rcp.InputError(cause, "Set data.tokenizer to the one that made it.")
            for group in part.groups(self.bad_records()):
                yield from sorted({text for pair in group for text in pair[:2]})

        parts = self.sources("train")
        return [p.fingerprint for p in parts], partial(sampled, [partial(texts, p) for p in parts])

    def build_split(self, name: str) -> Pairs | None:
        settings, training = self.settings, name == "train"
        if not (rows := [self._rows(part) for part in self.sources(name)]):
            if training:
                raise rcp.InputError(
                    "the recipe has no training data",
                    "Set data.train to a table of texts and their paraphrases, which"
                    " `rcp paraphrase` makes, or with data.parallel to one with a column for"
                    " each of data.styles. --profile demo needs none.",
                )
            return None
        sizes = [len(part.ids) for part in rows]
        seen = {settings.style_of(label) for part in rows for label in part.names}
        if training and settings.alternate and any(sizes) and not all(sizes):
            raise rcp.InputError(
                "a file of data.train has no usable pair", "Check data.sequence_tokens."
            )
        if training and any(sizes) and (missing := [s for s in settings.styles if s not in seen]):
            raise rcp.InputError(
                f"no training pair has the style '{missing[0]}' of data.styles; the data has:"
                f" {', '.join(sorted(seen))[:200] or 'no styles'}",
                "Correct data.styles, or name the field that holds the style in data.style.",
            )
        seed = self.context.seed if training else None
        pairs, file = Pairs(rows, settings, self.tokenizer, seed, self.masked), self._words_file
        if training and any(sizes) and settings.style_word_ratio and not file.exists():
            texts = np.concatenate([part.ids[:, settings.sequence_tokens :] for part in rows])
            words = style_words.style_words(texts, pairs.styles, settings.style_word_ratio)
            rcp.write_whole(file, json.dumps(words))
        return pairs

    def masked(self, ids: Tensor) -> Tensor:
        """With the run's style words, if it has any, as the mask token."""
        if not len(self._style_words):
            return ids
        return ids.masked_fill(torch.isin(ids, self._style_words.to(ids)), self.mask_id)

    @property
    def mask_id(self) -> int:
        return self.tokenizer.special("mask") or PAD

    @cached_property
    def _style_words(self) -> Tensor:
        file = self._words_file
        return torch.tensor(json.loads(file.read_bytes()) if file.exists() else [], device="cpu")

    @property
    def _words_file(self) -> Path:
        return self.context.assets / style_words.FILE

    def examples(self, split: str) -> Iterator[Pair]:
        """Every pair as written, however long. Without a style, it has its file's name.

        Of a parallel record: each version, paired with itself.
        """
        for part in self.sources(split):
            if isinstance(part, Tokenised):
                rows = self._rows(part)
                sides = rows.ids.reshape(-1, self.settings.sequence_tokens).tolist()
                texts = [text.strip() for text in self.tokenizer.decode(sides)]
                yield from map(Pair, texts[::2], texts[1::2], (rows.names[n] for n in rows.styles))
                continue
            name = part.records.name if isinstance(part, Texts) else ""
            for group in part.groups(self.bad_records()):
                own = group[:: len(self.settings.styles) + 1]
                yield from (p._replace(style=p.style or name) for p in own if p.source and p.target)

    def estimate(self) -> rcp.Estimate:
        return rcp.Estimate(2 * self.settings.sequence_tokens * self.settings.batch_size)

    def _rows(self, part: Part) -> Rows:
        tokens, size = self.settings.sequence_tokens, self.tokenizer.size

        def read(counts: Counter[str]) -> Iterator[tuple[Any, ...]]:
            """Each record's ids or pairs, and its styles' numbers, which `counts` keeps by name."""
            numbers: dict[str, int] = {}
            for record in (
                part.rows(tokens, size)
                if isinstance(part, Tokenised)
                else part.groups(self.bad_records(counts))
            ):
                yield record, [numbers.setdefault(pair[-1], len(numbers)) for pair in record]
            counts.update({f"{_STYLE}{style}": number for style, number in numbers.items()})

        def copy(records: list[Any], counts: Counter[str]) -> list[Any]:
            return [[record[0][0] for record, _ in records], [styles for _, styles in records]]

        key = [part.fingerprint, self.tokenizer.fingerprint, tokens]
        encode = copy if isinstance(part, Tokenised) else self._encode
        found = self.prepared(key, read, encode, {"ids": size, "styles": "int32"})
        names = [label.removeprefix(_STYLE) for label in found.counts if label.startswith(_STYLE)]
        counts = {label: n for label, n in found.counts.items() if not label.startswith(_STYLE)}
        return Rows(
            found["ids"].ids.reshape(-1, 2 * tokens),
            found["styles"].ids,
            names,
            counts,
            digest(key),
        )

    def _encode(self, records: list[tuple[Group, list[int]]], counts: Counter[str]) -> list[Any]:
        tokens = self.settings.sequence_tokens
        texts = list({text for group, _ in records for pair in group for text in pair[:2]})
        ids, kept, styles = dict(zip(texts, self.tokenizer.encode(texts), strict=True)), [], []
        for group, numbers in records:
            sides = [text for pair in group for text in pair[:2]]
            if not all(sides):
                counts["skipped for an empty side"] += len(group)
            elif max(len(ids[text]) for text in sides) + 2 > tokens:
                counts[f"skipped for over {tokens} tokens"] += len(group)
            else:
                kept += sides
                styles.append(numbers)
        return [padded([ids[text] for text in kept], tokens).tolist(), styles]
