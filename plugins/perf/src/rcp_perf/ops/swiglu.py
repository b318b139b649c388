"""SwiGLU, which keeps only its inputs for the backward pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rcp_perf.backend import launchers
from rcp_perf.ops.inputs import PLAIN, blank, rows, suits
from rcp_perf.ops.registered import Registered


def swiglu(backend: str, gate: Tensor, up: Tensor) -> Tensor:
    if not suits(backend, gate, up) or gate.shape != up.shape or gate.dtype != up.dtype:
        return PLAIN.swiglu(gate, up)
    out: Tensor = _swiglu(backend, gate, up)
    return out


@Registered
def _swiglu(backend: str, gate: Tensor, up: Tensor) -> Tensor:
    out = blank(gate)
    launchers(backend).swiglu_forward(rows(gate), rows(up), rows(out))
    return out


@Registered
def _swiglu_backward(backend: str, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = blank(gate), blank(up)
    launchers(backend).swiglu_backward(*map(rows, (grad, gate, up, grad_gate, grad_up)))
    return grad_gate, grad_up


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, gate, up = inputs
    ctx.save_for_backward(gate, up)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_swiglu_backward(ctx.backend, grad, *ctx.saved_tensors)


_swiglu.set_outputs(lambda backend, gate, up: blank(gate))
_swiglu_backward.set_outputs(lambda backend, grad, gate, up: (blank(gate), blank(up)))
_swiglu.set_gradients(_save, _gradients)
