"""Qwen3's layer on packed `[tokens, width]` tensors, with its tensors' usual names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rcp_block_diffusion.shape import Shape
from rcp_torch.ops import Ops

_INITIAL_STD = 0.02

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values, each `[tokens, heads, head size]`, to the mixed values."""


@dataclass(frozen=True)
class Angles:
    """The rotary embedding of each token's position."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def of(cls, positions: Tensor, shape: Shape) -> Angles:
        channels = torch.arange(0, shape.head_size, 2, device=positions.device)
        angles = positions[:, None] * (1 / shape.rope_base ** (channels / shape.head_size))
        return cls(angles.cos(), angles.sin())

    def __getitem__(self, tokens: Tensor) -> Angles:
        return Angles(self.cos.index_select(0, tokens), self.sin.index_select(0, tokens))


def compute_type(x: Tensor) -> torch.dtype:
    """The type in which products with `x` are taken."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=_INITIAL_STD)
    return layer


class Norm(nn.Module):
    def __init__(self, width: int, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.ops, self.eps = ops, shape.norm_eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.ops, self.head_size = ops, shape.head_size
        self.q_proj = _linear(shape.hidden_size, shape.heads * shape.head_size)
        self.k_proj = _linear(shape.hidden_size, shape.kv_heads * shape.head_size)
        self.v_proj = _linear(shape.hidden_size, shape.kv_heads * shape.head_size)
        self.o_proj = _linear(shape.heads * shape.head_size, shape.hidden_size)
        self.q_norm = Norm(shape.head_size, shape, ops) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(shape.head_size, shape, ops) if shape.qk_norm else nn.Identity()

    def keys_and_values(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        key = self.k_norm(self.k_proj(x).unflatten(1, (-1, self.head_size)))
        value = self.v_proj(x).unflatten(1, (-1, self.head_size))
        return self.ops.rotary(key, angles.cos, angles.sin), value

    def forward(self, x: Tensor, angles: Angles, attend: Attend, stream: Tensor | None) -> Tensor:
        key, value = self.keys_and_values(x, angles)
        if stream is not None:
            x, angles = x.index_select(0, stream), angles[stream]
        query = self.q_norm(self.q_proj(x).unflatten(1, (-1, self.head_size)))
        query = self.ops.rotary(query, angles.cos, angles.sin)
        return self.o_proj(attend(query, key, value).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.gate_proj = _linear(shape.hidden_size, shape.ffn_size)
        self.up_proj = _linear(shape.hidden_size, shape.ffn_size)
        self.down_proj = _linear(shape.ffn_size, shape.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.swiglu(self.gate_proj(x), self.up_proj(x)))


class Layer(nn.Module):
    def __init__(self, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden_size, shape, ops)
        self.self_attn = Attention(shape, ops)
        self.post_attention_layernorm = Norm(shape.hidden_size, shape, ops)
        self.mlp = FeedForward(shape, ops)

    def forward(
        self, x: Tensor, angles: Angles, attend: Attend, stream: Tensor | None = None
    ) -> Tensor:
        """If `stream` lists tokens, the others are memory: they only give keys and values.

        That is all the cross-attention there is: one softmax over the memory and the stream.
        """
        # Cast here, or autocast would make and keep a copy for each projection.
        dtype = compute_type(x)
        mixed = self.self_attn(self.input_layernorm(x).to(dtype), angles, attend, stream)
        x = (x if stream is None else x.index_select(0, stream)) + mixed
        return x + self.mlp(self.post_attention_layernorm(x).to(dtype))


class Stack(nn.Module):
    """Layers and their final norm."""

    def __init__(self, layers: int, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(shape, ops) for _ in range(layers))
        self.norm = Norm(shape.hidden_size, shape, ops)

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        for layer in self.layers:
            x = layer(x, angles, attend)
        return self.norm(x)
