"""The Transformer, on packed `[tokens, width]` tensors.

A layer hands on its last sublayer's output (`branch`) beside the residual `stream`, so that the
next norm can add the two and normalise them in one op.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rcp_torch.ops import Ops
from rcp_torch.packing import Packing
from rcp_translation import PAD
from rcp_translation.batch import Batch
from rcp_translation.components import Transformer

Attend = Callable[[Tensor], Tensor]


def sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    """`[length, width]`: sines, then cosines. As in the original, positions count from 2."""
    half = width // 2
    frequencies = torch.exp(torch.arange(half, device=device) * (-math.log(10_000) / (half - 1)))
    angles = torch.arange(2, length + 2, device=device).unsqueeze(1) * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _linear(inputs: int, outputs: int, bias: bool = False, matrices: int = 1) -> nn.Linear:
    """Several matrices in one product, each drawn as if it stood alone."""
    layer = nn.Linear(inputs, outputs * matrices, bias)
    bound = math.sqrt(6 / (inputs + outputs))
    nn.init.uniform_(layer.weight, -bound, bound)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class AddNorm(nn.Module):
    def __init__(self, settings: Transformer, ops: Ops) -> None:
        super().__init__()
        self.ops, self.rate = ops, settings.dropout
        self.weight = nn.Parameter(torch.ones(settings.hidden_size))
        self.bias = nn.Parameter(torch.zeros(settings.hidden_size))

    def forward(self, branch: Tensor, stream: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `stream + dropout(branch)`, and that sum. The embeddings open the stream."""
        rate = self.rate * self.training
        if stream is None:
            stream = self.ops.dropout(branch, rate)
            return self.ops.layer_norm(stream, self.weight, self.bias, 1e-5), stream
        return self.ops.add_layer_norm(branch, stream, self.weight, self.bias, 1e-5, rate)


class SelfAttention(nn.Module):
    def __init__(self, settings: Transformer, ops: Ops) -> None:
        super().__init__()
        self.ops, self.heads, self.rate = ops, settings.heads, settings.attention_dropout
        self.query_key_value = _linear(settings.hidden_size, settings.hidden_size, matrices=3)
        self.out = _linear(settings.hidden_size, settings.hidden_size)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each `[tokens, heads, head width]`."""
        return self.query_key_value(x).unflatten(1, (3, self.heads, -1)).unbind(1)

    def forward(self, x: Tensor, packing: Packing, causal: bool) -> Tensor:
        rate = self.rate * self.training
        return self.out(
            self.ops.attention(*self.project(x), packing, packing, causal, rate).flatten(1)
        )


class CrossAttention(nn.Module):
    def __init__(self, settings: Transformer, ops: Ops) -> None:
        super().__init__()
        self.ops, self.heads, self.rate = ops, settings.heads, settings.attention_dropout
        self.query = _linear(settings.hidden_size, settings.hidden_size)
        self.key_value = _linear(settings.hidden_size, settings.hidden_size, matrices=2)
        self.out = _linear(settings.hidden_size, settings.hidden_size)

    def project(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each `[tokens, heads, head width]`."""
        return self.key_value(memory).unflatten(1, (2, self.heads, -1)).unbind(1)

    def forward(self, x: Tensor, targets: Packing, memory: Tensor, sources: Packing) -> Tensor:
        query, rate = self.query(x).unflatten(1, (self.heads, -1)), self.rate * self.training
        mixed = self.ops.attention(query, *self.project(memory), targets, sources, False, rate)
        return self.out(mixed.flatten(1))


class FeedForward(nn.Module):
    def __init__(self, settings: Transformer, ops: Ops) -> None:
        super().__init__()
        self.ops, self.rate = ops, settings.activation_dropout
        self.up = _linear(settings.hidden_size, settings.ffn_size, bias=True)
        self.down = _linear(settings.ffn_size, settings.hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.ops.linear(x, self.up.weight, None)
        return self.down(
            self.ops.bias_activation(x, self.up.bias, "relu", self.rate * self.training)
        )


class EncoderLayer(nn.Module):
    def __init__(self, settings: Transformer, ops: Ops) -> None:
        super().__init__()
        self.attention_norm, self.attention = AddNorm(settings, ops), SelfAttention(settings, ops)
        self.ffn_norm, self.ffn = AddNorm(settings, ops), FeedForward(settings, ops)

    def forward(
        self, branch: Tensor, stream: Tensor | None, sources: Packing
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(branch, stream)
        x, stream = self.ffn_norm(self.attention(x, sources, causal=False), stream)
        return self.ffn(x), stream


class DecoderLayer(nn.Module):
    def __init__(self, settings: Transformer, ops: Ops) -> None:
        super().__init__()
        self.attention_norm, self.attention = AddNorm(settings, ops), SelfAttention(settings, ops)
        self.cross_norm, self.cross = AddNorm(settings, ops), CrossAttention(settings, ops)
        self.ffn_norm, self.ffn = AddNorm(settings, ops), FeedForward(settings, ops)

    def forward(
        self,
        branch: Tensor,
        stream: Tensor | None,
        targets: Packing,
        memory: Tensor,
        sources: Packing,
    ) -> tuple[Tensor, Tensor]:
        return self.around(
            branch,
            stream,
            lambda x: self.attention(x, targets, causal=True),
            lambda x: self.cross(x, targets, memory, sources),
        )

    def around(
        self, branch: Tensor, stream: Tensor | None, attend: Attend, cross: Attend
    ) -> tuple[Tensor, Tensor]:
        """The layer around its two attentions, which decoding answers from its caches."""
        x, stream = self.attention_norm(branch, stream)
        x, stream = self.cross_norm(attend(x), stream)
        x, stream = self.ffn_norm(cross(x), stream)
        return self.ffn(x), stream


class EncoderDecoder(nn.Module):
    def __init__(self, settings: Transformer, vocab_size: int, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops = settings, ops
        self.embedding = nn.Embedding(vocab_size, settings.hidden_size)
        nn.init.normal_(self.embedding.weight, std=settings.hidden_size**-0.5)
        nn.init.zeros_(self.embedding.weight[PAD])
        self.encoder = nn.ModuleList(
            EncoderLayer(settings, ops) for _ in range(settings.encoder_layers)
        )
        self.encoder_norm = AddNorm(settings, ops)
        self.decoder = nn.ModuleList(
            DecoderLayer(settings, ops) for _ in range(settings.decoder_layers)
        )
        self.decoder_norm = AddNorm(settings, ops)

    def embed(self, ids: Tensor, positions: Tensor, longest: int) -> Tensor:
        width = self.settings.hidden_size
        places = sinusoids(longest, width, ids.device).index_select(0, positions)
        return torch.add(places, self.embedding(ids), alpha=math.sqrt(width))

    def encode(self, source: Tensor, sources: Packing) -> Tensor:
        branch, stream = self.embed(source, sources.positions, sources.longest), None
        for layer in self.encoder:
            branch, stream = layer(branch, stream, sources)
        return self.encoder_norm(branch, stream)[0]

    def forward(self, batch: Batch) -> Tensor:
        """`[target tokens, width]`. Times the transposed embedding, these are the logits."""
        memory, targets = self.encode(batch.source, batch.sources), batch.targets
        branch, stream = self.embed(batch.previous, targets.positions, targets.longest), None
        for layer in self.decoder:
            branch, stream = layer(branch, stream, targets, memory, batch.sources)
        return self.decoder_norm(branch, stream)[0]
