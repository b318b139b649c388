"""Raw texts to token ids on all cores, in memory that does not grow with the corpus."""

from __future__ import annotations

import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rcp_text.cache import cached
from rcp_text.sequences import Sequences, SequenceWriter
from rcp_text.tokenizer import Tokenizer

__all__ = ["Tokenized", "encoded", "tokenized"]

# An encoding takes about 100 bytes a token until its ids are copied out.
_CHUNK_CHARACTERS = 1 << 20
_CHUNKS_AT_ONCE = 3
_REPORT_SECONDS = 60


@dataclass(frozen=True)
class Tokenized:
    sequences: Sequences
    """One for each text, in order, even for an empty text."""
    counts: Counter[str]
    """What the reader counted."""


def tokenized(
    texts: Callable[[Counter[str]], Iterable[str]],
    key: Any,
    tokenizer: Tokenizer,
    name: str,
    log: Callable[[str], None],
    opening: Sequence[int] = (),
) -> Tokenized:
    """The ids of `texts`, from the token cache. They are read only if it lacks them.

    `key` is JSON that covers all that shapes the texts, such as a file's fingerprint and a field.
    `texts` may count what it skips in the counter that it is given. `name` is for the log.
    The ids of `opening` go in front of every text's.
    """

    def build(folder: Path) -> None:
        log(f"Tokenising {name} ...")
        counts: Counter[str] = Counter()
        done, reported = 0, time.monotonic()
        with SequenceWriter(folder / "ids", tokenizer.size) as writer:
            for rows in encoded(texts(counts), tokenizer):
                writer.extend([[*opening, *row] for row in rows] if opening else rows)
                done += sum(map(len, rows))
                if time.monotonic() - reported > _REPORT_SECONDS:
                    log(f"  {done:,} tokens so far")
                    reported = time.monotonic()
        (folder / "counts.json").write_text(json.dumps(counts))

    folder = cached("documents-1", [key, tokenizer.fingerprint, list(opening)], build, log)
    counts = Counter(json.loads((folder / "counts.json").read_bytes()))
    return Tokenized(Sequences.open(folder / "ids"), counts)


def encoded(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[list[int]]]:
    """Each text's ids, a chunk at a time. Reading goes on while earlier chunks are encoded."""
    waiting: deque[Future[list[list[int]]]] = deque()
    with ThreadPoolExecutor(_CHUNKS_AT_ONCE, thread_name_prefix="rcp-tokenise") as pool:
        for chunk in _chunks(texts):
            if len(waiting) == _CHUNKS_AT_ONCE:
                yield waiting.popleft().result()
            waiting.append(pool.submit(tokenizer.encode, chunk))
        while waiting:
            yield waiting.popleft().result()


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text) + 16) >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
