"""Made-up reviews for the demo: `demo://reviews:train`, `:valid` and `:test`.

Counting words does not solve them: "not" turns a verdict round, and the one after "but" wins.
"""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass

import rcp
from rcp_text.cache import digest
from rcp_text.locations import demo_split

_SIZES = {"train": 12_000, "valid": 500, "test": 500}
_THINGS = ("film", "plot", "music", "acting", "ending", "script", "dialogue", "story", "cast")
_DEGREES = ("", "", "very ", "really ", "quite ", "so ")
_VERDICTS = (
    ("bad", "dull", "weak", "boring", "clumsy", "silly", "flat", "tiresome"),
    ("good", "great", "moving", "clever", "charming", "funny", "fresh", "gripping"),
)


@dataclass(frozen=True)
class Reviews:
    split: str

    @classmethod
    def parse(cls, key: str, location: str, pair: bool) -> Reviews:
        split = demo_split(key, location, "reviews")
        if pair:
            raise rcp.SettingError(key, f"{location} has no pairs", "Name your own data.")
        return cls(split)

    @property
    def fingerprint(self) -> str:
        return digest(list(self.rows()))

    def place(self, index: int) -> str:
        return f"demo://reviews:{self.split}, record {index + 1}"

    def rows(self) -> Iterator[tuple[str, ...]]:
        """No review occurs in two splits."""
        draws, left = random.Random(self.split), _SIZES[self.split]
        while left:
            text, positive = _clause(draws)
            if draws.random() < 0.5:
                text = f"{_clause(draws)[0]}, but {text}"
            home = {0: "valid", 1: "test"}.get(hashlib.sha256(text.encode()).digest()[0] % 8)
            if (home or "train") == self.split:
                left -= 1
                yield f"{text}.", "positive" if positive else "negative"


def _clause(draws: random.Random) -> tuple[str, bool]:
    def pick(words: tuple[str, ...]) -> str:
        return words[int(draws.random() * len(words))]  # Only `random()` is stable across Pythons.

    praise, negated = draws.random() < 0.5, draws.random() < 0.3
    verdict = f"{'not ' * negated}{pick(_DEGREES)}{pick(_VERDICTS[praise])}"
    return f"the {pick(_THINGS)} was {verdict}", praise != negated
