"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class MovingAverage:
    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._parameters, self._decay = parameters, decay
        self.tensors = {name: tensor.detach().clone() for name, tensor in parameters.items()}
        self.updates = 0

    @torch.no_grad()
    def update(self) -> None:
        # A copy at first, then a short memory, so that the random start is soon forgotten.
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates)) if self.updates else 0.0
        torch._foreach_lerp_(
            list(self.tensors.values()), list(self._parameters.values()), 1 - decay
        )
        self.updates += 1

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            held = parameter.clone()
            parameter.copy_(self.tensors[name])
            self.tensors[name].copy_(held)
