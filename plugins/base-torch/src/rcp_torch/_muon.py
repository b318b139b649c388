"""Muon (Jordan et al. 2024) for some parameter groups, and AdamW for the others."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# The authors' quintic, which takes singular values from about 0.002 to between 0.7 and 1.2.
_A, _B, _C = 3.4445, -4.7750, 2.0315
# The usual RMS of an AdamW update, so that one learning rate serves both (arXiv 2502.16982).
_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """A group with `orthogonal` holds matrices. Further dimensions count as columns."""

    precision = "fp32"
    """The run's, which the engine sets. fp16 lacks the range, so only bf16 is followed."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon if group["orthogonal"] else self._adamw)(weights, group)

    def _muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        momenta = self._state(weights, "momentum_buffer")
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])  # Nesterov's look ahead
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        by_shape = defaultdict[torch.Size, list[Any]](list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        for shape, alike in by_shape.items():
            stacked = torch.stack([weight.grad for weight in alike]).flatten(2)
            stacked = stacked.bfloat16() if self.precision == "bf16" else stacked
            updates = orthogonalised(stacked, group["iterations"]).to(alike[0].dtype)
            rate = group["lr"] * _UPDATE_RMS * max(stacked.shape[1:]) ** 0.5
            torch._foreach_add_(alike, updates.reshape(-1, *shape).unbind(), alpha=-rate)

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        first, second = (self._state(weights, key) for key in ("exp_avg", "exp_avg_sq"))
        for weight in weights:  # The fused kernel wants it on the device, and loading does not.
            count = self.state[weight].get("step", torch.zeros((), dtype=torch.float32))
            self.state[weight]["step"] = count.to(weight.device)
        options = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        adamw(
            weights, gradients, first, second, [], self._state(weights, "step"), fused=True,
            amsgrad=False, maximize=False, beta1=group["betas"][0], beta2=group["betas"][1],
            **options,
        )  # fmt: skip

    def _state(self, weights: list[Tensor], key: str) -> list[Tensor]:
        for weight in weights:
            if key not in self.state[weight]:
                self.state[weight][key] = torch.zeros_like(weight)
        return [self.state[weight][key] for weight in weights]


def orthogonalised(x: Tensor, iterations: int) -> Tensor:
    """Each of `[count, rows, columns]` with singular values near 1, by Newton-Schulz."""
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT, iterations).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_(min=1e-12)
    # Iterating on the Gram matrix halves the work for a wide matrix, but needs fp32.
    if x.dtype == torch.bfloat16 or x.shape[2] < 1.5 * x.shape[1]:
        for _ in range(iterations):
            x = _factor(x @ x.mT) @ x
        return x
    gram = x @ x.mT
    total = factor = _factor(gram)
    for _ in range(iterations - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        total = factor @ total
    return total @ x


def _factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor
