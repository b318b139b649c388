"""Reading the original's `.idx` and `.bin` files."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rcp
from rcp_text.sequences import mapped
from rcp_translation import EOS

_HEADER = struct.Struct("<8s5Q")
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8"}


def read_sentences(index: Path, vocab_size: int) -> Iterator[list[int]]:
    """Each sentence's ids, closed by EOS."""
    data = index.with_suffix(".bin")
    remedy = "Binarise the text again, or point rcp at the text itself."
    raw = mapped(index, "u1")
    header = raw[: _HEADER.size].tobytes()
    if header.startswith(b"MMIDIDX"):
        raise rcp.InputError(f"{index} has the format of a later fairseq", "Give rcp the text.")
    magic, version, code, width, count, sizes = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if (magic, version) != (b"TNTIDX\0\0", 1) or code not in _DTYPES:
        raise rcp.InputError(f"{index} is not an index of integer ids", remedy)
    if sizes != count or len(raw) != _HEADER.size + 8 * (3 * count + 2):
        raise rcp.InputError(f"{index} is cut off or damaged", remedy)
    offsets = raw[_HEADER.size :].view("<i8")[count + 1 : 2 * count + 2]
    fits = (
        width == np.dtype(_DTYPES[code]).itemsize
        and data.stat().st_size == int(offsets[-1]) * width
    )
    if not fits or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        raise rcp.InputError(f"{data} does not match {index}", remedy)
    stored = mapped(data, _DTYPES[code])
    for number in range(count):
        # The files count ids from 1.
        ids = [value - 1 for value in stored[offsets[number] : offsets[number + 1]].tolist()]
        if ids[-1] != EOS or min(ids) < 0 or max(ids) >= vocab_size:
            raise rcp.InputError(
                f"{data}, sentence {number + 1}: does not fit a dictionary of {vocab_size:,} ids",
                "Use the dictionary that it was binarised with.",
            )
        yield ids
