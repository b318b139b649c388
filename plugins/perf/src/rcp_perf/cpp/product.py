"""The matmul of `csrc/product.h`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from rcp_perf.cpp import binding
from rcp_perf.cpp.build import library


@functools.cache
def is_faster() -> bool:
    """Whether it beats torch's on this processor. Not timed, so that every run chooses alike."""
    return bool(library().product_is_faster())


def multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Set `out` to `left @ right + bias`, or add that to it, with factors as fine as `dtype`.

    Each tensor is fp32 or bf16, and not empty. The rows of `out` have adjacent columns.
    """
    (left_rows, left_by_depth), (right_rows, as_given) = _lying(left), _lying(right)
    bias = None if bias is None else bias.contiguous()
    matrices = map(binding.matrix, (left_rows, right_rows, bias, out))
    problem = binding.Product(
        *out.shape, left.shape[1], *matrices, left_by_depth, not as_given, accumulate
    )
    binding.call("product", problem, dtype == torch.bfloat16)
    return out


def _lying(x: Tensor) -> tuple[Tensor, bool]:
    """`x` or its transpose, with adjacent columns, and whether it is `x`."""
    if x.stride(1) != 1 and x.stride(0) == 1:
        return x.T, False
    return (x if x.stride(1) == 1 else x.contiguous()), True
