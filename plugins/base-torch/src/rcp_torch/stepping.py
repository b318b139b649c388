"""The optimizer step, for layouts that leave ordinary gradients on ordinary tensors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from rcp_torch.ema import MovingAverage


def gradient_norm(optimizer: Any) -> float:
    """Of the gradients in this process. An optimizer may bring its own `gradient_norm`."""
    if hasattr(optimizer, "gradient_norm"):
        return float(optimizer.gradient_norm())
    return float(nn.utils.get_total_norm(_gradients(optimizer)))


def clipped_step(
    optimizer: Any,
    norm: float,
    max_norm: float,
    scale: float,
    loss: float,
    ema: MovingAverage | None,
) -> None:
    """Step if `norm` and `loss` are finite. The gradients are `scale` times too large.

    An optimizer with `fused_step(factor, averages, decay)` clips and averages in the same pass.
    """
    if not (math.isfinite(norm) and math.isfinite(loss)):
        return
    factor = (min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0) / scale
    if hasattr(optimizer, "fused_step"):
        optimizer.fused_step(factor, *((ema.by_parameter(), ema.advance()) if ema else ()))
        return
    if factor != 1:
        torch._foreach_mul_(_gradients(optimizer), factor)
    optimizer.step()
    if ema:
        ema.update()


def _gradients(optimizer: Any) -> list[Tensor]:
    return [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
