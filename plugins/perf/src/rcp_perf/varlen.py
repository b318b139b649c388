"""Attention without padding on a GPU, through PyTorch's variable-length FlashAttention."""

from __future__ import annotations

import torch
from torch import Tensor

from rcp_perf.ops.inputs import PLAIN, product_dtype
from rcp_torch.packing import Packing

# Some consumer GPUs have no backward kernel with dropout for wider heads.
_WIDEST = 192


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    dtype = product_dtype(query)
    fits = (
        query.is_cuda
        and dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= _WIDEST
        and rate < 1
        and torch.cuda.get_device_properties(query.device).major >= 8
    )
    # Sequences of one length need no padding, and torch then picks the best of its kernels.
    if not fits or (queries.is_full and keys.is_full and query.shape[1] == key.shape[1]):
        return PLAIN.attention(query, key, value, queries, keys, causal, rate)
    return flash(query.to(dtype), key.to(dtype), value.to(dtype), queries, keys, causal, rate)


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    causal: bool,
    rate: float,
) -> Tensor:
    # `torch.nn.attention.varlen.varlen_attn` calls the same op, but offers no dropout.
    out: Tensor = torch.ops.aten._flash_attention_forward(
        *map(_aligned, (query, key, value)),
        queries.offsets,
        keys.offsets,
        queries.longest,
        keys.longest,
        rate,
        causal,
        False,
    )[0]
    return out


def _aligned(x: Tensor) -> Tensor:
    """FlashAttention reads 16 bytes at a time. Slices of one projection allow that as they are."""
    *outer, inner = x.stride()
    if inner == 1 and all(step % 8 == 0 for step in outer):
        return x
    return x.contiguous()
