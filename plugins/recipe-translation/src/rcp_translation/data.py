"""The data source: which vocabulary a run has, and its three splits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import rcp
from rcp_text.lines import read_lines
from rcp_text.pairs import Corpus, Pair
from rcp_text.tokenizer import FILE, Tokenizer, learnt_bpe
from rcp_text.vocabulary import require_rows
from rcp_translation import SPECIALS
from rcp_translation.binarized import Binarized, find_corpus
from rcp_translation.components import ParallelText
from rcp_translation.moses import read_merges
from rcp_translation.prepare import Cleaning, Encoded, encode, usable_pairs
from rcp_translation.splits import Pairs
from rcp_translation.vocabulary import (
    CODES_FILE,
    DICTIONARY_FILE,
    Bpe,
    Codec,
    Dictionary,
    read_symbols,
)


class ParallelData:
    def __init__(self, settings: ParallelText, context: rcp.Context) -> None:
        self._settings, self._context = settings, context
        self._cleaning = Cleaning(settings.max_words, settings.max_word_ratio)
        self._corpora: dict[str, Corpus | Binarized] = {}

    @property
    def vocab_size(self) -> int:
        """Rows of the embedding, known without preparing anything."""
        return len(self._dictionary.symbols) if self._dictionary else self._settings.vocab_size

    @cached_property
    def vocabulary(self) -> Codec:
        if self._dictionary:
            return self._dictionary
        if self._settings.bpe_codes:
            raise rcp.InputError(
                "data.bpe_codes is set, but the data has no dictionary", "Unset it: rcp learns BPE."
            )
        kept = self._context.assets / FILE
        found = Tokenizer(kept) if kept.exists() else self._learn()
        require_rows(found.size, self.vocab_size)
        return Bpe(found)

    def split(self, name: str) -> Pairs | None:
        if not getattr(self._settings, name):
            return None
        encoded = self._encoded(name)
        if name == "train":
            pairs = Pairs.for_training(encoded, self._settings, self._context.seed)
        else:
            pairs = Pairs.for_evaluation(encoded, self._settings)
        if not pairs.summary.examples:
            reasons = "".join(f"; {n:,} {why}" for why, n in pairs.summary.counts.items() if n)
            raise rcp.InputError(
                f"data.{name} has no usable pair{reasons}",
                "Check its files and the limits in [data].",
            )
        return pairs

    def texts(self, split: str) -> Iterator[Pair]:
        corpus = self._corpus(split)
        if isinstance(corpus, Corpus):
            return usable_pairs(corpus, None, Counter())
        assert self._dictionary
        encoded, raw = self._encoded(split), Path(f"{corpus.prefix}.raw.{self._settings.target}")
        rows = range(len(encoded.sources))
        if raw.exists():
            references = list(read_lines(raw))
            if len(references) != len(rows):
                raise rcp.InputError(
                    f"{raw} has {len(references):,} lines for {len(rows):,} sentences",
                    "Replace it.",
                )
        else:
            self._context.log(f"There is no {raw}, so the references are detokenised targets.")
            references = self._dictionary.decode([encoded.targets[row].tolist() for row in rows])
        sources = [self._dictionary.spell(encoded.sources[row].tolist()) for row in rows]
        return zip(sources, references, strict=True)

    def estimate(self) -> rcp.Estimate:
        step_tokens = self._settings.batch_tokens * self._settings.batches_per_step
        if (tokens := self._corpus("train").rough_tokens()) is None:
            return rcp.Estimate(step_tokens)
        return rcp.Estimate(step_tokens, math.ceil(tokens / step_tokens), round(5 * tokens))

    def _corpus(self, name: str) -> Corpus | Binarized:
        if name not in self._corpora:
            settings = self._settings
            found = find_corpus(name, getattr(settings, name), settings.source, settings.target)
            self._corpora[name] = found
        return self._corpora[name]

    def _encoded(self, name: str) -> Encoded:
        corpus, dictionary = self._corpus(name), self._dictionary
        if isinstance(corpus, Binarized):
            own = corpus.dictionaries
            if not dictionary or any(read_symbols(file) != dictionary.symbols for file in own):
                raise rcp.InputError(
                    f"{own[0]} and {own[1].name} are not both this run's vocabulary",
                    "Use data that was binarised with the run's joint dictionary, or raw text.",
                )
        elif dictionary and not dictionary.codes:
            raise rcp.InputError(
                f"data.{name} is raw text, and the run's dictionary came without its BPE merges",
                "Set data.bpe_codes to their file, or give binarised data.",
            )
        cleaning = self._cleaning if name == "train" else None
        return encode(corpus, cleaning, self.vocabulary, self.vocab_size, self._context.log)

    def _learn(self) -> Tokenizer:
        corpus = self._corpus("train")
        assert isinstance(corpus, Corpus)

        def texts() -> Iterator[str]:
            # Learning can take many minutes; a fault in any split should not wait for that.
            splits = map(self._corpus, ("valid", "test", "train"))
            for _ in chain(*(split.pairs() for split in splits if isinstance(split, Corpus))):
                pass
            return chain.from_iterable(usable_pairs(corpus, self._cleaning, Counter()))

        key = [corpus.fingerprint, vars(self._cleaning)]
        return learnt_bpe(texts, key, self._settings.vocab_size, SPECIALS, self._context)

    @cached_property
    def _dictionary(self) -> Dictionary | None:
        """The original's kind of vocabulary, if the run was imported or its data is binarised."""
        settings, assets = self._settings, self._context.assets
        kept, codes = assets / DICTIONARY_FILE, assets / CODES_FILE
        if (assets / FILE).exists():
            return None
        if not kept.exists():
            if not isinstance(corpus := self._corpus("train"), Binarized):
                return None
            file = corpus.dictionaries[0]
            size = len(read_symbols(file))
            rcp.write_whole(kept, file.read_bytes())
            if size != settings.vocab_size:
                self._context.log(f"{file} has {size:,} ids, which stand for data.vocab_size.")
        if settings.bpe_codes:
            _keep_merges(Path(settings.bpe_codes), codes)
        merges = codes if codes.exists() else None
        if not merges:
            self._context.log(
                "Without data.bpe_codes, input must be tokenised and cut into pieces."
            )
        return Dictionary(kept, merges, (settings.source, settings.target))


def _keep_merges(given: Path, kept: Path) -> None:
    """Once the run has its copy, the given file may go."""
    if not kept.exists():
        rcp.write_whole(kept, f"{read_merges(given)}\n")
    elif given.exists() and read_merges(given) != read_merges(kept):
        raise rcp.InputError(
            f"{given} differs from the run's own merges, {kept}",
            "Unset data.bpe_codes, or start a new run.",
        )
