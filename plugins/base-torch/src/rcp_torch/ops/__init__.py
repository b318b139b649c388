"""The ops table: parameter-free functions that models call and kernel plugins replace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from rcp_torch.ops import _attention, _cross_entropy, _dropout, _layers, _top

__all__ = ["Ops"]


@dataclass(frozen=True)
class Ops:
    """`Ops()` holds the plain PyTorch versions, whose docstrings are each op's contract.

    Dropout rates are arguments: a model passes 0 when it is not training. All randomness comes
    from torch's generators, which the engine seeds at every update.
    """

    linear: Callable[..., Tensor] = _layers.linear
    dropout: Callable[..., Tensor] = _dropout.dropout
    layer_norm: Callable[..., Tensor] = _layers.layer_norm
    rms_norm: Callable[..., Tensor] = _layers.rms_norm
    add_layer_norm: Callable[..., tuple[Tensor, Tensor]] = _layers.add_layer_norm
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = _layers.add_rms_norm
    bias_activation: Callable[..., Tensor] = _layers.bias_activation
    swiglu: Callable[..., Tensor] = _layers.swiglu
    rotary: Callable[..., Tensor] = _layers.rotary
    attention: Callable[..., Tensor] = _attention.attention
    span_attention: Callable[..., Tensor] = _attention.span_attention
    gathered_attention: Callable[..., Tensor] = _attention.gathered_attention
    linear_cross_entropy: Callable[..., tuple[Tensor, Tensor]] = _cross_entropy.linear_cross_entropy
    top_log_softmax: Callable[..., tuple[Tensor, Tensor]] = _top.top_log_softmax
    replaced: Mapping[str, str] = field(default_factory=dict)
    """For each op that is not the plain one, the name of the kernel in its place."""

    def pre_norm(
        self,
        branch: Tensor | None,
        stream: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        rate: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """`add_layer_norm`, or without a bias `add_rms_norm`, for a norm that only matmuls read.

        It is in autocast's type, which a kernel with the attribute `takes_dtype` writes at once.
        Without a branch, the stream is normalised as it is.
        """
        name = "add_" * (branch is not None) + ("rms_norm" if bias is None else "layer_norm")
        op, device = getattr(self, name), stream.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        options = {"dtype": dtype} if hasattr(op, "takes_dtype") else {}
        affine = (weight,) if bias is None else (weight, bias)
        if branch is None:
            normed = op(stream, *affine, eps, **options)
        else:
            normed, stream = op(branch, stream, *affine, eps, rate, **options)
        return normed.to(dtype or normed.dtype), stream

    def overlay(self, kernel: str, **functions: Callable[..., Any]) -> Ops:
        """A table in which `functions`, known as `kernel`, stand in for the ops so named."""
        changes: dict[str, Any] = dict(functions)
        return replace(
            self, **changes, replaced={**self.replaced, **dict.fromkeys(functions, kernel)}
        )

    @property
    def choices(self) -> dict[str, str]:
        """The kernel behind every op, for the log and the run's record."""
        names = [op.name for op in fields(self) if op.name != "replaced"]
        return {name: self.replaced.get(name, "plain") for name in names}
