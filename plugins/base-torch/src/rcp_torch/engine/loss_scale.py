"""Dynamic loss scaling, which keeps small fp16 gradients from vanishing."""

from __future__ import annotations

from dataclasses import dataclass

_GROWTH_STEPS = 2000
_LOWEST, _HIGHEST = 2.0**-8, 2.0**32


@dataclass
class LossScale:
    value: float = 2.0**15
    good_steps: int = 0

    def overflowed(self) -> None:
        self.value, self.good_steps = max(self.value / 2, _LOWEST), 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == _GROWTH_STEPS:
            self.value, self.good_steps = min(self.value * 2, _HIGHEST), 0
