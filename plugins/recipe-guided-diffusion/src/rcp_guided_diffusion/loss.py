"""The `embedding_diffusion` loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import rcp
from rcp_guided_diffusion import PAD

if TYPE_CHECKING:
    from torch import Tensor

    from rcp_guided_diffusion.model import Denoiser
    from rcp_guided_diffusion.noise import Draws
    from rcp_guided_diffusion.splits import Batch

_MOST_CERTAIN = 0.9


@dataclass(frozen=True)
class EmbeddingDiffusion:
    """Cross-entropy of a text, padding included, given its paraphrase and its noised word vectors.

    The metric `text_loss` leaves the padding out.
    """

    noise_scale: float = 1.0
    """Multiplies the noise in training. The sampler does not use it."""
    fade_guide: bool = False
    """Train the run's own guide on faded words, to be as sure as they are strong. Where styles are
    easy to tell apart, it otherwise grows so sure that it has no gradient to steer with."""

    needs: ClassVar = {"model": "a ParaGuide model"}

    def __post_init__(self) -> None:
        rcp.require_range(self, "noise_scale", at_least=0)

    @rcp.hookimpl
    def loss(self, model: Denoiser, batch: Batch) -> rcp.Loss:
        from rcp_guided_diffusion.noise import Draws

        draws, settings = Draws(batch.seeds), model.settings
        t = draws.integers(settings.noise_levels)
        noise = settings.noise_std * draws.normal(batch.target.shape[1], settings.hidden_size)
        denoising = self.denoising(model, batch.source, batch.target, t, noise)
        if model.guide is None:
            return denoising
        guiding = self._guiding(model, batch, draws)
        # The guide shares no weight with the denoiser. It gets its gradient, and the figure that
        # is logged and compared stays the paper's.
        total = denoising.sum + (guiding.sum - guiding.sum.detach())
        return rcp.Loss(total, {**denoising.metrics, **guiding.metrics})

    @rcp.hookimpl
    def loss_count(self, batch: Batch) -> int:
        return batch.target.numel()

    def denoising(
        self, model: Denoiser, source: Tensor, target: Tensor, t: Tensor, noise: Tensor
    ) -> rcp.Loss:
        """Ids are `[rows, tokens]`, `t` is `[rows]` and `noise` is `[rows, tokens, width]`."""
        from rcp_guided_diffusion.noise import noised

        level, schedule = t / model.settings.noise_levels, model.settings.noise_schedule
        noisy = noised(model.words.detach()[target], self.noise_scale * noise, schedule, level)
        hidden, target = model(source, noisy, level).flatten(0, 1), target.flatten()
        total, nll = model.ops.linear_cross_entropy(hidden, model.words, target, model.lm_head.bias)
        text = target != PAD
        return rcp.Loss(total, {"text_loss": ((nll * text).sum(), text.sum())})

    def _guiding(self, model: Denoiser, batch: Batch, draws: Draws) -> rcp.Loss:
        """The run's own guide learns the style of the clean texts that have one."""
        import torch

        text, labelled = batch.target != PAD, batch.style >= 0
        # Given ids, RoBERTa would number the positions otherwise than it does in guidance.
        vectors = model.guide.get_input_embeddings()(batch.target)
        certainty = torch.ones(len(text), device=text.device)
        if self.fade_guide and model.training:
            strength = (draws.uniform(text.shape[1]) + 2 * draws.uniform(1) - 1).clamp(0, 1)
            vectors = vectors * strength.unsqueeze(-1)
            certainty = _MOST_CERTAIN * (strength * text).sum(1) / text.sum(1).clamp(min=1)
        logits = model.guide(inputs_embeds=vectors, attention_mask=text).logits
        log_p = logits.float().log_softmax(-1)
        own = log_p.gather(1, batch.style.clamp(min=0).unsqueeze(1)).squeeze(1)
        total = -(log_p.mean(-1).lerp(own, certainty) * labelled).sum()
        right = (logits.argmax(-1) == batch.style).sum()
        return rcp.Loss(total, {"guide_accuracy": (right, labelled.sum())})
