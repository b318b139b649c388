"""The optimizer step, for layouts that leave ordinary gradients on ordinary tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rcp_torch.engine.ema import MovingAverage


class FusedOptimizer(torch.optim.Optimizer):
    """One that clips, steps and averages in a single pass over the gradients."""

    def gradient_norm(self) -> Tensor:
        """The L2 norm of all gradients, on the device."""
        raise NotImplementedError

    def fused_step(
        self, factor: float, averages: Mapping[Tensor, Tensor] | None = None, decay: float = 0.0
    ) -> None:
        """Step with the gradients times `factor`, and move each parameter's average."""
        raise NotImplementedError


def gradient_norm(optimizer: Any) -> Tensor:
    """Of the gradients in this process."""
    if isinstance(optimizer, FusedOptimizer):
        return optimizer.gradient_norm()
    return nn.utils.get_total_norm(_gradients(optimizer))


def clipped_step(
    optimizer: Any,
    norm: float,
    max_norm: float,
    scale: float,
    loss: float,
    ema: MovingAverage | None,
) -> None:
    """Step if `norm` and `loss` are finite. The gradients are `scale` times too large."""
    if not (math.isfinite(norm) and math.isfinite(loss)):
        return
    factor = (min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0) / scale
    if isinstance(optimizer, FusedOptimizer):
        optimizer.fused_step(
            factor, ema.by_parameter() if ema else None, ema.advance() if ema else 0
        )
        return
    if factor != 1:
        torch._foreach_mul_(_gradients(optimizer), factor)
    optimizer.step()
    if ema:
        ema.update()


def group_options(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's entries, but for its parameters and the scheduled learning rate."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "lr")}
        for group in optimizer.param_groups
    ]


def _gradients(optimizer: Any) -> list[Tensor]:
    return [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
