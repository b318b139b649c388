"""Attention on packed sequences as they lie: no padding, no masks, and no stored softmax."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rcp_perf.cpp import binding
from rcp_perf.noise import Noise, draw_seed
from rcp_perf.ops.inputs import PLAIN, blank, product_dtype, rows, suits
from rcp_perf.ops.registered import Registered
from rcp_torch.packing import Packing

_SHORT_TOKENS = 64


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    if not _suits(query, key, value, queries, keys):
        return PLAIN.attention(query, key, value, queries, keys, causal, rate)
    return _apply(query, key, value, queries, keys, None, causal, rate)


def short_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    """For processors on which torch's attention is the faster one once rows are long."""
    function = attention if keys.tokens <= _SHORT_TOKENS * keys.rows else PLAIN.attention
    return function(query, key, value, queries, keys, causal, rate)


def span_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing, spans: Tensor
) -> Tensor:
    fits = spans.dim() == 3 and spans.shape[::2] == (queries.tokens, 2) and spans.shape[1] > 0
    if not (fits and _suits(query, key, value, queries, keys)):
        return PLAIN.span_attention(query, key, value, queries, keys, spans)
    return _apply(query, key, value, queries, keys, spans.to(torch.int32).contiguous(), False, 0.0)


def _suits(query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing) -> bool:
    return (
        suits("cpp", key, query, value, always=True)
        and product_dtype(query) != torch.float16
        and query.dim() == key.dim() == 3
        and query.shape[0] == queries.tokens
        and key.shape == value.shape == (keys.tokens, key.shape[1], query.shape[2])
        and query.shape[1] % key.shape[1] == 0
        and queries.rows == keys.rows
    )


def _apply(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    spans: Tensor | None,
    causal: bool,
    rate: float,
) -> Tensor:
    inputs = (x.to(product_dtype(x)) for x in (query, key, value))
    seed = draw_seed(rate)
    out: Tensor = _packed_attention(
        *inputs, queries.offsets, keys.offsets, spans, seed, causal, rate
    )
    return out


def _call(
    function: str,
    inputs: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    spans: Tensor | None,
    causal: bool,
    noise: Noise,
    *others: Tensor,
) -> None:
    # The structure holds only addresses, so any copies must be kept alive until the call is done.
    matrices = [rows(x.flatten(1)) for x in inputs]
    starts = [x.to(torch.int32).contiguous() for x in offsets]
    problem = binding.Attention(
        len(starts[0]) - 1,
        inputs[0].shape[1],
        *inputs[1].shape[1:],
        int(starts[1].diff().max()),
        causal,
        0 if spans is None else spans.shape[1],
        *map(binding.address, starts),
        None if spans is None else binding.address(spans),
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
    spans: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    rate: float,
) -> Tensor:
    out, offsets = blank(query), (query_offsets, key_offsets)
    _call("attention_forward", (query, key, value), offsets, spans, causal, Noise(rate, seed), out)
    return out


@Registered
def _packed_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    spans: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, offsets = (query, key, value), (query_offsets, key_offsets)
    grads = blank(query), blank(key), blank(value)
    _call("attention_backward", inputs, offsets, spans, causal, Noise(rate, seed), grad, *grads)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.causal, ctx.rate = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = _packed_attention_backward(grad, *ctx.saved_tensors, ctx.causal, ctx.rate)
    return *grads, None, None, None, None, None, None


_packed_attention.set_outputs(lambda query, *_: blank(query))
_packed_attention_backward.set_outputs(lambda grad, *inputs: tuple(map(blank, inputs[:3])))
_packed_attention.set_gradients(_save, _gradients)
