"""A program's tile of a matrix: `row` is `[ROWS, 1]`, and `column` is `[1, COLUMNS]`."""

import triton
import triton.language as tl


@triton.jit
def own_tile(
    rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For a grid of one axis, since the others hold only 65,535 programs."""
    program, across = tl.program_id(0), tl.cdiv(width, COLUMNS)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def read(
    pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.load(pointer + row * stride + column, inside, other=0.0).to(tl.float32)


@triton.jit
def read_vector(pointer: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(pointer + column, column < width, other=0.0).to(tl.float32)


@triton.jit
def write(
    pointer: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
) -> None:
    tl.store(pointer + row * stride + column, values.to(pointer.dtype.element_ty), inside)


@triton.jit
def write_part(pointer: tl.tensor, width: tl.tensor, column: tl.tensor, sums: tl.tensor) -> None:
    """Add up a tile's rows into this program's row of `[parts, width]`."""
    part = tl.program_id(0).to(tl.int64)
    tl.store(pointer + part * width + column, tl.sum(sums, 0, keep_dims=True), column < width)
