"""The data source: the run's tokenizer, and its three splits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import rcp
from rcp_guided_diffusion import BOS, EOS, PAD, SPECIALS
from rcp_guided_diffusion.components import GIVE_PAIRS, ParaphrasePairs
from rcp_guided_diffusion.corpus import Part, Texts, Tokenised, find_parts
from rcp_guided_diffusion.prepare import Rows, prepared
from rcp_guided_diffusion.splits import Pairs
from rcp_text.batching import chunks
from rcp_text.vocabulary import Vocabulary, require_rows

_TEMPLATE = ("<s> $A </s>", "<s> $A </s> </s> $B </s>")


class Example(NamedTuple):
    paraphrase: str
    text: str
    style: str


class PairData:
    def __init__(self, settings: ParaphrasePairs, context: rcp.Context) -> None:
        self.settings, self.context = settings, context
        self._found: dict[str, list[Part]] = {}
        self._prepared: dict[str, list[Rows]] = {}

    @cached_property
    def tokenizer(self) -> Vocabulary:
        found = Vocabulary.kept(self.context) or self._new_tokenizer()
        name = self.settings.tokenizer or found.folder
        if [found.id_of(token) for token in ("<s>", "<pad>", "</s>")] != [BOS, PAD, EOS]:
            raise rcp.InputError(
                f"the tokenizer {name} does not have <s>, <pad> and </s> as ids 0, 1 and 2",
                "Use a model or data.tokenizer of the RoBERTa family.",
            )
        require_rows(found.size, self.settings.vocab_size)
        return found

    def split(self, name: str) -> Pairs | None:
        if not self._parts(name):
            if name == "train":
                raise rcp.InputError("the recipe has no training data", GIVE_PAIRS)
            return None
        settings, training = self.settings, name == "train"
        rows = self._rows(name)
        pairs = Pairs(rows, settings, self.tokenizer, self.context.seed if training else None)
        sizes = [len(part.ids) for part in rows]
        if not any(sizes) or (training and settings.alternate and not all(sizes)):
            reasons = "".join(f"; {n:,} {why}" for why, n in pairs.summary.counts.items() if n)
            raise rcp.InputError(
                f"{'a file of ' if any(sizes) else ''}data.{name} has no usable pair{reasons}",
                "Check the files, and data.sequence_tokens.",
            )
        seen = {style for part in rows for style in part.names}
        if training and (missing := [style for style in settings.styles if style not in seen]):
            raise rcp.InputError(
                f"no training pair has the style '{missing[0]}' of data.styles; the data has:"
                f" {', '.join(sorted(seen))[:200] or 'no styles'}",
                "Correct data.styles, or name the field that holds the style in data.style.",
            )
        return pairs

    def examples(self, split: str) -> Iterator[Example]:
        """The pairs that fit, in order. Of a parallel record: each version, paired with itself."""
        versions = len(self.settings.styles)
        for part in self._rows(split):
            rows = range(len(part.ids))
            if self.settings.parallel:
                wanted = (row for row in rows if row // versions % versions == row % versions)
            else:
                wanted = (row for row in rows)
            for chunk in chunks(wanted, 256):
                sides = part.ids[chunk].reshape(-1, self.settings.sequence_tokens)
                texts = [text.strip() for text in self.tokenizer.decode(sides.tolist())]
                styles = [part.names[number] for number in part.styles[chunk]]
                yield from map(Example, texts[::2], texts[1::2], styles)

    def estimate(self) -> rcp.Estimate:
        return rcp.Estimate(2 * self.settings.sequence_tokens * self.settings.batch_size)

    def _parts(self, split: str) -> list[Part]:
        if split not in self._found:
            self._found[split] = find_parts(split, self.settings)
        return self._found[split]

    def _rows(self, split: str) -> list[Rows]:
        if split not in self._prepared:
            tokens, log = self.settings.sequence_tokens, self.context.log
            parts = self._parts(split)
            for part in parts:
                if isinstance(part, Texts) and part.is_authors_file():
                    log(
                        f"{part.records.origin} has no header with 'paraphrase' and 'text', so"
                        " every line is read as [author,] paraphrase, text."
                    )
            self._prepared[split] = [prepared(part, self.tokenizer, tokens, log) for part in parts]
        return self._prepared[split]

    def _new_tokenizer(self) -> Vocabulary:
        if self.settings.tokenizer:
            return Vocabulary.named(self.settings.tokenizer, self.context)
        parts, size = self._parts("train"), self.settings.vocab_size
        shards, key = [partial(_texts, part) for part in parts], [p.fingerprint for p in parts]
        return Vocabulary.learnt(shards, key, size, SPECIALS, _TEMPLATE, self.context)


def _texts(part: Part) -> Iterator[str]:
    if isinstance(part, Tokenised):
        raise rcp.InputError(
            f"{part} holds ids, from which no tokenizer can be learnt",
            "Set data.tokenizer to the one that made it.",
        )
    for group in part.groups():
        yield from sorted({text for pair in group for text in pair[:2]})
