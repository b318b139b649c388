"""BERT on packed `[tokens, width]` tensors, with its two heads.

A pre-norm layer hands on its last sublayer's output (`branch`) beside the residual `stream`, so
that the next norm can add the two and normalise them in one op.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rcp_masked_lm.batch import LabelledBatch, MaskedBatch, Tokens
from rcp_torch.modules import PositionEncoding, TiedOutput, add_norm, linear_activation, tied_weight
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing

if TYPE_CHECKING:
    from rcp_masked_lm.components import Bert

EPS = 1e-12


def _normal(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class Layer(nn.Module):
    def __init__(self, settings: Bert, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops = settings, ops
        width, std = settings.hidden_size, settings.init_std
        self.attention_norm = nn.LayerNorm(width, EPS)
        self.query_key_value = _normal(width, 3 * width, std)
        self.position_encoding = PositionEncoding()
        self.out = _normal(width, width, std)
        self.ffn_norm = nn.LayerNorm(width, EPS)
        # Before an activation, the original keeps PyTorch's uniform initial weights and bias.
        self.up, self.activation = nn.Linear(width, settings.ffn_size), nn.GELU()
        self.down = _normal(settings.ffn_size, width, std)

    def forward(
        self, branch: Tensor, stream: Tensor | None, packing: Packing, places: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """With `places`, only those tokens go on once attention has read the others."""
        rate, pre_norm = self.settings.dropout * self.training, self.settings.norm == "pre"
        norm = partial(add_norm, self.ops, rate=rate, pre_norm=pre_norm)
        x, stream = norm(self.attention_norm, branch, stream) if pre_norm else (branch, branch)
        mixed = self._attend(x, packing)
        if places is not None:
            mixed, stream = mixed.index_select(0, places), stream.index_select(0, places)
        x, stream = norm(
            self.ffn_norm if pre_norm else self.attention_norm, self.out(mixed), stream
        )
        branch = self.down(linear_activation(self.ops, self.up, self.activation, x))
        return (branch, stream) if pre_norm else (norm(self.ffn_norm, branch, x)[0], None)

    def _attend(self, x: Tensor, packing: Packing) -> Tensor:
        heads = self.query_key_value(x).unflatten(1, (3, self.settings.heads, -1))
        query, key, value = heads.unbind(1)
        query, key = (self.position_encoding(side, packing.positions) for side in (query, key))
        rate = self.settings.attention_dropout * self.training
        return self.ops.attention(query, key, value, packing, packing, False, rate).flatten(1)


class Encoder(nn.Module):
    def __init__(self, settings: Bert, vocab_size: int, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops, width = settings, ops, settings.hidden_size
        self.embedding = nn.Embedding(-(-vocab_size // 8) * 8, width)
        self.positions = nn.Embedding(settings.max_positions, width)
        self.types = nn.Embedding(2, width)
        for table in (self.embedding, self.positions, self.types):
            nn.init.normal_(table.weight, std=settings.init_std)
        self.embedding_norm = nn.LayerNorm(width, EPS) if settings.embedding_norm else None
        self.layers = nn.ModuleList(Layer(settings, ops) for _ in range(settings.layers))
        self.final_norm = nn.LayerNorm(width, EPS).requires_grad_(settings.norm == "pre")
        if settings.neighbour_init:
            _look_at_neighbours(self)

    def forward(self, tokens: Tokens, places: Tensor) -> Tensor:
        """`[places, width]`: the output at these indices into the packed tokens."""
        x = self.embedding(tokens.ids) + self.positions(tokens.packing.positions)
        x = x + self.types(tokens.types)
        if self.embedding_norm is not None:
            x, _ = add_norm(self.ops, self.embedding_norm, x)
        rate, pre_norm = self.settings.dropout * self.training, self.settings.norm == "pre"
        # The first pre-norm layer applies the dropout, as it does to every branch.
        branch, stream = x if pre_norm else self.ops.dropout(x, rate), None
        for number, layer in enumerate(self.layers, 1):
            wanted = places if number == len(self.layers) else None
            branch, stream = layer(branch, stream, tokens.packing, wanted)
        return add_norm(self.ops, self.final_norm, branch, stream, rate)[0] if pre_norm else branch


@torch.no_grad()
def _look_at_neighbours(encoder: Any) -> None:
    """Some channels hold only sinusoids of the position. A head's keys are those, and its queries
    are those turned by its offset: -1, 1, -2, 2 and so on."""
    settings = encoder.settings
    waves = settings.hidden_size // max(settings.heads, 4) // 2
    frequencies = torch.pi * (torch.arange(waves) + torch.rand(waves)) / waves
    angles = torch.arange(settings.max_positions)[:, None] * frequencies
    encoder.embedding.weight[:, : 2 * waves] = encoder.types.weight[:, : 2 * waves] = 0
    sinusoids = torch.cat([angles.cos(), angles.sin()], 1)
    encoder.positions.weight[:, : 2 * waves] = 3 * settings.init_std * sinusoids
    for layer in encoder.layers:
        layer.out.weight.zero_(), layer.down.weight.zero_()
        queries, keys, _ = layer.query_key_value.weight.unflatten(0, (3, settings.heads, -1))
        queries.mul_(0.1), keys.mul_(0.1)
        for head, (query, key) in enumerate(zip(queries, keys, strict=True)):
            turn = frequencies * (head // 2 + 1) * (-1) ** (head + 1)
            cos, sin = turn.cos().diag(), turn.sin().diag()
            rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
            query[: 2 * waves, : 2 * waves] = rotation
            key[: 2 * waves, : 2 * waves] = torch.eye(2 * waves)


class MaskedLm(nn.Module):
    """The pooler, and the bias unless it is switched on, are carried along untrained."""

    def __init__(self, settings: Bert, vocab_size: int, ops: Ops) -> None:
        super().__init__()
        self.ops, width = ops, settings.hidden_size
        self.encoder = Encoder(settings, vocab_size, ops)
        self.pooler = nn.Linear(width, width).requires_grad_(False)
        self.transform, self.activation = nn.Linear(width, width), nn.GELU()
        self.transform_norm = nn.LayerNorm(width, EPS)
        self.output, self.rows = TiedOutput(ops), self.encoder.embedding.num_embeddings
        self.output_bias = nn.Parameter(torch.zeros(self.rows), settings.output_bias)
        self.max_positions = settings.max_positions

    def forward(self, tokens: Tokens, places: Tensor) -> Tensor:
        """`[places, width]`: the input of the output layer."""
        states = self.encoder(tokens, places)
        states = linear_activation(self.ops, self.transform, self.activation, states)
        return add_norm(self.ops, self.transform_norm, states)[0]

    def output_weights(self) -> tuple[Tensor, Tensor | None]:
        bias = self.output_bias if self.encoder.settings.output_bias else None
        return tied_weight(self.encoder.embedding, self.rows), bias

    def logits_at(self, tokens: Tokens, places: Tensor) -> Tensor:
        return self.output(self(tokens, places), *self.output_weights())

    def logits(self, batch: MaskedBatch) -> Tensor:
        """`[targets, vocabulary]`, for `batch.labels`."""
        return self.logits_at(batch.tokens, batch.places)

    def attention_blocks(self) -> list[nn.Module]:
        return list(self.encoder.layers)


class Classifier(nn.Module):
    def __init__(self, settings: Bert, vocab_size: int, outputs: int, ops: Ops) -> None:
        super().__init__()
        self.ops, self.rate = ops, settings.dropout
        self.encoder = Encoder(settings, vocab_size, ops)
        self.pooler = nn.Linear(settings.hidden_size, settings.hidden_size)
        self.head = _normal(settings.hidden_size, outputs, settings.init_std)

    def pooled(self, tokens: Tokens) -> Tensor:
        return self.pooler(self.encoder(tokens, tokens.packing.offsets[:-1].long())).tanh()

    def forward(self, tokens: Tokens) -> Tensor:
        """`[rows, outputs]`."""
        return self.head(self.ops.dropout(self.pooled(tokens), self.rate * self.training))

    def logits(self, batch: LabelledBatch) -> Tensor:
        return self(batch.tokens)

    def attention_blocks(self) -> list[nn.Module]:
        return list(self.encoder.layers)
