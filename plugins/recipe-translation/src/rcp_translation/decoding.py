"""The decoder one position at a time, in evaluation mode."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcp_torch.device import to_device
from rcp_torch.packing import Packing
from rcp_translation.batch import Batch


class CachedDecoder:
    """Holds equally many hypotheses for each sentence, sentence by sentence.

    Each hypothesis lists its own rows of the keys and values, which so need no reordering. When
    the cache is full, the rows that none lists are dropped: about three quarters, in a beam of 4.
    """

    def __init__(self, model: Any, source: Tensor, sources: Packing) -> None:
        memory = model.encode(source, sources)
        self._model, self._weight = model, model.output_weight()
        numbers = sources.pad(torch.arange(sources.tokens, device=source.device))
        self._sources = numbers.where(sources.mask, -1)  # [sentences, longest]: rows of the memory
        self._layers = [_Cache(layer, memory) for layer in model.decoder]
        self._rows = source.new_empty(sources.rows, 0)  # [hypotheses, length so far]
        self._written = self._room = 0

    def advance(self, tokens: Tensor) -> Tensor:
        """Feed each hypothesis a token. Returns logits `[hypotheses, vocabulary]`."""
        model, (count, position) = self._model, self._rows.shape
        if self._written + count > self._room:
            live, self._rows = self._rows.unique(return_inverse=True)
            self._written, self._room = len(live), 3 * len(live) // 2 + 4 * count
            for cache in self._layers:
                cache.keep(live, self._room)
        new = slice(self._written, self._written + count)
        self._written = new.stop
        added = torch.arange(new.start, new.stop, device=tokens.device)
        self._rows = torch.cat([self._rows, added.unsqueeze(1)], dim=1)
        positions = torch.full_like(tokens, position)
        branch, stream = model.embed(tokens, positions, position + 1), None
        for cache in self._layers:
            attend = partial(cache.attend, new, self._rows, positions)
            cross = partial(cache.cross, self._sources)
            branch, stream = cache.layer.around(branch, stream, attend, cross)
        return model.output(model.closed(model.decoder_norm, branch, stream), self._weight)

    def keep(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on from these hypotheses, which belong to these sentences (None means all)."""
        self._rows = self._rows.index_select(0, hypotheses)
        if sentences is not None:
            self._sources = self._sources.index_select(0, sentences)


class UncachedDecoder:
    """As `CachedDecoder`, by a full pass at each step: right for any blocks, and much slower."""

    def __init__(self, model: Any, source: Tensor, sources: Packing) -> None:
        self._model, self._weight = model, model.output_weight()
        self._source, self._mask = sources.pad(source), sources.mask
        self._previous = source.new_empty(sources.rows, 0)

    def advance(self, tokens: Tensor) -> Tensor:
        self._previous = previous = torch.cat([self._previous, tokens.unsqueeze(1)], dim=1)
        lengths = self._mask.sum(1).cpu(), np.full(*previous.shape)
        sources, targets = to_device([Packing.of(side) for side in lengths], tokens.device)
        ids = previous.flatten()
        states = self._model(Batch(self._source[self._mask], sources, ids, ids.roll(-1), targets))
        return self._model.output(targets.pad(states)[:, -1], self._weight)

    def keep(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._source, self._mask = self._source[hypotheses], self._mask[hypotheses]
        self._previous = self._previous[hypotheses]


Decoder = CachedDecoder | UncachedDecoder


def teacher_forced(decoder: Decoder, batch: Batch) -> Tensor:
    """`[target tokens, vocabulary]`. As in a search, a sentence leaves the batch when it ends."""
    offsets = batch.targets.offsets.long()
    places, ends = offsets[:-1], offsets[1:]
    order, logits = [], []
    while True:
        order.append(places)
        logits.append(decoder.advance(batch.previous[places]))
        if not len(kept := (places + 1 < ends).nonzero()[:, 0]):
            return torch.cat(logits)[torch.cat(order).argsort()]
        decoder.keep(kept, kept)
        places, ends = places[kept] + 1, ends[kept]


class _Cache:
    def __init__(self, layer: Any, memory: Tensor) -> None:
        self.layer, self._memory = layer, layer.cross.project(memory)
        key = self._memory[0]
        self._past = key.new_empty(0, 2, *key.shape[1:])  # [tokens, 2, heads, head width]

    def keep(self, live: Tensor, room: int) -> None:
        old, self._past = self._past, self._past.new_empty(room, *self._past.shape[1:])
        self._past[: len(live)] = old.index_select(0, live)

    def attend(self, new: slice, rows: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        attention = self.layer.attention
        query, key, self._past[new, 1] = attention.project(x)
        query = attention.position_encoding(query, positions)
        self._past[new, 0] = attention.position_encoding(key, positions)
        mixed = attention.ops.gathered_attention(query, *self._past.unbind(1), rows)
        return attention.out(mixed.flatten(1))

    def cross(self, sources: Tensor, x: Tensor) -> Tensor:
        """A sentence's hypotheses share its source, which is so held once."""
        cross = self.layer.cross
        query = cross.query(x).unflatten(1, (cross.heads, -1))
        return cross.out(cross.ops.gathered_attention(query, *self._memory, sources).flatten(1))
