"""The data source: which tokenizer a run has, and its three splits."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import rcp
from rcp_patch_lm.corpus import Corpus
from rcp_patch_lm.packed_text import SPECIALS, PackedText
from rcp_patch_lm.prepared import Prepared
from rcp_patch_lm.streamed import Streamed
from rcp_text.locations import plain_name
from rcp_text.records import Records
from rcp_text.streams import Shard
from rcp_text.vocabulary import Vocabulary

# For English prose.
_BYTES_PER_TOKEN = 4
_COMPRESSION = 3


def keep_model_tokenizer(name: str, context: rcp.Context, remote_code: bool) -> None:
    """Kept apart, since `data.tokenizer` may name another."""
    try:
        Vocabulary.named(name, _of_model(context), remote_code)
    except rcp.InputError as error:
        context.log(f"The model brings no tokenizer: {error.cause}")


def _of_model(context: rcp.Context) -> rcp.Context:
    return replace(context, assets=context.assets / "pretrained")


class PackedData:
    def __init__(self, settings: PackedText, context: rcp.Context) -> None:
        self.settings, self.context = settings, context

    @property
    def vocab_size(self) -> int:
        """Rows of a new model's embedding."""
        return self.settings.vocab_size or self.tokenizer.size

    @cached_property
    def tokenizer(self) -> Vocabulary:
        settings = self.settings
        if settings.tokenizer:
            found = Vocabulary.named(settings.tokenizer, self.context, settings.remote_code)
        else:
            found = Vocabulary.kept(self.context) or self.model_tokenizer or self._learn()
        if found.size > (settings.vocab_size or found.size):
            raise rcp.InputError(
                f"the tokenizer has {found.size:,} ids, and data.vocab_size is"
                f" {settings.vocab_size:,}",
                "Take the tokenizer's size with --set data.vocab_size=none.",
            )
        return found

    @cached_property
    def model_tokenizer(self) -> Vocabulary | None:
        """The one that a pretrained model brought."""
        return Vocabulary.kept(_of_model(self.context))

    @cached_property
    def bos(self) -> int:
        """The id that opens a document. Some tokenizers only have one that ends it."""
        if (found := self.tokenizer.special("bos", "eos", "cls")) is None:
            raise rcp.InputError(
                "the tokenizer has no token to put between documents",
                "Name a bos_token or an eos_token in its tokenizer_config.json.",
            )
        return found

    def split(self, name: str) -> Prepared | Streamed | None:
        settings, training = self.settings, name == "train"
        if not getattr(settings, name):
            return None
        corpus = self._train.part(settings.train_share) if training else self._corpus(name)
        if training and settings.streaming:
            return Streamed(corpus, self.tokenizer, self.bos, settings, self.context)
        prepared = Prepared(corpus, self.tokenizer, self.bos, settings, training, self.context)
        if not prepared.summary.examples:
            raise settings.too_little(name, prepared.summary.counts["tokens"])
        return prepared

    def estimate(self) -> rcp.Estimate:
        settings = self.settings
        step_positions = settings.rows * settings.positions
        origins = [records.origin for records in Records.find("train", settings.train)]
        files = [origin for origin in origins if isinstance(origin, Path)]
        if files != origins:
            return rcp.Estimate(step_positions)
        size = sum(f.stat().st_size * (1 if plain_name(f) == f else _COMPRESSION) for f in files)
        tokens = size / _BYTES_PER_TOKEN * (settings.train_share[1] - settings.train_share[0])
        id_bytes = 2 if (settings.vocab_size or math.inf) <= 1 << 16 else 4
        cache_bytes = None if settings.streaming else round(id_bytes * tokens)
        return rcp.Estimate(step_positions, math.ceil(tokens / settings.batch_tokens), cache_bytes)

    @cached_property
    def _train(self) -> Corpus:
        return self._corpus("train", self.settings.streaming)

    def _corpus(self, name: str, streaming: bool = False) -> Corpus:
        shards: list[Shard] = []
        for records in Records.find(name, getattr(self.settings, name)):
            shards += Shard.streamed(records) if streaming else [Shard(records)]
        return Corpus.of(shards, self.settings)

    def _learn(self) -> Vocabulary:
        """From all of `train`, whatever its share, so that stages and baselines agree."""
        settings, corpus = self.settings, self._train
        if settings.vocab_size is None:
            raise rcp.InputError(
                "the run has no tokenizer",
                "Name one in data.tokenizer, or set data.vocab_size to learn one from data.train.",
            )
        # Bad records are reported when the split is read.
        texts = [
            partial(corpus.texts, n, lambda _: None, Counter()) for n in range(len(corpus.shards))
        ]
        key = [
            (shard.glance(), next(first(), None)) if settings.streaming else corpus.key(number)
            for number, (shard, first) in enumerate(zip(corpus.shards, texts, strict=True))
        ]
        template = ("<s> $A", "<s> $A <s>:1 $B:1")
        return Vocabulary.learnt(
            texts, [key, corpus.reading], settings.vocab_size, SPECIALS, template, self.context
        )
