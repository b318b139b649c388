"""Beam search by fairseq's rules, and sampling, over many sentences at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rcp_torch.decoders import Drawing, Search
from rcp_torch.ops import Ops

__all__ = ["Decoder", "Hypothesis", "Symbols", "search"]


class Decoder(Protocol):
    """Holds equally many hypotheses for each sentence, sentence by sentence: at first, one."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Feed each hypothesis a token. Returns logits `[hypotheses, vocabulary]`."""

    def keep(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on from these hypotheses, which belong to these sentences (None means all)."""


@dataclass(frozen=True)
class Symbols:
    start: int
    end: int
    banned: Sequence[int] = ()
    forced: Sequence[int] = ()
    """They open every output, as a language's code does."""
    ends_for_free: bool = False
    """An end that the limit forces costs nothing, as in `transformers`."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """Without those that open and close it."""
    score: float


@dataclass(frozen=True)
class _AtLimit:
    """The sentences that must end at this step."""

    sentences: list[int]
    symbols: Symbols

    def force(self, gains: Tensor, place: int, logits: Tensor) -> None:
        """Leave them one of `gains`, `[sentences, hypotheses, choices]`: the end's, at `place`."""
        gains[self.sentences] = -torch.inf
        own = logits.unflatten(0, gains.shape[:2])[self.sentences]
        ending = own.log_softmax(2, dtype=torch.float32)[..., self.symbols.end]
        gains[self.sentences, :, place] = 0.0 if self.symbols.ends_for_free else ending


@torch.no_grad()
def search(
    ensemble: Sequence[Decoder],
    symbols: Symbols,
    limits: Sequence[int],
    settings: Search,
    device: torch.device,
    seeds: Sequence[int] = (),
    nbest: int = 1,
    ops: Ops | None = None,
) -> list[list[Hypothesis]]:
    """Each sentence's finished hypotheses, best first. A sentence leaves the batch when done."""
    draws, opening = bool(settings.temperature), 1 + len(symbols.forced)
    width = nbest if draws else max(settings.beam_size, nbest)
    dice = [generators(seed, width) for seed in seeds] if draws else []
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    active, ops = list(range(len(limits))), ops or Ops()
    banned_at_first = torch.tensor([symbols.end, *symbols.banned], device=device)
    tokens = torch.tensor([[symbols.start, *symbols.forced]] * len(active), device=device)
    scores = torch.zeros(len(active), 1, device=device)  # [sentences, hypotheses of each]
    for column in tokens.T[:-1]:
        for decoder in ensemble:
            decoder.advance(column)

    for step in range(max(limits) + 1):
        each = [decoder.advance(tokens[:, -1]) for decoder in ensemble]
        logits = mean_log_p(each) if each[1:] else each[0]
        full = [row for row, sentence in enumerate(active) if step == limits[sentence]]
        banned = banned_at_first if draws and step < settings.min_tokens else banned_at_first[1:]
        state = logits, scores, banned, _AtLimit(full, symbols)
        if draws:
            own = [one for sentence in active for one in dice[sentence]]
            best, parents, ids = _drawn_extensions(*state, own, settings)
        else:
            best, parents, ids = _best_extensions(*state, 2 * width, ops)

        ends = ids == symbols.end
        closing = (ends & best.isfinite())[:, :width].nonzero(as_tuple=True)
        texts, totals = tokens[parents[closing], opening:].tolist(), best[closing].tolist()
        for row, text, total in zip(closing[0].tolist(), texts, totals, strict=True):
            found = finished[active[row]]
            if len(found) < width and (draws or step >= settings.min_tokens or row in full):
                found.append(Hypothesis(text, total / (step + opening) ** settings.length_penalty))

        rows = [r for r, s in enumerate(active) if len(finished[s]) < width and step < limits[s]]
        if not rows:
            break
        kept = torch.tensor(rows, device=device)
        if draws:
            scores, parents, ids = (
                t[kept] for t in (best.masked_fill(ends, -torch.inf), parents, ids)
            )
        else:  # Each hypothesis has one end, so at least `width` of the extensions go on.
            live = ends[kept].to(torch.uint8).argsort(dim=1, stable=True)[:, :width]
            scores, parents, ids = (t[kept].gather(1, live) for t in (best, parents, ids))
        tokens = torch.cat([tokens[parents.flatten()], ids.reshape(-1, 1)], dim=1)
        for decoder in ensemble:
            decoder.keep(parents.flatten(), kept if len(rows) < len(active) else None)
        active = [active[row] for row in rows]
    return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in finished]


def mean_log_p(logits: Sequence[Tensor]) -> Tensor:
    """The logarithm of the models' mean probabilities, over the ids that all of them have."""
    size = min(one.shape[-1] for one in logits)
    each = [one[..., :size].log_softmax(-1, dtype=torch.float32) for one in logits]
    return torch.stack(each).logsumexp(0) - np.log(len(each)) if each[1:] else each[0]


def generators(seed: int, count: int) -> list[Any]:
    return [np.random.default_rng([seed, number] if number else seed) for number in range(count)]


def draw(logits: Tensor, dice: Sequence[Any], settings: Drawing) -> Tensor:
    """`[rows, 1]`: an id for each row, from that row's generator."""
    if not settings.temperature:
        return logits.argmax(1, True)
    ids, size = None, logits.shape[1]
    if settings.top_k or settings.top_p < 1:
        logits, ids = logits.topk(min(settings.top_k or size, size))
    reached = (logits.double() / settings.temperature).softmax(1).cumsum(1)
    last = (reached[:, :-1] < settings.top_p).sum(1, keepdim=True)
    uniform = reached.new_tensor([[1 - generator.random()] for generator in dice])
    places = torch.searchsorted(reached, uniform * reached.gather(1, last))
    return places if ids is None else ids.gather(1, places)


def _drawn_extensions(
    logits: Tensor,
    scores: Tensor,
    banned: Tensor,
    full: _AtLimit,
    dice: Sequence[Any],
    settings: Drawing,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_best_extensions`, one for each generator."""
    log_p = logits.log_softmax(1, dtype=torch.float32).index_fill_(1, banned, -torch.inf)
    full.force(log_p.unflatten(0, scores.shape), full.symbols.end, logits)
    parents = torch.arange(len(log_p), device=log_p.device)
    parents = parents.repeat_interleave(len(dice) // len(parents))
    ids = draw(rows := log_p[parents], dice, settings)
    best = scores.flatten()[parents] + rows.gather(1, ids)[:, 0]
    return best.view(len(scores), -1), parents.view(len(scores), -1), ids.view(len(scores), -1)


def _best_extensions(
    logits: Tensor, scores: Tensor, banned: Tensor, full: _AtLimit, count: int, ops: Ops
) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, parent hypotheses and new symbols, each `[sentences, count]` and best first."""
    (sentences, hypotheses), each = scores.shape, min(count, logits.shape[1])
    # A sentence's best are among its hypotheses' best, which spares a pass over the vocabulary.
    gains, ids = (x.unflatten(0, scores.shape) for x in ops.top_log_softmax(logits, each, banned))
    if full.sentences:
        full.force(gains, 0, logits)
        ids[full.sentences, :, 0] = full.symbols.end
    best, places = (gains + scores.unsqueeze(2)).flatten(1).topk(min(count, hypotheses * each))
    first = torch.arange(sentences, device=logits.device).unsqueeze(1) * hypotheses
    return best, first + places // each, ids.flatten(1).gather(1, places)
