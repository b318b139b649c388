"""The optimizer. rcp sets each group's `lr` from the schedule, and saves `state[parameter]`."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideOptimizer:
    """Steps by the sign of the momentum."""

    lr: float
    """The peak learning rate, which the schedule scales."""
    momentum: float = 0.9
    """The share of the average gradient that is kept."""

    def __post_init__(self):
        rcp.require_range(self, "lr", above=0)
        rcp.require_range(self, "momentum", at_least=0, below=1)

    @rcp.hookimpl
    def build_optimizer(self, parameters):
        import torch

        class Signum(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for group in self.param_groups:
                    for parameter in (p for p in group["params"] if p.grad is not None):
                        state = self.state[parameter]
                        if not state:
                            state["average"] = torch.zeros_like(parameter)
                        average = state["average"].lerp_(parameter.grad, 1 - group["momentum"])
                        # A soft sign, so that rounding near 0 cannot flip a whole step.
                        parameter.addcdiv_(average, average.abs() + 1e-6, value=-group["lr"])

        return Signum(parameters.values(), {"lr": self.lr, "momentum": self.momentum})
