"""Attention between packed sequences."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rcp_torch.ops._dropout import dropout
from rcp_torch.packing import Packing


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    """Let the i-th sequence of `queries` attend to the i-th of `keys`.

    Tensors are `[tokens, heads, width]`. `key` and `value` may have fewer heads, each of which
    serves a run of query heads. Scores are scaled by `width ** -0.5`, and `rate` is the dropout
    on their softmax. `causal` is for self-attention.
    """
    q, k, v = _padded(query, key, value, queries, keys)
    # Padding is on the right, so causality already hides it from every real query.
    visible = None if causal or keys.is_full else keys.mask[:, None, None, :]
    # Torch's fused CPU kernel has no dropout, and trains slowly on short sequences in bf16.
    short_bf16 = q.dtype == torch.bfloat16 and q.requires_grad and keys.longest <= 256
    if (rate > 0 or short_bf16) and query.device.type == "cpu":
        mixed = _unfused(q, k, v, visible, causal, rate)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, visible, rate, is_causal=causal)
    return queries.unpad(mixed.transpose(1, 2))


def span_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing, spans: Tensor
) -> Tensor:
    """As `attention`, but each query sees only some runs of its sequence's keys.

    `spans` is an integer `[query tokens, runs, 2]`: each run's first key and the one after its
    last, counted within the sequence. Runs may be empty or overlap, but every query must see a key.
    """
    q, k, v = _padded(query, key, value, queries, keys)
    starts, ends = queries.pad(spans).unsqueeze(-1).unbind(-2)
    places = torch.arange(keys.longest, device=spans.device)
    # A padding query sees everything: with nothing to see, its NaN would reach the gradients.
    visible = ((starts <= places) & (places < ends)).any(2) | ~queries.mask.unsqueeze(2)
    mixed = F.scaled_dot_product_attention(q, k, v, visible.unsqueeze(1))
    return queries.unpad(mixed.transpose(1, 2))


def gathered_attention(query: Tensor, key: Tensor, value: Tensor, listed: Tensor) -> Tensor:
    """For decoding: each group of adjacent queries attends to the tokens in one row of `listed`.

    Tensors are `[tokens, heads, width]`. `listed` is int64 `[groups, length]`, and a negative
    entry is passed over.
    """
    places, q = listed.clamp(min=0).flatten(), query.unflatten(0, (len(listed), -1))
    k, v = (x.index_select(0, places).unflatten(0, listed.shape) for x in (key, value))
    visible = (listed >= 0)[:, None, None, :]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, visible)
    return mixed.transpose(1, 2).flatten(0, 1)


def _padded(
    query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing
) -> tuple[Tensor, Tensor, Tensor]:
    """Each as `[rows, query heads, longest, width]`."""
    q, k, v = queries.pad(query), keys.pad(key), keys.pad(value)
    # With `enable_gqa` and a mask, a GPU would fall back to holding all the scores.
    if (group := query.shape[1] // key.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool, rate: float
) -> Tensor:
    scores = (q @ k.contiguous().transpose(-1, -2)).mul_(q.shape[-1] ** -0.5)
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril_()
    if visible is not None:
        scores = scores.add_(torch.where(visible, 0.0, -torch.inf))
    return dropout(scores.softmax(-1), rate) @ v
