"""BERT on packed `[tokens, width]` tensors, with its two heads.

A pre-norm layer hands on its last sublayer's output (`branch`) beside the residual `stream`, so
that the next norm can add the two and normalise them in one op.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rcp_masked_lm.batch import Tokens
from rcp_masked_lm.components import Bert
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing

EPS = 1e-12


def _normal(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class AddNorm(nn.Module):
    def __init__(self, settings: Bert, ops: Ops) -> None:
        super().__init__()
        self.ops, self.rate = ops, settings.dropout
        self.weight = nn.Parameter(torch.ones(settings.hidden_size))
        self.bias = nn.Parameter(torch.zeros(settings.hidden_size))

    def forward(self, branch: Tensor, stream: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `stream + dropout(branch)`, and that sum; or of `branch` alone."""
        if stream is None:
            return self.ops.layer_norm(branch, self.weight, self.bias, EPS), branch
        rate = self.rate * self.training
        return self.ops.add_layer_norm(branch, stream, self.weight, self.bias, EPS, rate)


class GeluLinear(nn.Linear):
    """Keeps PyTorch's uniform initial weights and bias, as the original does."""

    def __init__(self, inputs: int, outputs: int, ops: Ops) -> None:
        super().__init__(inputs, outputs)
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.bias_activation(self.ops.linear(x, self.weight), self.bias, "gelu", 0.0)


class Layer(nn.Module):
    def __init__(self, settings: Bert, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops = settings, ops
        width, std = settings.hidden_size, settings.init_std
        self.attention_norm = AddNorm(settings, ops)
        self.query_key_value = _normal(width, 3 * width, std)
        self.out = _normal(width, width, std)
        self.ffn_norm = AddNorm(settings, ops)
        self.up = GeluLinear(width, settings.ffn_size, ops)
        self.down = _normal(settings.ffn_size, width, std)

    def forward(
        self, branch: Tensor, stream: Tensor | None, packing: Packing, places: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """With `places`, only those tokens go on once attention has read the others."""
        pre_norm = self.settings.norm == "pre"
        x, stream = self.attention_norm(branch, stream) if pre_norm else (branch, branch)
        heads = self.query_key_value(x).unflatten(1, (3, self.settings.heads, -1)).unbind(1)
        rate = self.settings.attention_dropout * self.training
        mixed = self.ops.attention(*heads, packing, packing, False, rate).flatten(1)
        if places is not None:
            mixed, stream = mixed.index_select(0, places), stream.index_select(0, places)
        if pre_norm:
            x, stream = self.ffn_norm(self.out(mixed), stream)
            return self.down(self.up(x)), stream
        x, _ = self.attention_norm(self.out(mixed), stream)
        return self.ffn_norm(self.down(self.up(x)), x)[0], None


class Encoder(nn.Module):
    def __init__(self, settings: Bert, vocab_size: int, ops: Ops) -> None:
        super().__init__()
        self.settings, self.ops = settings, ops
        self.embedding = nn.Embedding(-(-vocab_size // 8) * 8, settings.hidden_size)
        self.positions = nn.Embedding(settings.max_positions, settings.hidden_size)
        self.types = nn.Embedding(2, settings.hidden_size)
        for table in (self.embedding, self.positions, self.types):
            nn.init.normal_(table.weight, std=settings.init_std)
        self.embedding_norm = AddNorm(settings, ops) if settings.embedding_norm else None
        self.layers = nn.ModuleList(Layer(settings, ops) for _ in range(settings.layers))
        self.final_norm = AddNorm(settings, ops).requires_grad_(settings.norm == "pre")

    def forward(self, tokens: Tokens, places: Tensor) -> Tensor:
        """`[places, width]`: the output at these indices into the packed tokens."""
        x = self.embedding(tokens.ids) + self.positions(tokens.packing.positions)
        x = x + self.types(tokens.types)
        if self.embedding_norm is not None:
            x, _ = self.embedding_norm(x)
        branch, stream = self.ops.dropout(x, self.settings.dropout * self.training), None
        for number, layer in enumerate(self.layers, 1):
            wanted = places if number == len(self.layers) else None
            branch, stream = layer(branch, stream, tokens.packing, wanted)
        return self.final_norm(branch, stream)[0] if self.settings.norm == "pre" else branch


class MaskedLm(nn.Module):
    """The pooler, and the bias unless it is switched on, are carried along untrained."""

    def __init__(self, settings: Bert, vocab_size: int, ops: Ops) -> None:
        super().__init__()
        self.ops, width = ops, settings.hidden_size
        self.encoder = Encoder(settings, vocab_size, ops)
        self.pooler = nn.Linear(width, width).requires_grad_(False)
        self.transform = GeluLinear(width, width, ops)
        self.transform_norm = AddNorm(settings, ops)
        zeros = torch.zeros(self.encoder.embedding.num_embeddings)
        self.output_bias = nn.Parameter(zeros, requires_grad=settings.output_bias)

    def forward(self, tokens: Tokens, places: Tensor) -> Tensor:
        """`[places, width]`, which `output_layer` turns into logits."""
        return self.transform_norm(self.transform(self.encoder(tokens, places)))[0]

    def output_layer(self) -> tuple[Tensor, Tensor | None]:
        used = self.encoder.settings.output_bias
        return self.encoder.embedding.weight, self.output_bias if used else None

    def logits(self, tokens: Tokens, places: Tensor) -> Tensor:
        return self.ops.linear(self(tokens, places), *self.output_layer())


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
