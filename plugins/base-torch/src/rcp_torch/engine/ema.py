"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class MovingAverage:
    """`tensors` mean nothing until `updates` is above 0."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._parameters, self._decay = parameters, decay
        self.tensors = {name: torch.zeros_like(tensor) for name, tensor in parameters.items()}
        self.updates = 0

    def advance(self) -> float:
        """Count an update, and return the share of the average that it keeps."""
        # A copy at first, then a short memory, so that the random start is soon forgotten.
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates)) if self.updates else 0.0
        self.updates += 1
        return decay

    def by_parameter(self) -> dict[Tensor, Tensor]:
        return {self._parameters[name]: average for name, average in self.tensors.items()}

    @torch.no_grad()
    def update(self) -> None:
        torch._foreach_lerp_(
            list(self.tensors.values()), list(self._parameters.values()), 1 - self.advance()
        )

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
