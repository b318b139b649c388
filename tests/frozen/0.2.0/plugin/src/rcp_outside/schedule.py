"""The schedule: a pure function of progress, so that a resumed run needs no state for it."""

import math
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideSchedule:
    """Warm up, hold the peak, then cool down along one minus a square root."""

    warmup_steps: rcp.Steps = 10
    """Updates until the peak."""
    cooldown_fraction: float = 0.2
    """The share of the stage that is spent cooling down."""

    def __post_init__(self):
        rcp.require_range(self, "warmup_steps", above=0)
        rcp.require_range(self, "cooldown_fraction", above=0, at_most=1)

    @rcp.hookimpl
    def schedule(self, progress):
        if progress.total_steps is None:
            raise rcp.SettingError(
                "cooldown_fraction", "needs the length of the stage", "Set train.max_steps."
            )
        left = (1 - progress.step / progress.total_steps) / self.cooldown_fraction
        cooldown = 1 - math.sqrt(1 - min(max(left, 0), 1))
        return min((progress.step + 1) / self.warmup_steps, cooldown)
