"""A linear layer whose weight and gradients stay in their own types under autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rcp_perf.cpp.product import multiply
from rcp_perf.ops.inputs import PLAIN, product_dtype, rows, suits
from rcp_perf.ops.registered import Registered

# With fewer, packing the weight costs more than the faster product saves.
_FEWEST_ROWS = 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = product_dtype(x)
    fits = (
        suits("cpp", x, weight, bias, always=True)
        and dtype == product_dtype(weight) != torch.float16
        and weight.dim() == 2
        and x.shape[-1] == weight.shape[1]
        and x.numel() >= _FEWEST_ROWS * x.shape[-1]
        and (bias is None or bias.shape == weight.shape[:1])
    )
    if not fits:
        return PLAIN.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return _linear(x, None, weight, bias, dtype)
    # The backward pass keeps the narrow copy, which takes half the memory.
    return _linear(x, x.detach().to(dtype), weight, bias, dtype)


def _output(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)


@Registered
def _linear(
    x: Tensor, narrow: Tensor | None, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = _output(x, weight, dtype)
    multiply(rows(x if narrow is None else narrow), weight.T, rows(out), dtype, bias)
    return out


@Registered
def _product(left: Tensor, right: Tensor, dtype: torch.dtype, out_dtype: torch.dtype) -> Tensor:
    return multiply(left, right, _output(left, right.T, out_dtype), dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, narrow, weight, _, ctx.dtype = inputs
    ctx.x_shape, ctx.x_dtype = x.shape, x.dtype
    ctx.save_for_backward(narrow if weight.requires_grad else None, weight)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), grad = ctx.saved_tensors, rows(grad)
    grad_x = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _product(grad, weight, ctx.dtype, ctx.x_dtype).view(ctx.x_shape)
    if ctx.needs_input_grad[2]:
        grad_weight = _product(grad.T, rows(x), ctx.dtype, weight.dtype)
    if ctx.needs_input_grad[3]:
        grad_bias = grad.sum(0)
    return grad_x, None, grad_weight, grad_bias, None


_linear.set_outputs(lambda x, narrow, weight, bias, dtype: _output(x, weight, dtype))
_product.set_outputs(lambda left, right, dtype, out_dtype: _output(left, right.T, out_dtype))
_linear.set_gradients(_save, _gradients)
