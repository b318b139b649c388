"""The data source: a run's tokenizer, and its splits as cached ids."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path

import rcp
from rcp_block_diffusion.codec import Codec
from rcp_block_diffusion.corpus import PromptedText
from rcp_block_diffusion.splits import Examples
from rcp_text.batching import chunks
from rcp_text.cache import cached, content_digest, digest
from rcp_text.pairs import Pair
from rcp_text.sequences import Sequences, SequenceWriter
from rcp_text.vocabulary import Vocabulary, require_rows

_CHUNK_PAIRS = 1000
_END = "<|endoftext|>"
_BYTES_PER_TOKEN = 4.5


class PromptedData:
    def __init__(self, settings: PromptedText, context: rcp.Context) -> None:
        self.settings, self.vocab_size, self._context = settings, settings.vocab_size, context
        self._corpus, self._side_tokens = cache(settings.corpus), settings.sequence_tokens // 2
        self._log_once = cache(context.log)

    @cached_property
    def codec(self) -> Codec:
        settings, context = self.settings, self._context
        if settings.tokenizer:
            vocabulary = Vocabulary.named(settings.tokenizer, context)
        else:
            vocabulary = Vocabulary.kept(context) or self._learn()
        codec = Codec(vocabulary, settings.mask_token)
        require_rows(codec.size, self.vocab_size)
        return codec

    def split(self, name: str) -> Examples | None:
        if not (corpus := self._corpus(name)):
            return None
        settings, codec = self.settings, self.codec
        key = [corpus.fingerprint, codec.vocabulary.fingerprint, codec.bos, codec.eos, codec.mask]
        key += [settings.source_prefix, settings.target_prefix, self._side_tokens]
        folder = cached("prompted-1", key, lambda to: self._encode(name, to), self._context.log)
        about = json.loads((folder / "about.json").read_bytes())
        sources, targets = Sequences.open(folder / "source"), Sequences.open(folder / "target")
        if not len(sources):
            reasons = "".join(f"; {count:,} {why}" for why, count in about["counts"].items())
            raise rcp.InputError(f"data.{name} has no usable pair{reasons}", "Check its files.")
        counts = {"prompt tokens": len(sources.ids), "target tokens": len(targets.ids)}
        steps = math.ceil(len(sources) / settings.batch_size) if name == "train" else None
        summary = rcp.Summary(about["fingerprint"], len(sources), steps, counts | about["counts"])
        seed = self._context.seed if name == "train" else None
        return Examples(sources, targets, summary, codec, settings.batch_size, seed)

    def texts(self, split: str) -> Iterator[Pair]:
        return self._usable(split, Counter())

    def prompts(self, sources: Sequence[str], limit: int | None) -> list[list[int]]:
        """What sampling starts from: each source as in training, and the targets' prefix."""
        rows, limit = (
            self._sources([source.strip() for source in sources]),
            limit or self._side_tokens,
        )
        if cut := sum(len(row) > limit for row in rows):
            self._log_once(
                f"{cut:,} of {len(rows):,} prompts are cut to {limit:,} tokens"
                " (generate.max_prompt_tokens)."
            )
        # A space at the prefix's end belongs to the token after it.
        (prefix,) = self.codec.encode([self.settings.target_prefix.rstrip(" ")])
        return [row[:limit] + prefix for row in rows]

    def estimate(self) -> rcp.Estimate:
        settings, corpus = self.settings, self._corpus("train")
        assert corpus
        # A source at its limit and a short target, as in summarisation, unless the text is at hand.
        unknown = rcp.Estimate(settings.batch_size * settings.sequence_tokens * 9 // 16)
        total = corpus.rough_tokens()
        if total is None or not (sample := list(islice(self.texts("train"), _CHUNK_PAIRS))):
            return unknown
        sides = [len(side.encode()) / _BYTES_PER_TOKEN + 2 for side in chain(*sample)]
        kept = sum(min(side, self._side_tokens) for side in sides) / len(sample)
        pairs = len(sample) if len(sample) < _CHUNK_PAIRS else 2 * total * len(sample) / sum(sides)
        steps = math.ceil(pairs / settings.batch_size)
        return rcp.Estimate(round(kept * settings.batch_size), steps, round(4 * kept * pairs))

    def _usable(self, split: str, counts: Counter[str]) -> Iterator[Pair]:
        """A source may be empty, for a model of the targets alone."""
        corpus = self._corpus(split)
        for source, target in corpus.pairs() if corpus else ():
            if target:
                yield source, target
            else:
                counts["skipped for an empty target"] += 1

    def _sources(self, texts: Sequence[str]) -> list[list[int]]:
        codec, prefix = self.codec, self.settings.source_prefix
        return [[codec.bos, *ids, codec.eos] for ids in codec.encode([prefix + t for t in texts])]

    def _targets(self, texts: Sequence[str]) -> list[list[int]]:
        codec, prefix = self.codec, self.settings.target_prefix
        return [[*ids, codec.eos] for ids in codec.encode([prefix + text for text in texts])]

    def _encode(self, split: str, folder: Path) -> None:
        counts: Counter[str] = Counter()
        limit = self._side_tokens
        with (
            SequenceWriter(folder / "source", self.codec.size) as sources,
            SequenceWriter(folder / "target", self.codec.size) as targets,
        ):
            sides = ("sources", sources, self._sources), ("targets", targets, self._targets)
            for number, chunk in enumerate(chunks(self._usable(split, counts), _CHUNK_PAIRS), 1):
                for side, (name, writer, frame) in enumerate(sides):
                    rows = frame([pair[side] for pair in chunk])
                    counts[f"{name} cut to {limit} tokens"] += sum(len(r) > limit for r in rows)
                    writer.extend([row[:limit] for row in rows])
                if number % 100 == 0:
                    self._context.log(f"Encoded {number * _CHUNK_PAIRS:,} pairs ...")
        fingerprint = digest([content_digest(file) for file in sorted(folder.iterdir())])
        (folder / "about.json").write_text(
            json.dumps({"counts": counts, "fingerprint": fingerprint})
        )

    def _learn(self) -> Vocabulary:
        settings, corpus = self.settings, self._corpus("train")
        assert corpus
        prefixes = settings.source_prefix, settings.target_prefix

        def texts() -> Iterator[str]:
            for pair in self.texts("train"):
                yield from (prefix + text for prefix, text in zip(prefixes, pair, strict=True))

        if settings.mask_token == _END:
            raise rcp.InputError(f"data.mask_token is {_END}, which ends a text", "Choose another.")
        return Vocabulary.learnt(
            [texts],
            [corpus.fingerprint, prefixes],
            self.vocab_size,
            {"eos": _END, "mask": settings.mask_token},
            ("$A", "$A $B"),
            self._context,
        )
