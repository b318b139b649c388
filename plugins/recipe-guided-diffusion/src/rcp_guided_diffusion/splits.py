"""Prepared pairs as the steps of training and of evaluation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import rcp
from rcp_guided_diffusion import BOS, EOS, PAD
from rcp_text.batching import shuffled_rows
from rcp_text.cache import digest
from rcp_text.sequences import Ints
from rcp_text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rcp_guided_diffusion.components import ParaphrasePairs


@dataclass(frozen=True)
class Rows:
    ids: Any
    """`[pairs, 2 * tokens]`, mapped from disk."""
    styles: Any
    """Each pair's index into `names`."""
    names: list[str]
    skipped: dict[str, int]
    fingerprint: str


def padded(rows: Sequence[Sequence[int]], tokens: int) -> Ints:
    """`[rows, tokens]`: each row between `<s>` and `</s>`, then padding."""
    ids = np.full((len(rows), tokens), PAD, dtype=np.int64)
    for place, row in zip(ids, rows, strict=True):
        place[: len(row) + 2] = [BOS, *row, EOS]
    return ids


@dataclass(frozen=True)
class Batch:
    source: Tensor
    """`[rows, tokens]`: the paraphrases."""
    target: Tensor
    """`[rows, tokens]`: the texts."""
    style: Tensor
    """`[rows]`: each text's index in `data.styles`, or -1."""
    seeds: Tensor
    """`[rows]`: the source of each pair's noise."""


class Pairs:
    """Pairs are numbered through all the parts. With a `seed`, the plan is training's."""

    def __init__(
        self,
        parts: Sequence[Rows],
        settings: ParaphrasePairs,
        tokenizer: Tokenizer,
        seed: int | None,
        masked: Callable[[Tensor], Tensor],
    ) -> None:
        self._masked = masked
        self._parts, self._settings, self._tokenizer, self._seed = parts, settings, tokenizer, seed
        self._starts = np.cumsum([0, *(len(part.ids) for part in parts)])
        known = {style: number for number, style in enumerate(settings.styles)}
        labels = ([known.get(settings.style_of(name), -1) for name in p.names] for p in parts)
        tables = [np.array(numbers, np.int64) for numbers in labels]
        self.styles = np.concatenate([t[p.styles] for t, p in zip(tables, parts, strict=True)])

        counts = dict(sum((Counter(part.skipped) for part in parts), Counter[str]()))
        if known:
            counts["in none of data.styles"] = int((self.styles < 0).sum())
        examples = len(self.styles)
        steps = None if seed is None else -(-examples // settings.batch_size)
        fingerprint = digest([part.fingerprint for part in parts])
        self.summary = rcp.Summary(fingerprint, examples, steps, counts)

    def plan(self, state: Mapping[str, Any] | None) -> Iterator[rcp.Step]:
        examples, size = len(self.styles), self._settings.batch_size
        if self._seed is None:
            steps = (
                range(start, min(start + size, examples)) for start in range(0, examples, size)
            )
            return (rcp.Step(list(step), self._sizes(len(step)).tolist()) for step in steps)
        turns = len(self._parts) if self._settings.alternate else 0
        if state and len(state.get("parts", ())) != turns:
            raise rcp.InputError(
                "a run cannot change data.alternate, nor the number of files that take turns",
                "Set it back, or start a new run from this one's weights with train.init_from.",
            )
        if turns:
            return self._in_turn(self._seed, state)
        return shuffled_rows(self._sizes(examples), size, self._seed, state)

    def load(self, examples: Sequence[int], seeds: Sequence[int]) -> Batch:
        owners = np.searchsorted(self._starts, examples, side="right") - 1
        rows = [
            self._parts[owner].ids[example - self._starts[owner]]
            for example, owner in zip(examples, owners, strict=True)
        ]
        source, target = torch.from_numpy(np.array(rows, dtype=np.int64)).chunk(2, dim=1)
        style = torch.from_numpy(self.styles[list(examples)])
        source = self._masked(source)
        return Batch(source.contiguous(), target.contiguous(), style, torch.tensor(seeds))

    def spell(self, example: int, seed: int) -> list[tuple[str, bool]]:
        batch = self.load([example], [seed])
        sides = ([n for n in ids[0].tolist() if n > EOS] for ids in (batch.source, batch.target))
        source, target = map(self._tokenizer.spell, sides)
        return [(f"{source.strip()} ", False), (target.strip(), True)]

    def inputs(self) -> Iterator[bytes]:
        tokens = self._settings.sequence_tokens
        return (row[:tokens].tobytes() for part in self._parts for row in part.ids)

    def _in_turn(self, seed: int, state: Mapping[str, Any] | None) -> Iterator[rcp.Step]:
        """Each part goes through its own epochs, and so a small one is seen more often."""
        done = state["done"] if state else 0
        states: list[Any] = [*state["parts"]] if state else [None] * len(self._parts)
        plans = [
            shuffled_rows(self._sizes(len(part.ids)), self._settings.batch_size, seed, own)
            for part, own in zip(self._parts, states, strict=True)
        ]
        for number in count(done + 1):
            turn = (number - 1) % len(plans)
            step = next(plans[turn])
            states[turn] = step.state
            examples = [int(self._starts[turn]) + example for example in step.examples]
            epochs = number / (self.summary.steps_per_epoch or 1)
            yield rcp.Step(examples, step.sizes, {"done": number, "parts": [*states]}, epochs)

    def _sizes(self, examples: int) -> Ints:
        return np.full(examples, 2 * self._settings.sequence_tokens)
