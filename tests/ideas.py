"""Add-ons and optimizers that only the tests need."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class Times:
    """Multiplies the loss, then adds the step."""

    factor: float = 2.0

    @rcp.hookimpl(wrapper=True)
    def loss(self, progress):
        loss = yield
        return rcp.Loss(loss.sum * self.factor, {**loss.metrics, "at": (progress.step, 1)})


@dataclass(frozen=True)
class Blind:
    """Lets the first decoder layer's cached decoding differ from its full pass."""

    @rcp.hookimpl
    def adapt_model(self, model):
        norm = model.decoder[0].ffn_norm
        norm.register_forward_hook(lambda _, x, y: y * (1 + (len(y) > 2)))


@dataclass(frozen=True)
class Counting:
    """Keeps state in its groups."""

    @rcp.hookimpl
    def build_optimizer(self, parameters):
        import torch

        class Stepper(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for group in self.param_groups:
                    group["k"] += 1
                    group["scale"] = group["scale"] * 0.9
                    for p in (p for p in group["params"] if p.grad is not None):
                        moment = self.state[p].setdefault("moment", torch.zeros_like(p))
                        moment.lerp_(p.grad, 0.5)
                        p -= group["lr"] * moment * group["scale"] / group["k"]

        return Stepper(parameters.values(), {"lr": 0.02, "k": 1, "scale": torch.tensor(1.0)})
