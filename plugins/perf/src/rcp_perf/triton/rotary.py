"""Rotary embedding. A row of a tile is the first half of one head of one token."""

import triton
import triton.language as tl

from rcp_perf.triton.tiles import own_tile, read, write


@triton.jit(do_not_specialize=["rows"])
def rotary(
    x: tl.tensor,
    x_stride: tl.tensor,
    cos: tl.tensor,
    cos_stride: tl.tensor,
    sin: tl.tensor,
    sin_stride: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    out: tl.tensor,
    rows: tl.tensor,
    half: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = own_tile(rows, half, ROWS, COLUMNS)
    token, channel = row // HEADS, row % HEADS * 2 * half + column
    cosine = read(cos, cos_stride, token, column, inside)
    sine = read(sin, sin_stride, token, column, inside) * direction
    a = read(x, x_stride, token, channel, inside)
    b = read(x, x_stride, token, channel + half, inside)
    write(out, 2 * half, row, column, inside, a * cosine - b * sine)
    write(out, 2 * half, row, column + half, inside, b * cosine + a * sine)
