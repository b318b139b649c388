"""The add-on. It may have any of the hooks in docs/addons.md, and combines with others."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideAddon:
    """Fade the loss in over the first updates."""

    fade_steps: rcp.Steps = 10
    """Updates until the loss has its whole weight."""

    def __post_init__(self):
        rcp.require_range(self, "fade_steps", above=0)

    @rcp.hookimpl(wrapper=True)
    def loss(self, progress):
        loss = yield
        return rcp.Loss(loss.sum * min(1, (progress.step + 1) / self.fade_steps), loss.metrics)
