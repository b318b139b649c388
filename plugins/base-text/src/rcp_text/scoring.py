"""What the evaluators of generated text share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import rcp

__all__ = ["limit_note"]


class HasTexts(Protocol):
    def texts(self, split: str) -> Iterator[tuple[str, str]]:
        """Each example's input and reference, as written, in the corpus's order."""


@dataclass(frozen=True)
class AgainstReferences:
    valid_examples: int | None = None
    """Decode only the first so many validation examples: none for 0. It never limits the test."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "valid_examples", at_least=0)

    def generated(
        self, data: HasTexts, split: str, generate: Callable[[Sequence[str]], list[str]]
    ) -> list[rcp.Sample]:
        if not hasattr(data, "texts"):
            raise rcp.SettingError(
                "use", "needs data with reference texts", "Choose another evaluator."
            )
        pairs = list(islice(data.texts(split), self.valid_examples if split == "valid" else None))
        outputs = generate([prompt for prompt, _ in pairs]) if pairs else []
        return [
            rcp.Sample(str(prompt), output, reference)
            for (prompt, reference), output in zip(pairs, outputs, strict=True)
        ]


def limit_note(split: str, valid_examples: int | None, scored: int) -> str:
    """What a scorer's description ends with, so that a partial score is not taken for a full."""
    return f", valid_examples:{scored}" if split == "valid" and scored == valid_examples else ""
