"""What the evaluators of generated text share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import rcp

__all__ = ["limit_note"]


class HasTexts(Protocol):
    def texts(self, split: str) -> Iterator[tuple[str, str]]:
        """Each example's input and reference, as written, in the corpus's order."""


def generated(
    data: HasTexts,
    split: str,
    generate: Callable[[Sequence[str]], list[str]],
    valid_examples: int | None,
) -> list[rcp.Sample]:
    """The model's output for each example, or for the first `valid_examples` in validation."""
    if not hasattr(data, "texts"):
        raise rcp.SettingError(
            "use", "needs data with reference texts", "Choose another evaluator."
        )
    pairs = list(islice(data.texts(split), valid_examples if split == "valid" else None))
    outputs = generate([prompt for prompt, _ in pairs]) if pairs else []
    return [
        rcp.Sample(str(prompt), output, reference)
        for (prompt, reference), output in zip(pairs, outputs, strict=True)
    ]


def limit_note(split: str, valid_examples: int | None, scored: int) -> str:
    """What a scorer's description ends with, so that a partial score is not taken for a full."""
    return f", valid_examples:{scored}" if split == "valid" and scored == valid_examples else ""
