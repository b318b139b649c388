"""Filling in one block after another, surest tokens first, for a batch of prompts at once."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import rcp
from rcp_block_diffusion.decoding import Reader, reader_for
from rcp_block_diffusion.model import Causal, Model

if TYPE_CHECKING:
    from rcp_block_diffusion.generate import BlockSampler

Rows = list[list[int]]

_LAST_TIME = 1e-5
# Dropping finished rows copies the caches, so it waits until this share of them has finished.
_IDLE_SHARE = 0.2
# Logits that are held, that one matmul makes, and that one softmax reads. A CPU wants many rows in
# a matmul, gets anything over 32 MB as fresh pages, and is quickest with what fits its cache.
_LOGITS_AT_ONCE = {"cpu": (1 << 26, 1 << 22, 1 << 19), "cuda": (1 << 28,) * 3}


@dataclass(frozen=True)
class Sampler:
    model: Model
    settings: BlockSampler
    mask: int
    eos: int
    stops: frozenset[int]
    """A row ends after the first block in which it generates one of these."""

    def __post_init__(self) -> None:
        if isinstance(self.model, Causal) and self.size > 1:
            raise rcp.InputError(
                "an autoregressive model writes one token at a time", "Unset generate.block_size."
            )
        if self.settings.max_tokens < self.size:
            raise rcp.InputError(
                f"generate.max_tokens is less than one block of {self.size}", "Raise it."
            )

    @property
    def size(self) -> int:
        return self.settings.block_size or self.model.block_size

    @property
    def steps(self) -> int:
        return min(self.settings.steps or self.size, self.size)

    @property
    def aligned(self) -> bool:
        wanted = self.settings.aligned
        return self.model.rule == "block_causal" if wanted == "auto" else wanted

    def sample(
        self, prompts: Rows, seeds: Sequence[int], watch: Callable[[Rows], None] | None = None
    ) -> Rows:
        """Each prompt's new ids, to a block's end. `watch` gets the same after every step."""
        exact = torch.autocast(self.model.device.type, enabled=False)
        with torch.no_grad(), exact if self.settings.fp32 else contextlib.nullcontext():
            return self._sample(prompts, seeds, watch)

    def _sample(
        self, prompts: Rows, seeds: Sequence[int], watch: Callable[[Rows], None] | None
    ) -> Rows:
        size, blocks = self.size, self.settings.max_tokens // self.size
        # When aligned, the prompt's last tokens open the first block, as they do in training.
        given = [len(prompt) % size if self.aligned else 0 for prompt in prompts]
        cut = [(p[: len(p) - n], p[len(p) - n :]) for p, n in zip(prompts, given, strict=True)]
        reader = reader_for(self.model, [head for head, _ in cut], blocks * size)
        block = self.model.send(
            np.array([tail + [self.mask] * (size - len(tail)) for _, tail in cut])
        )
        history, dice = block[:, :0], [np.random.default_rng(seed) for seed in seeds]
        texts: Rows = [[] for _ in prompts]
        rows, ended = list(range(len(prompts))), set[int]()

        def grown(block: Tensor) -> Rows:
            found = list(texts)
            for row, ids in zip(rows, block.tolist(), strict=True):
                if row not in ended:
                    found[row] = texts[row] + ids[0 if history.shape[1] else given[row] :]
            return found

        for number in range(1, blocks + 1):
            draws = None
            if self.settings.temperature:
                draws = self.model.send(
                    np.stack([dice[r].random((self.steps, size)) for r in rows])
                )
            for _ in self._fill(reader, block, history, draws):
                if watch:
                    watch(grown(block))
            texts = grown(block)
            ended |= {row for row in rows if not self.stops.isdisjoint(texts[row][-size:])}
            live = [place for place, row in enumerate(rows) if row not in ended]
            if not live or number == blocks:
                break
            history = torch.cat([history, block], dim=1)
            if len(live) <= len(rows) * (1 - _IDLE_SHARE):
                reader.keep(np.array(live))
                rows, history, block = [rows[i] for i in live], history[live], block[live]
            reader.append(block)
            block = torch.full_like(block, self.mask)
        return texts

    def _fill(
        self, reader: Reader, block: Tensor, history: Tensor, draws: Tensor | None
    ) -> Iterator[None]:
        """Replace the block's masks in place, pausing after each step."""
        settings, masked, most = self.settings, block == self.mask, self.size
        # `most` bounds the masks in any row without asking the device, which a GPU would wait for.
        asks = block.device.type == "cpu" or settings.threshold < 1
        for step in range(self.steps):
            left = masked.sum(1, keepdim=True)
            if not (most := int(left.max()) if asks else most):
                return
            slots = masked.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
            hidden = reader.denoise(block).take_along_dim(slots[:, :, None], 1)
            uniform = None if draws is None else draws[:, step].gather(1, slots)
            tokens, chances, scores = self._candidates(hidden, history, uniform)

            is_open = masked.gather(1, slots)
            staying = int((1 - (step + 1) * (1 - _LAST_TIME) / self.steps) * self.size)
            ranks = scores.where(is_open, math.inf).argsort(dim=1, stable=True).argsort(dim=1)
            sure = (ranks >= (left - 1).clamp(max=staying)) | (chances >= settings.threshold)
            block.scatter_(1, slots, tokens.where(is_open & sure, block.gather(1, slots)))
            masked.scatter_(1, slots, is_open & ~sure)
            most = min(staying, most - 1)
            yield

    def _candidates(
        self, hidden: Tensor, history: Tensor, uniform: Tensor | None
    ) -> tuple[Tensor, ...]:
        """For `[rows, slots, width]`: each slot's token, its probability, and its score."""
        weight, (rows, slots, _) = self.model.embedding.weight, hidden.shape
        held, made, read = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE["cuda"])
        many, few = (max(1, limit // (slots * len(weight))) for limit in (held, read))
        found = []
        for first in range(0, rows, many):
            states = hidden[first : first + many]
            words = weight.split(max(1, made // (len(states) * slots)))
            pieces = [self.model.ops.linear(states, some, None) for some in words]
            for start in range(0, len(states), few):
                logits = torch.cat([piece[start : start + few] for piece in pieces], -1).float()
                part = slice(first + start, first + start + len(logits))
                logits = self._penalised(logits, history[part])
                found.append(self._choose(logits, None if uniform is None else uniform[part]))
        return tuple(map(torch.cat, zip(*found, strict=True)))

    def _penalised(self, logits: Tensor, history: Tensor) -> Tensor:
        """The penalties scale log-probabilities, not logits. `history` is the finished blocks."""
        settings = self.settings
        if not self.model.predicts_mask:
            logits[..., self.mask] = -math.inf
        repeats = settings.repetition_penalty != 1 and history.shape[1] > 0
        excess = max(0, history.shape[1] - settings.eos_boost_after)
        boost = math.exp(min(excess * math.log(settings.eos_boost), 50))
        if repeats or boost != 1:
            logits = logits.log_softmax(-1)
        if repeats:
            seen = history[:, None, :].expand(-1, logits.shape[1], -1)
            logits.scatter_(2, seen, logits.gather(2, seen) * settings.repetition_penalty)
        if boost != 1:
            logits[..., self.eos] += logits[..., self.eos].abs() * (boost - 1)
        return logits

    def _choose(self, logits: Tensor, uniform: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        p = logits.softmax(-1)
        if uniform is None:
            tokens = _argmax(p)
        else:
            totals = (logits / self.settings.temperature).softmax(-1).double().cumsum(-1)
            tokens = torch.searchsorted(totals, uniform[..., None] * totals[..., -1:], right=True)
        tokens, chances = tokens[..., 0], p.gather(2, tokens)[..., 0]
        if self.settings.ranking == "confidence":
            return tokens, chances, chances
        best, second = p.topk(2).values.unbind(-1)
        return tokens, chances, best - second


def _argmax(x: Tensor) -> Tensor:
    """`[rows, slots, 1]`. A CPU vectorises `amax` but not `argmax`, so find the best run first."""
    runs = x.unflatten(2, (-1, math.gcd(x.shape[2], 128)))
    run = runs.amax(3).argmax(2, keepdim=True)
    return run * runs.shape[3] + runs.take_along_dim(run[..., None], 2).argmax(3)
