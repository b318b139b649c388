"""The ops that only decoding calls, which have no gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from rcp_perf.cpp.binding import address, call
from rcp_perf.ops.inputs import PLAIN, blank, rows, suits


def gathered_attention(query: Tensor, key: Tensor, value: Tensor, listed: Tensor) -> Tensor:
    fits = (
        _suits(key, query, value)
        and key.shape == value.shape == (len(key), *query.shape[1:])
        and (query.dim(), listed.dim(), listed.dtype) == (3, 2, torch.int64)
        and listed.numel() > 0
        and len(query) % len(listed) == 0
        and int(listed.max()) < len(key)
    )
    if not fits:
        return PLAIN.gathered_attention(query, key, value, listed)
    out, listed = blank(query), listed.contiguous()
    sizes = len(query), len(query) // len(listed), listed.shape[1], *query.shape[1:]
    inputs = [rows(x.flatten(1)) for x in (query, key, value)]
    call("gathered_attention", *sizes, *inputs, address(listed), out.flatten(1))
    return out


def top_log_softmax(logits: Tensor, count: int, banned: Tensor) -> tuple[Tensor, Tensor]:
    fits = (
        _suits(logits)
        and (logits.dim(), banned.dim(), banned.dtype) == (2, 1, torch.int64)
        and 0 < count <= logits.shape[1]
        and all(0 <= number < logits.shape[1] for number in banned.tolist())
    )
    if not fits:
        return PLAIN.top_log_softmax(logits, count, banned)
    best = logits.new_empty(len(logits), count, dtype=torch.float32)
    ids, banned = blank(best, torch.int64), banned.contiguous()
    pointers = map(address, (banned, best, ids))
    call("top_log_softmax", *logits.shape, count, rows(logits), len(banned), *pointers)
    return best, ids


def _suits(*tensors: Tensor) -> bool:
    is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return not is_traced and suits("cpp", *tensors, always=True)
