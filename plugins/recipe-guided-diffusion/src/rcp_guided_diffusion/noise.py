"""The noise schedules, and random numbers that belong to an example rather than to a batch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_COSINE_OFFSET = 1e-4
_FAINT_SHARE = 0.09
_BITS = 24
# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def signal_share(schedule: str, level: Tensor) -> Tensor:
    """The paper's alpha-bar at `level` = t / T: 1 for clean text and 0 for pure noise."""
    if schedule == "sqrt":
        return (1 - level).sqrt()
    turn = math.pi / 2 / (1 + _COSINE_OFFSET)
    share = (torch.cos((level + _COSINE_OFFSET) * turn) / math.cos(_COSINE_OFFSET * turn)).square()
    return _FAINT_SHARE * share if schedule == "faint" else share


def noised(vectors: Tensor, noise: Tensor, schedule: str, level: Tensor) -> Tensor:
    """Mix `[rows, tokens, width]` word vectors with noise of that shape, at `[rows]` levels."""
    share = signal_share(schedule, level)[:, None, None]
    return share.sqrt() * vectors + (1 - share).sqrt() * noise


@dataclass
class Draws:
    """One SplitMix64 stream for each row, all advanced at once.

    The numbers depend on the row's seed alone: not on its neighbours, nor, as those of torch's
    generators do, on the device.
    """

    seeds: Tensor
    """int64 `[rows]`, on the device that is to hold the numbers."""
    taken: int = 0

    def integers(self, high: int) -> Tensor:
        """`[rows]`, uniform from 1 to `high`."""
        return _shifted(self.words(1)[:, 0], 1) % high + 1

    def uniform(self, count: int) -> Tensor:
        """`[rows, count]` in [0, 1)."""
        return _shifted(self.words(count), 64 - _BITS).float() / (1 << _BITS)

    def normal(self, tokens: int, width: int) -> Tensor:
        """`[rows, tokens, width]`, by the Box-Muller transform."""
        words, scale = self.words((tokens * width + 1) // 2), 1 << _BITS
        radius = ((_shifted(words, 64 - _BITS).float() + 1) / scale).log_().mul_(-2).sqrt_()
        angle = (words & (scale - 1)).float().mul_(2 * math.pi / scale)
        pairs = torch.cat([radius * angle.cos(), radius * angle.sin()], dim=1)
        return pairs[:, : tokens * width].unflatten(1, (tokens, width))

    def words(self, count: int) -> Tensor:
        """`[rows, count]`: the next 64-bit outputs."""
        places = torch.arange(self.taken + 1, self.taken + count + 1, device=self.seeds.device)
        self.taken += count
        words = self.seeds[:, None] + places * _INCREMENT
        for bits, factor in _MIXERS:
            words.bitwise_xor_(_shifted(words, bits)).mul_(factor)
        return words.bitwise_xor_(_shifted(words, 31))


def _shifted(words: Tensor, bits: int) -> Tensor:
    """A right shift that treats the words as unsigned."""
    return (words >> bits).bitwise_and_((1 << 64 - bits) - 1)
