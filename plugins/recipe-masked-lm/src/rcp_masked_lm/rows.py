"""Cutting tokenised documents into rows. No row spans two documents, and no token is lost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcp_masked_lm.masking import uniform
from rcp_text.cache import cached
from rcp_text.sequences import Ints, Sequences, mapped
from rcp_text.tokenizer import Tokenizer

_DOCUMENTS_AT_ONCE = 1 << 14
_TOKENS_AT_ONCE = 1 << 22
_SENTENCE_ENDS = tuple(".!?。！？।")


@dataclass(frozen=True)
class Cutting:
    longest: int
    """Tokens in a full row, without `[CLS]` and `[SEP]`."""
    short_fraction: float

    def ends(self, documents: Sequences, numbers: Ints, is_stop: NDArray[np.bool_]) -> Ints:
        """Where the rows of these documents end. `is_stop` marks the ids that end a sentence."""
        starts, ends = documents.offsets[numbers], documents.offsets[numbers + 1]
        chance, size = uniform(numbers, 2).T
        short = chance < self.short_fraction
        counts = np.where(short, 0, -((starts - ends) // self.longest))
        within = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
        found = [np.minimum(starts.repeat(counts) + within * self.longest, ends.repeat(counts))]
        for index in np.flatnonzero(short):
            target = 2 + int(size[index] * (self.longest - 1))
            found.append(starts[index] + self._short(is_stop[documents[numbers[index]]], target))
        return np.sort(np.concatenate(found))

    def _short(self, stops: NDArray[np.bool_], target: int) -> Ints:
        """Each row takes whole sentences until it has `target` tokens, or is full."""
        sentence_ends = np.append(np.flatnonzero(stops) + 1, len(stops))
        ends = [0]
        while (start := ends[-1]) < len(stops):
            end = sentence_ends[sentence_ends.searchsorted(min(start + target, len(stops)))]
            ends.append(min(int(end), start + self.longest))
        return np.array(ends[1:], dtype=np.int64)


def cut(
    documents: Sequences,
    key: Any,
    tokenizer: Tokenizer,
    cutting: Cutting,
    log: Callable[[str], None],
) -> tuple[Sequences, Ints]:
    """The rows, and how often each id occurs. `key` covers all that shaped `documents`."""

    def build(folder: Path) -> None:
        pieces = tokenizer.decode([[number] for number in range(tokenizer.size)])
        is_stop = np.array([piece.strip().endswith(_SENTENCE_ENDS) for piece in pieces])
        with (folder / "offsets").open("wb") as file:
            file.write(bytes(8))
            for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
                numbers = np.arange(first, min(first + _DOCUMENTS_AT_ONCE, len(documents)))
                file.write(cutting.ends(documents, numbers, is_stop).tobytes())
        counts = np.zeros(tokenizer.size, dtype=np.int64)
        for first in range(0, len(documents.ids), _TOKENS_AT_ONCE):
            ids = documents.ids[first : first + _TOKENS_AT_ONCE]
            counts += np.bincount(ids, minlength=tokenizer.size)
        (folder / "counts").write_bytes(counts.tobytes())

    folder = cached("masked-rows-1", [key, vars(cutting)], build, log)
    offsets, counts = (mapped(folder / name, "int64") for name in ("offsets", "counts"))
    return Sequences(documents.ids, offsets), counts
