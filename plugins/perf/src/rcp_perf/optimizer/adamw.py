"""AdamW that reads each gradient twice in all: for the norm, and for the whole update."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rcp import InputError, RunError
from rcp_perf.optimizer.cuda import REMEDY
from rcp_perf.optimizer.slots import Slots
from rcp_torch.engine.stepping import FusedOptimizer


class AdamW(FusedOptimizer):
    """It has the name and state of `torch.optim.AdamW`, so each resumes the other's checkpoints."""

    def __init__(
        self,
        groups: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        parameters = [parameter for parameter, _ in self._members()]
        self._device = parameters[0].device
        if self._device.type not in ("cpu", "cuda") or any(
            type(p) not in (Tensor, torch.nn.Parameter) or p.dtype != torch.float32
            for p in parameters
        ):
            raise InputError("fused_adamw needs whole fp32 parameters, not sharded ones", REMEDY)

    def gradient_norm(self) -> Tensor:
        """The L2 norm of all gradients, on the device."""
        slots = Slots(self._device)
        for parameter, _ in self._members():
            if parameter.grad is not None:
                slots.add(parameter, parameter.grad)
        sums = torch.empty(slots.chunks, device=self._device, dtype=torch.float32)
        slots.run("gradient_squares", sums)
        return sums.sum(dtype=torch.float64).sqrt()

    @torch.no_grad()
    def fused_step(
        self, factor: float, averages: Mapping[Tensor, Tensor] | None = None, decay: float = 0.0
    ) -> None:
        """Step with `factor` times the gradients, which stay as they are.

        Each parameter's entry in `averages` becomes `decay * average + (1 - decay) * parameter`.
        """
        slots, stepped = Slots(self._device), []
        for parameter, group in self._members():
            average = averages.get(parameter) if averages else None
            if parameter.grad is None:
                if average is not None:
                    average.lerp_(parameter, 1 - decay)
                continue
            state = self.state[parameter]
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            moments = state["exp_avg"], state["exp_avg_sq"], average
            slots.add(parameter, parameter.grad, moments, _rates(group, state["step"].item() + 1))
            stepped.append(parameter)
        slots.run("adamw_step", factor, 1 - decay)
        if stepped:
            torch._foreach_add_([self.state[parameter]["step"] for parameter in stepped], 1)
            torch.autograd.graph.increment_version(stepped)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.fused_step(1.0)
        return loss

    def _members(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])


def _rates(group: Mapping[str, Any], step: float) -> tuple[float, ...]:
    lr, (beta1, beta2) = group["lr"], group["betas"]
    corrections = lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
    return 1 - lr * group["weight_decay"], *corrections, 1 - beta1, 1 - beta2, group["eps"]


def check(device: torch.device) -> None:
    """Raises `RunError` unless a small step on `device` agrees with torch's."""
    values = torch.linspace(-1, 2, 20011, device=device)
    ours, theirs = (torch.nn.Parameter(values.clone()) for _ in range(2))
    ours.grad, theirs.grad, average = values.cos(), values.cos() / 2, values.clone()
    optimizer = AdamW([ours], 0.1, eps=0.1, weight_decay=0.1)
    norm = optimizer.gradient_norm().float()
    optimizer.fused_step(0.5, {ours: average}, 0.75)
    torch.optim.AdamW([theirs], 0.1, eps=0.1, weight_decay=0.1).step()
    pairs = (norm, 2 * theirs.grad.norm()), (ours, theirs), (average, values.lerp(theirs, 0.25))
    if not all(torch.allclose(got, wanted, 1e-4, 1e-5) for got, wanted in pairs):
        raise RunError(f"The fused optimizer disagrees with torch's on {device}.", REMEDY)
