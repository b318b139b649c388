"""Pairs as rows of ids in the cache: the paraphrase, then the text, each padded."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rcp
from rcp_guided_diffusion import BOS, EOS, PAD
from rcp_guided_diffusion.corpus import Demo, Part, Texts, Tokenised
from rcp_text.batching import chunks
from rcp_text.cache import cached, digest
from rcp_text.sequences import Ints, mapped
from rcp_text.tokenizer import Tokenizer

_CHUNK = 4096

Chunk = tuple[Ints, list[str]]
"""Rows of ids, and the style of each."""


@dataclass(frozen=True)
class Rows:
    ids: NDArray[Any]
    """`[pairs, 2 * tokens]`, mapped from disk."""
    styles: NDArray[Any]
    """Each pair's index into `names`."""
    names: list[str]
    skipped: dict[str, int]
    fingerprint: str


def padded(rows: Sequence[Sequence[int]], tokens: int) -> Ints:
    """`[rows, tokens]`: each row between `<s>` and `</s>`, then padding."""
    ids = np.full((len(rows), tokens), PAD, dtype=np.int64)
    for place, row in zip(ids, rows, strict=True):
        place[: len(row) + 2] = [BOS, *row, EOS]
    return ids


def prepared(part: Part, tokenizer: Tokenizer, tokens: int, log: Callable[[str], None]) -> Rows:
    key = [part.fingerprint, tokenizer.fingerprint, tokens]
    dtype = "uint16" if tokenizer.size <= 1 << 16 else "uint32"

    def write(folder: Path) -> None:
        names: dict[str, int] = {}
        skipped: Counter[str] = Counter()
        if isinstance(part, Tokenised):
            found = _copied(part, tokenizer.size, tokens)
        else:
            found = _encoded(part, tokenizer, tokens, skipped)
        with (folder / "ids").open("wb") as ids, (folder / "styles").open("wb") as styles:
            for rows, labels in found:
                ids.write(rows.astype(dtype).tobytes())
                numbers = [names.setdefault(label, len(names)) for label in labels]
                styles.write(np.array(numbers, dtype=np.int32).tobytes())
        (folder / "about.json").write_text(json.dumps([list(names), skipped]))

    folder = cached("paraphrase-pairs-2", key, write, log)
    names, skipped = json.loads((folder / "about.json").read_bytes())
    ids = mapped(folder / "ids", dtype).reshape(-1, 2 * tokens)
    return Rows(ids, mapped(folder / "styles", "int32"), names, skipped, digest(key))


def _encoded(
    part: Texts | Demo, tokenizer: Tokenizer, tokens: int, skipped: Counter[str]
) -> Iterator[Chunk]:
    for groups in chunks(part.groups(), _CHUNK):
        texts = list({text for group in groups for pair in group for text in pair[:2]})
        ids = dict(zip(texts, tokenizer.encode(texts), strict=True))
        kept = []
        for group in groups:
            sides = [text for pair in group for text in pair[:2]]
            if not all(sides):
                skipped["skipped for an empty side"] += len(group)
            elif max(len(ids[text]) for text in sides) + 2 > tokens:
                skipped[f"skipped for over {tokens} tokens"] += len(group)
            else:
                kept += group
        rows = padded([ids[text] for pair in kept for text in pair[:2]], tokens)
        yield rows.reshape(-1, 2 * tokens), [pair.style for pair in kept]


def _copied(part: Tokenised, vocab_size: int, tokens: int) -> Iterator[Chunk]:
    if "input_ids" not in part.dataset.column_names:
        raise rcp.InputError(f"{part} has no column input_ids", "Give a tokenised folder.")
    for batch in part.dataset.iter(_CHUNK):
        if wrong := {len(row) for row in batch["input_ids"]} - {2 * tokens}:
            raise rcp.InputError(
                f"{part} has rows of {min(wrong)} ids, not {2 * tokens}",
                "Set data.sequence_tokens to half the length of a row.",
            )
        rows = np.array(batch["input_ids"], dtype=np.int64)
        if rows.min() < 0 or rows.max() >= vocab_size:
            raise rcp.InputError(
                f"{part} has ids from {rows.min():,} to {rows.max():,}, and the tokenizer has"
                f" {vocab_size:,}",
                "Set data.tokenizer to the one that made it.",
            )
        yield rows, [str(label) for label in batch.get("label", [""] * len(rows))]
