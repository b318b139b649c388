"""Sequences of unequal length laid end to end, so that no work is spent on padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

__all__ = ["Packing"]


@dataclass(frozen=True)
class Packing:
    """Where each sequence lies in a packed `[tokens, ...]` tensor. No sequence is empty.

    Made on the host while a batch is loaded, so that using it never waits for the device.
    """

    offsets: Tensor
    """int32 `[rows + 1]`: where each sequence starts, then the number of tokens."""
    positions: Tensor
    """`[tokens]`: each token's index within its sequence."""
    slots: Tensor
    """`[tokens]`: each token's index in the flattened `[rows, longest]` layout."""
    mask: Tensor
    """bool `[rows, longest]`: true at real tokens."""

    @classmethod
    def of(cls, lengths: ArrayLike) -> Packing:
        sizes = np.asarray(lengths, dtype=np.int64)
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        mask = np.arange(sizes.max()) < sizes[:, None]
        slots = np.flatnonzero(mask)
        return cls(
            offsets=torch.from_numpy(offsets.astype(np.int32)),
            positions=torch.from_numpy(slots % mask.shape[1]),
            slots=torch.from_numpy(slots),
            mask=torch.from_numpy(mask),
        )

    @property
    def rows(self) -> int:
        return self.mask.shape[0]

    @property
    def longest(self) -> int:
        return self.mask.shape[1]

    @property
    def tokens(self) -> int:
        return self.slots.shape[0]

    @property
    def is_full(self) -> bool:
        """Whether all sequences are equally long."""
        return self.tokens == self.mask.numel()

    def pad(self, packed: Tensor) -> Tensor:
        """`[tokens, ...]` to `[rows, longest, ...]`, with zeros on the right."""
        if not self.is_full:
            blank = packed.new_zeros(self.mask.numel(), *packed.shape[1:])
            packed = blank.index_copy_(0, self.slots, packed)
        return packed.unflatten(0, (self.rows, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        """`[rows, longest, ...]` to `[tokens, ...]`."""
        flat = padded.flatten(0, 1)
        return flat if self.is_full else flat.index_select(0, self.slots)
