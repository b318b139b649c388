"""The denoiser: RoBERTa over a paraphrase and a noised text, side by side."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import RobertaConfig, RobertaForMaskedLM, RobertaForSequenceClassification

from rcp_guided_diffusion import PAD
from rcp_guided_diffusion.noise import signal_share
from rcp_torch.device import to_device
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing

if TYPE_CHECKING:
    from rcp_guided_diffusion.components import ParaGuide

NORM_EPS = 1e-5
FIRST_POSITION = PAD + 1
# About that of roberta-large's word vectors, for which the noise schedules were chosen.
_WORD_NORM = 4.0
_LOUDNESS = 8.0
_GUIDE_HEAD_SIZE = 32


class Denoiser(nn.Module):
    """`RobertaForMaskedLM` and a time layer, under the original checkpoints' names."""

    guide: Any

    def __init__(self, settings: ParaGuide, stock: Any, ops: Ops) -> None:
        super().__init__()
        self.settings, self.config, self.ops = settings, stock.config, ops
        self.roberta, self.lm_head = stock.roberta, stock.lm_head
        del self.lm_head.decoder  # Only second names for the word table and `lm_head.bias`.
        layers = (Layer(layer, settings, ops) for layer in self.roberta.encoder.layer)
        self.roberta.encoder.layer = nn.ModuleList(layers)
        self.timestep_layer = nn.Linear(1, settings.hidden_size)
        self.guide = None

    @property
    def words(self) -> Tensor:
        """`[vocabulary, width]`: the word table, which is also the output matrix."""
        return self.roberta.embeddings.word_embeddings.weight

    def forward(self, context: Tensor, noisy: Tensor, level: Tensor) -> Tensor:
        """What the output matrix turns into logits: `[rows, tokens, width]`, like `noisy`.

        `context` is `[rows, tokens]` ids and `level` is `[rows]` values of t / T. Padding is
        attended to and has positions like any token: predicting it is how lengths are learnt.
        """
        (rows, tokens), tables, head = context.shape, self.roberta.embeddings, self.lm_head
        time = level[:, None, None] * self.timestep_layer.weight[:, 0] + self.timestep_layer.bias
        x = torch.cat([tables.word_embeddings(context), noisy + time], dim=1)
        places = tables.position_embeddings.weight[FIRST_POSITION : FIRST_POSITION + 2 * tokens]
        x = (x + (places + tables.token_type_embeddings.weight[0])).flatten(0, 1)
        x = self.ops.layer_norm(x, tables.LayerNorm.weight, tables.LayerNorm.bias, NORM_EPS)
        x = self.ops.dropout(x, self.settings.dropout * self.training)

        whole, half = (_packing(rows, count, x.device) for count in (2 * tokens, tokens))
        *inner, last = self.roberta.encoder.layer
        for layer in inner:
            x = layer(x, whole, whole)
        x = last(x, half, whole)
        x = self.ops.linear(x, head.dense.weight)
        x = self.ops.bias_activation(x, head.dense.bias, "gelu", 0.0)
        x = self.ops.layer_norm(x, head.layer_norm.weight, head.layer_norm.bias, NORM_EPS)
        return x.unflatten(0, (rows, tokens))

    def logits(self, context: Tensor, noisy: Tensor, level: Tensor) -> Tensor:
        """`[rows, tokens, vocabulary]` in fp32."""
        return self.ops.linear(self(context, noisy, level), self.words, self.lm_head.bias).float()


class Layer(nn.Module):
    """A `RobertaLayer`'s weights, computed through the ops table."""

    def __init__(self, stock: Any, settings: ParaGuide, ops: Ops) -> None:
        super().__init__()
        self.attention, self.intermediate = stock.attention, stock.intermediate
        self.output = stock.output
        self.settings, self.ops = settings, ops

    def forward(self, x: Tensor, queries: Packing, keys: Packing) -> Tensor:
        """`x` is `[keys.tokens, width]`. Only each row's last `queries.longest` are updated."""
        ops, maps, settings = self.ops, self.attention.self, self.settings
        if queries.longest == keys.longest:
            q, k, v = self._project(x, maps.query, maps.key, maps.value)
        else:
            k, v = self._project(x, maps.key, maps.value)
            x = x.unflatten(0, (keys.rows, -1))[:, -queries.longest :].flatten(0, 1)
            (q,) = self._project(x, maps.query)
        rate = settings.attention_dropout * self.training
        x = self._close(
            ops.attention(q, k, v, queries, keys, False, rate), x, self.attention.output
        )
        up = self.intermediate.dense
        inner = ops.bias_activation(ops.linear(x, up.weight), up.bias, "gelu", 0.0)
        return self._close(inner, x, self.output)

    def _project(self, x: Tensor, *maps: Any) -> tuple[Tensor, ...]:
        weight, bias = torch.cat([m.weight for m in maps]), torch.cat([m.bias for m in maps])
        joined = self.ops.linear(x, weight, bias)
        return joined.view(len(x), len(maps), self.settings.heads, -1).unbind(1)

    def _close(self, branch: Tensor, stream: Tensor, output: Any) -> Tensor:
        norm, rate = output.LayerNorm, self.settings.dropout * self.training
        branch = output.dense(branch.flatten(1))
        return self.ops.add_layer_norm(branch, stream, norm.weight, norm.bias, NORM_EPS, rate)[0]


def blank_roberta(settings: ParaGuide, vocab_size: int) -> Any:
    sizes = {
        "vocab_size": vocab_size,
        "hidden_size": settings.hidden_size,
        "intermediate_size": settings.ffn_size,
        "num_attention_heads": settings.heads,
        "num_hidden_layers": settings.layers,
        "max_position_embeddings": settings.max_positions,
    }
    return RobertaForMaskedLM(_config(**sizes))


def blank_guide(settings: ParaGuide, vocab_size: int, tokens: int, styles: tuple[str, ...]) -> Any:
    width = settings.guide_hidden_size
    config = _config(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=max(1, width // _GUIDE_HEAD_SIZE),
        num_hidden_layers=settings.guide_layers,
        max_position_embeddings=FIRST_POSITION + tokens,
        hidden_dropout_prob=settings.dropout,
        attention_probs_dropout_prob=0.0,
        id2label=dict(enumerate(styles)),
        label2id={style: number for number, style in enumerate(styles)},
    )
    return RobertaForSequenceClassification(config)


@torch.no_grad()
def initialise(model: Denoiser, tokens: int) -> None:
    """Weights for training from scratch, which the original never does.

    RoBERTa's own, of deviation 0.02, would drown in noise of deviation 1. Here a quarter of the
    width carries the half of the row, the time and the position, so loudly that the noise does not
    matter, and the words stand out in the rest. Both halves have the same positions, and attention
    starts out looking at like ones, so that copying is learnt at once.
    """
    width, tables = model.settings.hidden_size, model.roberta.embeddings
    loud = width // 4
    model.words.normal_(std=_WORD_NORM / math.sqrt(width - loud))[:, :loud] = 0
    model.lm_head.layer_norm.weight.fill_(0.5)
    tables.LayerNorm.weight.fill_(4.0)[:loud] = 0.6  # Brings both parts back to about 1.

    time = torch.zeros(width)
    time[:loud][1:4] = 2 * _LOUDNESS
    model.timestep_layer.weight[:, 0], model.timestep_layer.bias[:] = 2 * time, -time
    waves = max(loud - 4, 0) // 2
    frequencies = math.pi * torch.arange(1, waves + 1) / (waves + 1) * torch.linspace(0.5, 1, waves)
    angles = (torch.arange(tokens)[:, None] * frequencies).repeat(2, 1)
    places = tables.position_embeddings.weight[FIRST_POSITION:][: 2 * tokens].zero_()
    places[:tokens, 0], places[tokens:, 0] = _LOUDNESS, -_LOUDNESS
    places[:, 4:][:, : 2 * waves] = _LOUDNESS * torch.cat([angles.sin(), angles.cos()], dim=1)
    for layer in model.roberta.encoder.layer:
        maps = layer.attention.self
        maps.query.weight[:, 4:][:, : 2 * waves].normal_(std=max(2 * waves, 1) ** -0.5)
        maps.key.weight.copy_(maps.query.weight)


@torch.no_grad()
def align(model: Denoiser, tokens: int, mask: int) -> None:
    """See `ParaGuide.aligned_start`. The time layer's bias tells the halves apart."""
    places = model.roberta.embeddings.position_embeddings.weight[FIRST_POSITION:]
    places[tokens : 2 * tokens] = places[:tokens]
    signal = float(signal_share(model.settings.noise_schedule, torch.zeros(())).sqrt())
    model.timestep_layer.weight[:, 0] = signal * model.words[mask]
    model.timestep_layer.bias.normal_(std=float(model.words.std()) / 3)
    model.timestep_layer.bias.add_(model.words[mask], alpha=1 - signal)


def _config(**fields: Any) -> Any:
    fixed: dict[str, Any] = {"type_vocab_size": 1, "layer_norm_eps": NORM_EPS}
    return RobertaConfig(**fixed, **fields)


@lru_cache(maxsize=16)
def _packing(rows: int, tokens: int, device: torch.device) -> Packing:
    return to_device(Packing.of([tokens] * rows), device)
