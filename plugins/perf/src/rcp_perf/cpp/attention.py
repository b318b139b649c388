"""Attention on packed sequences as they lie: no padding, no masks, and no stored softmax."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rcp_perf.cpp import binding
from rcp_perf.noise import Noise, draw_seed
from rcp_perf.ops.inputs import PLAIN, blank, rows, suits
from rcp_perf.ops.registered import Registered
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
    fits = (
        suits("cpp", query, key, value, rate=rate)
        and query.dim() == 3
        and query.shape[0] == queries.tokens
        and key.shape == value.shape == (keys.tokens, *query.shape[1:])
        and queries.rows == keys.rows
    )
    if not fits:
        return PLAIN.attention(query, key, value, queries, keys, causal, rate)
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
        if query.dtype == torch.float16:
            return PLAIN.attention(query, key, value, queries, keys, causal, rate)
    seed = draw_seed(rate, query.device)
    out: Tensor = _packed_attention(
        query, key, value, queries.offsets, keys.offsets, seed, causal, rate
    )
    return out


def _call(
    function: str,
    inputs: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    causal: bool,
    noise: Noise,
    *others: Tensor,
) -> None:
    # The structure holds only addresses, so any copies must be kept alive until the call is done.
    matrices = [rows(x.flatten(1)) for x in inputs]
    starts = [x.to(torch.int32).contiguous() for x in offsets]
    problem = binding.Attention(
        len(starts[0]) - 1,
        *inputs[0].shape[1:],
        int(starts[1].diff().max()),
        causal,
        *map(binding.address, starts),
        *map(binding.matrix, matrices),
        binding.dropout(noise),
    )
    binding.call(function, problem, *(rows(x.flatten(1)) for x in others))


@Registered
def _packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    seed: Tensor | None,
    causal: bool,
    rate: float,
) -> Tensor:
    out, offsets = blank(query), (query_offsets, key_offsets)
    _call("attention_forward", (query, key, value), offsets, causal, Noise(rate, seed), out)
    return out


@Registered
def _packed_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    seed: Tensor | None,
    causal: bool,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, offsets = (query, key, value), (query_offsets, key_offsets)
    grads = blank(query), blank(key), blank(value)
    _call("attention_backward", inputs, offsets, causal, Noise(rate, seed), grad, *grads)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.causal, ctx.rate = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = _packed_attention_backward(grad, *ctx.saved_tensors, ctx.causal, ctx.rate)
    return *grads, None, None, None, None, None


_packed_attention.set_outputs(lambda query, *_: blank(query))
_packed_attention_backward.set_outputs(lambda grad, *inputs: tuple(map(blank, inputs[:3])))
_packed_attention.set_gradients(_save, _gradients)
