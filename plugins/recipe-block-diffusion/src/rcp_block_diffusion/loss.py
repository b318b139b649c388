"""The `denoising` loss."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import rcp

if TYPE_CHECKING:
    from torch import Tensor

    from rcp_block_diffusion.batch import Batch, Noised
    from rcp_block_diffusion.model import Model
    from rcp_text.sequences import Ints


@dataclass(frozen=True)
class Denoising:
    """Cross-entropy at the masked targets, divided by each example's number of targets.

    Evaluation weights each token by one over its noise level, and adds `nll`: an upper bound on
    the negative log-likelihood per target token. For the autoregressive model it is exact.
    """

    min_noise: float = 0.001
    """The lowest chance of being masked. Noise levels are uniform between this and 1. Evaluation
    goes down to 0.001 at least, so that `nll` stays a bound."""
    antithetic: bool = False
    """Give each of an update's examples its own equal share of the noise levels."""
    fill_last_block: bool = True
    """Train on EOS up to the end of the last block. Otherwise that block is shorter than any in
    sampling, and gives away where the text ends. Evaluation always fills it."""

    needs: ClassVar = {"model": "a block denoiser"}

    def __post_init__(self) -> None:
        rcp.require_range(self, "min_noise", above=0, below=1)

    @rcp.hookimpl
    def loss(self, model: Model, batch: Batch) -> rcp.Loss:
        scoring = replace(self, fill_last_block=True, min_noise=min(self.min_noise, 0.001))
        text = model.corrupt(batch, self if model.training else scoring)
        text = replace(text, hides_targets=not model.training)
        return score(model, text, batch.lengths - batch.prompts)[0]

    @rcp.hookimpl
    def loss_count(self, batch: Batch) -> int:
        return len(batch.lengths)

    @rcp.hookimpl
    def target_tokens(self, batch: Batch) -> int:
        return int((batch.lengths - batch.prompts).sum())


def score(model: Model, text: Noised, targets: Ints) -> tuple[rcp.Loss, Tensor]:
    """The loss, and each masked token's cross-entropy. `targets` counts each row's real ones."""
    rows, positions = text.masked.nonzero()
    weights, bound_weights = 1 / targets[rows], 1 / text.t[rows, positions]
    # The original trains without the bound's weights, though the paper has them.
    weights = weights if model.training else weights * bound_weights
    total, entropies = model.ops.linear_cross_entropy(
        model(text),
        model.embedding.weight,
        model.send(text.ids[rows, positions]),
        token_weights=model.send(weights.astype("float32")),
        suppressed=None if model.predicts_mask else text.mask,
    )
    if model.training:
        return rcp.Loss(total), entropies
    bound = (entropies * model.send(bound_weights.astype("float32"))).sum()
    return rcp.Loss(total, {"nll": (bound, int(targets.sum()))}), entropies
