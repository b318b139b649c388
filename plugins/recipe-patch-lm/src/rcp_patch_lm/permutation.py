"""A random order of any number of things, in constant memory."""

from __future__ import annotations

import numpy as np

from rcp_text.sequences import Ints

_ROUNDS = 6
_ODD = np.uint64(0x9E3779B97F4A7C15)


def permuted(places: Ints, size: int, *seed: int) -> Ints:
    """What stands at these `places` in the permutation of `range(size)` that `seed` names.

    A Feistel network permutes the next power of 4; a result out of range goes through it again.
    """
    # NumPy promises that this generator's stream never changes.
    keys = np.random.RandomState(seed).randint(0, 1 << 63, _ROUNDS, np.uint64)
    bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << bits) - np.uint64(1)
    values, pending = places.astype(np.uint64), np.ones(len(places), bool)
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for key in keys:
            mixed = (right + key) * _ODD
            mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << bits) | right
        pending = values >= size
    return values.astype(np.int64)
