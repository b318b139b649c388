"""Rotary embedding in one pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rcp_perf.backend import launchers
from rcp_perf.ops.inputs import PLAIN, blank, rows, suits
from rcp_perf.ops.registered import Registered


def rotary(backend: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not suits(backend, x, cos, sin) or x.dim() < 2 or x.shape[-1] % 2:
        return PLAIN.rotary(x, cos, sin)
    out: Tensor = _rotary(backend, x, cos.detach(), sin.detach(), 1.0)
    return out


@Registered
def _rotary(backend: str, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    out, angles = blank(x), (*x.shape[:-2], x.shape[-1] // 2)
    cos, sin = rows(cos.expand(angles)), rows(sin.expand(angles))
    launchers(backend).rotary(rows(x.flatten(-2)), cos, sin, direction, rows(out.flatten(-2)))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, _, cos, sin, ctx.direction = inputs
    ctx.save_for_backward(cos, sin)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, _rotary(ctx.backend, grad, *ctx.saved_tensors, -ctx.direction), None, None, None


_rotary.set_outputs(lambda backend, x, *_: blank(x))
_rotary.set_gradients(_save, _gradients)
