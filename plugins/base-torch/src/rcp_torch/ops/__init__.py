"""The ops table: parameter-free functions that models call and kernel plugins replace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from rcp_torch.ops import _attention, _cross_entropy, _dropout, _layers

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
    linear_cross_entropy: Callable[..., tuple[Tensor, Tensor]] = _cross_entropy.linear_cross_entropy
    replaced: Mapping[str, str] = field(default_factory=dict)
    """For each op that is not the plain one, the name of the kernel in its place."""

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
