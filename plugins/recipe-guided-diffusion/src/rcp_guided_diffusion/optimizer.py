"""The AdamW of Transformers 4.26, on torch's fused kernel."""

from __future__ import annotations

import math
from typing import Any

import torch


class OldAdamW(torch.optim.AdamW):
    """It adds `eps` before the bias correction, and decays after the step rather than before.

    Both come to torch's update with other values of `eps`, `lr` and `weight_decay`.
    """

    def step(self, closure: Any = None) -> Any:
        keys = ("eps", "lr", "weight_decay")
        written = [{key: group[key] for key in keys} for group in self.param_groups]
        for group in self.param_groups:
            states = (self.state.get(parameter, {}) for parameter in group["params"])
            number = 1 + next((float(state["step"]) for state in states if "step" in state), 0)
            kept = 1 - group["lr"] * group["weight_decay"]
            group["eps"] /= math.sqrt(1 - group["betas"][1] ** number)
            group["lr"] *= kept
            group["weight_decay"] /= kept
        try:
            return super().step(closure)
        finally:
            for group, values in zip(self.param_groups, written, strict=True):
                group.update(values)
