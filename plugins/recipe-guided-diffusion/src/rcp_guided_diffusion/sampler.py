"""The sampler: predict every token, steer, draw, and noise the draw a little less."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rcp_guided_diffusion.guides import Guide
from rcp_guided_diffusion.model import Denoiser
from rcp_guided_diffusion.noise import Draws, noised

if TYPE_CHECKING:
    from rcp_guided_diffusion.generate import GuidedDiffusion

_LIKELY_NUCLEUS = 32


def denoise(
    model: Denoiser,
    context: Tensor,
    draws: Draws,
    settings: GuidedDiffusion,
    steering: tuple[Guide, Tensor] | None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each step's ids, `[rows, tokens]` like `context`, and the logits behind them.

    The last ids are the result. `steering` is a guide, and its goal for each row.
    """
    rows, tokens = context.shape
    steps, width = settings.steps or model.settings.noise_levels, model.settings.hidden_size
    levels = (torch.arange(steps + 1, device=context.device) / steps)[:, None].expand(-1, rows)
    noisy = model.settings.noise_std * draws.normal(tokens, width)
    for t in range(steps, 0, -1):
        logits = model.logits(context, noisy, levels[t])
        if steering and (strength := strength_at(t, steps, settings.strength)):
            guide, goals = steering
            logits = guide.steer(
                logits, goals, strength, settings.guide_temperature, settings.guide_steps
            )
        ids = nucleus_sample(logits, settings.top_p, draws.uniform(tokens))
        yield ids, logits
        noise = model.settings.noise_std * draws.normal(tokens, width)
        noisy = noised(model.words[ids], noise, model.settings.noise_schedule, levels[t - 1])


def strength_at(t: int, steps: int, peak: float) -> float:
    return peak * math.sin(math.pi * (steps - t) / steps)


def nucleus_sample(logits: Tensor, top_p: float, uniform: Tensor) -> Tensor:
    """Draw from the likeliest tokens up to the one that takes their mass to `top_p`.

    `uniform` has a number in [0, 1) for each distribution. Sorting the vocabulary would cost more
    than the denoiser does, so it is done only where a short list does not hold the nucleus.
    """
    probabilities, uniform = logits.softmax(-1).flatten(0, -2), uniform.flatten()
    mass, ids = probabilities.max(-1)
    unsettled, vocab_size = (mass < top_p).nonzero()[:, 0], logits.shape[-1]
    for count in (min(_LIKELY_NUCLEUS, vocab_size), vocab_size):
        if not len(unsettled):
            break
        top, candidates = probabilities[unsettled].topk(count)
        running = top.cumsum(-1)
        last = (running[:, :-1] < top_p).sum(-1, keepdim=True)
        point = uniform[unsettled, None] * running.gather(1, last)
        place = (running <= point).sum(-1, keepdim=True).minimum(last)
        ids[unsettled] = candidates.gather(1, place)[:, 0]
        unsettled = unsettled[running[:, -1] < top_p]
    return ids.view(logits.shape[:-1])
