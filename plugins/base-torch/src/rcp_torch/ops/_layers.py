"""Projections, norms, activations and rotary embedding. All act on the last dimension."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rcp_torch.ops._dropout import dropout


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in at least fp32, gain included, and returned in the type of `x`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype)


def add_layer_norm(
    branch: Tensor, stream: Tensor, weight: Tensor, bias: Tensor, eps: float, rate: float
) -> tuple[Tensor, Tensor]:
    """Add `dropout(branch)` to the residual `stream`. Returns its layer norm, then the sum."""
    stream = stream + dropout(branch, rate)
    return layer_norm(stream, weight, bias, eps), stream


def add_rms_norm(
    branch: Tensor, stream: Tensor, weight: Tensor, eps: float, rate: float
) -> tuple[Tensor, Tensor]:
    """Add `dropout(branch)` to the residual `stream`. Returns its RMS norm, then the sum."""
    stream = stream + dropout(branch, rate)
    return rms_norm(stream, weight, eps), stream


def bias_activation(
    x: Tensor, bias: Tensor, activation: Literal["relu", "gelu"], rate: float
) -> Tensor:
    """`dropout(activation(x + bias))`, in the type of `x`. GELU is the exact one."""
    x = x + bias.to(x.dtype)
    return dropout(x.relu_() if activation == "relu" else F.gelu(x), rate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channels `j` and `j + width / 2` of every head by an angle.

    `x` is `[..., heads, width]`. `cos` and `sin` are `[..., width / 2]`, or broadcast to that,
    and get no gradient.
    """
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return turned.to(x.dtype)
