"""From a corpus to filtered ids in the cache, a chunk at a time."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rcp_text.batching import chunks
from rcp_text.cache import cached, content_digest, digest
from rcp_text.pairs import Corpus, Pair
from rcp_text.sequences import Sequences, SequenceWriter
from rcp_translation.binarized import Binarized
from rcp_translation.vocabulary import Codec

_CHUNK_PAIRS = 4000
_LONGEST_WORD = 1000
# Thai, Lao, Tibetan and Burmese; Khmer; kana; Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9f"
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)

EncodedPair = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Cleaning:
    """The original's rules for training text."""

    max_words: int
    max_word_ratio: float

    def fault(self, source: str, target: str) -> str | None:
        words = _words(source), _words(target)
        fewer, more = sorted(map(len, words))
        if not fewer:
            return "an empty side"
        if more > self.max_words:
            return f"over {self.max_words} words"
        if more > fewer * self.max_word_ratio:
            return f"one side over {self.max_word_ratio:g} times as long"
        long_line = max(len(source), len(target)) > _LONGEST_WORD
        if long_line and any(len(word) > _LONGEST_WORD for side in words for word in side):
            return f"a word of over {_LONGEST_WORD} characters"
        return None


def _words(text: str) -> list[str]:
    """In a script without spaces, each character counts as a word."""
    return (text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)).split()


@dataclass(frozen=True)
class Encoded:
    sources: Sequences
    targets: Sequences
    vocabulary: Codec
    skipped: dict[str, int]
    fingerprint: str


def usable_pairs(
    corpus: Corpus, cleaning: Cleaning | None, skipped: Counter[str]
) -> Iterator[Pair]:
    """Without `cleaning`, as in evaluation, only a line that is blank on both sides is skipped."""
    for source, target in corpus.pairs():
        fault = "both sides blank" if not source and not target else None
        if fault := fault or (cleaning.fault(source, target) if cleaning else None):
            skipped[f"skipped for {fault}"] += 1
        else:
            yield source, target


def encode(
    corpus: Corpus | Binarized,
    cleaning: Cleaning | None,
    vocabulary: Codec,
    vocab_size: int,
    log: Callable[[str], None],
) -> Encoded:
    def build(folder: Path) -> None:
        skipped: Counter[str] = Counter()
        if isinstance(corpus, Binarized):
            pairs = corpus.encoded_pairs(vocab_size)
        else:
            pairs = _from_text(usable_pairs(corpus, cleaning, skipped), vocabulary)
        with (
            SequenceWriter(folder / "source", vocab_size) as sources,
            SequenceWriter(folder / "target", vocab_size) as targets,
        ):
            for number, chunk in enumerate(chunks(pairs, _CHUNK_PAIRS), 1):
                sources.extend([source for source, _ in chunk])
                targets.extend([target for _, target in chunk])
                if number % 125 == 0:
                    log(f"Encoded {number * _CHUNK_PAIRS:,} pairs ...")
        fingerprint = digest([content_digest(file) for file in sorted(folder.iterdir())])
        (folder / "about.json").write_text(
            json.dumps({"skipped": skipped, "fingerprint": fingerprint})
        )

    key = [corpus.fingerprint, cleaning and vars(cleaning), vocabulary.fingerprint, vocab_size]
    folder = cached("pairs-1", key, build, log)
    about = json.loads((folder / "about.json").read_bytes())
    sources, targets = (Sequences.open(folder / side) for side in ("source", "target"))
    return Encoded(sources, targets, vocabulary, **about)


def _from_text(pairs: Iterator[Pair], vocabulary: Codec) -> Iterator[EncodedPair]:
    for chunk in chunks(pairs, _CHUNK_PAIRS):
        sources, targets = zip(*chunk, strict=True)
        yield from zip(
            vocabulary.encode(sources), vocabulary.encode(targets, target=True), strict=True
        )
