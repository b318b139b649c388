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

    Tensors are `[tokens, heads, width]`, with the same heads in all three. Scores are scaled by
    `width ** -0.5`, and `rate` is the dropout on their softmax. `causal` is for self-attention.
    """
    q = queries.pad(query).transpose(1, 2)
    k = keys.pad(key).transpose(1, 2)
    v = keys.pad(value).transpose(1, 2)
    # Padding is on the right, so causality already hides it from every real query.
    visible = None if causal or keys.is_full else keys.mask[:, None, None, :]
    if rate > 0 and query.device.type == "cpu":
        mixed = _with_cheap_dropout(q, k, v, visible, causal, rate)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, visible, rate, is_causal=causal)
    return queries.unpad(mixed.transpose(1, 2))


def _with_cheap_dropout(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool, rate: float
) -> Tensor:
    # With dropout, torch leaves its fused CPU kernel anyway, and then uses its slow generator.
    scores = (q @ k.contiguous().transpose(-1, -2)).mul_(q.shape[-1] ** -0.5)
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril_()
    if visible is not None:
        scores = scores.add_(torch.where(visible, 0.0, -torch.inf))
    return dropout(scores.softmax(-1), rate) @ v
