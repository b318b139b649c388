"""Which inputs the kernels take, and in what layout."""

from __future__ import annotations

import torch
from torch import Tensor

from rcp_torch.ops import Ops

PLAIN = Ops()

DEVICES = {"cpp": "cpu", "triton": "cuda"}
_DTYPES = {
    "cpp": (torch.float32, torch.bfloat16),
    "triton": (torch.float32, torch.bfloat16, torch.float16),
}
# Decoding makes many calls on small tensors, where torch's cheaper dispatch wins.
_FEWEST_WITHOUT_GRADIENT = 1 << 17


def suits(backend: str, *tensors: Tensor | None, rate: float = 0.0, always: bool = False) -> bool:
    """Whether the backend's kernel should run on these, of which the first is the largest.

    Unless `always`, it leaves small tensors to torch when no gradient is wanted.
    """
    given = [tensor for tensor in tensors if tensor is not None]
    x = given[0]
    if x.device.type != DEVICES[backend]:
        return False
    # With dropout the choice must not depend on the mode: checkpointing runs a layer in both.
    if not (always or rate or torch.is_grad_enabled()) and x.numel() < _FEWEST_WITHOUT_GRADIENT:
        return False
    return all(
        t.dtype in _DTYPES[backend] and t.device == x.device and t.dim() > 0 and t.numel() > 0
        for t in given
    )


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which torch would multiply matrices like `x`."""
    device = x.device.type
    narrowed = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if narrowed else x.dtype


def rows(x: Tensor) -> Tensor:
    """`x` as `[rows, width]` with adjacent columns. A slice of a wider tensor is not copied."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def optional_rows(x: Tensor | None) -> Tensor | None:
    return None if x is None else rows(x)


def blank(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous output."""
    return like.new_empty(like.shape, dtype=dtype)
