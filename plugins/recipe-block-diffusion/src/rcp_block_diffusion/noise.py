"""The forward process: which target tokens each kind of model must predict.

A row's draws come from its own seed and length, so its neighbours in a batch change nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rcp_block_diffusion.batch import Batch, Floats, Noised, round_up
from rcp_text.sequences import Ints

if TYPE_CHECKING:
    from rcp_block_diffusion.loss import Denoising


def by_block(batch: Batch, size: int, settings: Denoising, training: bool) -> Noised:
    """A noise level for each block. Blocks count from position 0, not from the prompt's end."""
    ends = round_up(batch.lengths, size)
    draws = _draws(batch, ends, 3).reshape(3, len(ends), -1, size)
    t = _levels(draws[0, :, :, 0], batch, settings, training)[:, :, None]
    masked = draws[1] < t
    if training:
        # A block of targets that came through whole would teach nothing: mask 1 to `size` of it.
        starts = np.arange(masked.shape[1]) * size
        whole = ~masked.any(2) & (starts >= batch.prompts[:, None])
        counts = 1 + (draws[2, :, :, :1] * size).astype(np.int64)
        masked |= whole[:, :, None] & (draws[1].argsort(2) < counts)
    lengths = ends if settings.fill_last_block else batch.lengths
    return _noised(batch, lengths, masked.reshape(len(ends), -1), t.repeat(size, 1)[:, :, 0])


def by_sequence(batch: Batch, size: int, settings: Denoising, training: bool) -> Noised:
    """One noise level for each row. Blocks exist only in sampling, which starts at the target."""
    lengths = batch.lengths
    if settings.fill_last_block:
        lengths = batch.prompts + round_up(lengths - batch.prompts, size)
    draws = _draws(batch, lengths, 2)
    t = _levels(draws[0, :, :1], batch, settings, training)
    return _noised(batch, lengths, draws[1] < t, np.broadcast_to(t, draws[1].shape))


def everything(batch: Batch) -> Noised:
    """Every target token, as an autoregressive model predicts."""
    return _noised(batch, batch.lengths, np.ones(batch.ids.shape, bool), np.ones(batch.ids.shape))


def _draws(batch: Batch, lengths: Ints, count: int) -> Floats:
    """`[count, rows, longest]` of uniform numbers."""
    draws = np.zeros((count, len(lengths), lengths.max()))
    for row, (seed, length) in enumerate(zip(batch.seeds, lengths, strict=True)):
        draws[:, row, :length] = np.random.default_rng(seed).random((count, length))
    return draws


def _levels(uniform: Floats, batch: Batch, settings: Denoising, training: bool) -> Floats:
    if training and settings.antithetic:
        low, high = batch.strata.T[:, :, None]
        uniform = low + (high - low) * uniform
    return settings.min_noise + (1 - settings.min_noise) * uniform


def _noised(batch: Batch, lengths: Ints, masked: NDArray[np.bool_], t: Floats) -> Noised:
    positions = np.arange(masked.shape[1])
    ids = np.full(masked.shape, batch.eos)
    ids[:, : batch.ids.shape[1]] = batch.ids
    targets = (positions >= batch.prompts[:, None]) & (positions < lengths[:, None])
    return Noised(ids, batch.prompts, lengths, masked & targets, t, batch.mask)
