"""The decoder one position at a time, with cached keys and values."""

from __future__ import annotations

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rcp_torch.packing import Packing
from rcp_translation.model import DecoderLayer, EncoderDecoder


class CachedDecoder:
    """Holds equally many hypotheses for each sentence, sentence by sentence."""

    def __init__(self, model: EncoderDecoder, source: Tensor, sources: Packing) -> None:
        memory = model.encode(source, sources)
        self._model, self._length = model, 0
        self._layers = [
            _Cache(cast(DecoderLayer, layer), memory, sources) for layer in model.decoder
        ]

    def advance(self, tokens: Tensor) -> Tensor:
        """Feed each hypothesis a token. Returns log-probabilities `[hypotheses, vocabulary]`."""
        model = self._model
        positions = torch.full_like(tokens, self._length)
        self._length += 1
        branch, stream = model.embed(tokens, positions, self._length), None
        for cache in self._layers:
            branch, stream = cache.layer.around(branch, stream, cache.attend, cache.cross)
        logits = F.linear(model.decoder_norm(branch, stream)[0], model.embedding.weight)
        return logits.log_softmax(-1, dtype=torch.float32)

    def keep(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on from these hypotheses, which belong to these sentences (None means all)."""
        for cache in self._layers:
            cache.parents = hypotheses
            if sentences is not None:
                cache.memory = [tensor.index_select(0, sentences) for tensor in cache.memory]


class _Cache:
    def __init__(self, layer: DecoderLayer, memory: Tensor, sources: Packing) -> None:
        self.layer = layer
        padded = [
            sources.pad(part).transpose(1, 2).contiguous() for part in layer.cross.project(memory)
        ]
        self.memory = [*padded, sources.mask[:, None, None, :]]
        self.parents: Tensor | None = None
        self._past: list[Tensor] = []

    def attend(self, x: Tensor) -> Tensor:
        query, *new = (part.unsqueeze(2) for part in self.layer.attention.project(x))
        if self.parents is not None:
            pairs = zip(self._past, new, strict=True)
            new = [
                torch.cat([past.index_select(0, self.parents), now], dim=2) for past, now in pairs
            ]
        keys, values = self._past = new
        return self.layer.attention.out(
            F.scaled_dot_product_attention(query, keys, values).flatten(1)
        )

    def cross(self, x: Tensor) -> Tensor:
        keys, values, visible = self.memory
        sentences, heads, _, width = keys.shape
        # A sentence's hypotheses act as its queries, so its source is held once, not once a beam.
        queries = self.layer.cross.query(x).view(sentences, -1, heads, width).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible)
        return self.layer.cross.out(mixed.transpose(1, 2).reshape(len(x), -1))
