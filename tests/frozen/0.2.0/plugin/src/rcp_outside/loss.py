"""The loss: a sum, which rcp divides by the count over all micro-batches and processes."""

from dataclasses import dataclass

import rcp

PADDING = -100


@dataclass(frozen=True)
class OutsideLoss:
    """Cross-entropy that weighs down the targets which the model already gets right."""

    gamma: float = 2.0
    """A target's weight is its probability of error to this power; 0 is plain cross-entropy."""

    def __post_init__(self):
        rcp.require_range(self, "gamma", at_least=0)

    @rcp.hookimpl
    def loss(self, model, batch):
        from torch.nn.functional import cross_entropy

        logits, targets = model(batch["tokens"]).flatten(0, 1), batch["targets"].flatten()
        nll = cross_entropy(logits.float(), targets, ignore_index=PADDING, reduction="none")
        weights = (1 - (-nll).exp()).clamp(min=1e-6) ** self.gamma
        # A metric is a sum too, with its own divisor.
        accuracy = (logits.argmax(-1) == targets).sum(), (targets != PADDING).sum()
        return rcp.Loss((weights * nll).sum(), {"accuracy": accuracy})

    @rcp.hookimpl
    def loss_count(self, batch):
        return int((batch["targets"] != PADDING).sum())
