"""The table that tells one launch about every parameter: `Slot` in `csrc/adamw.h`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from rcp_perf.cpp import binding
from rcp_perf.optimizer import cuda

CHUNK = 8192
_SLOT = struct.Struct("=5Q2q6f")


class Slots:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._table = bytearray()
        # The table holds only addresses, and a gradient may be a contiguous copy.
        self._gradients: list[Tensor] = []
        self.chunks = 0

    def add(
        self,
        weights: Tensor,
        gradient: Tensor,
        state: tuple[Tensor | None, ...] = (None,) * 3,
        rates: tuple[float, ...] = (0.0,) * 6,
    ) -> None:
        """`state` is the two moments and the average. `rates` are the floats of `Slot`."""
        if not weights.numel():
            return
        self._gradients.append(gradient.contiguous())
        tensors = (weights, self._gradients[-1], *state)
        wanted = (weights.shape, torch.float32, self._device, True)
        for x in tensors:
            if x is not None and (x.shape, x.dtype, x.device, x.is_contiguous()) != wanted:
                raise ValueError(
                    f"A parameter of shape {list(weights.shape)} and its state must all have that"
                    f" shape, and be contiguous fp32 on {self._device}."
                )
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        self._table += _SLOT.pack(*addresses, weights.numel(), self.chunks, *rates)
        self.chunks += -(-weights.numel() // CHUNK)

    def run(self, kernel: str, *arguments: Tensor | float) -> None:
        """Call `kernel(slots, count, *arguments)` for every chunk."""
        if not self.chunks:
            return
        table = torch.frombuffer(self._table, dtype=torch.uint8)
        if self._device.type == "cuda":
            table = table.pin_memory().to(self._device, non_blocking=True)
        values = [
            binding.address(table),
            ctypes.c_int64(len(self._gradients)),
            *(
                binding.address(x) if isinstance(x, Tensor) else ctypes.c_double(x)
                for x in arguments
            ),
        ]
        launch(kernel, self._device, self.chunks, values)


def launch(kernel: str, device: torch.device, chunks: int, values: Sequence[object]) -> None:
    if device.type == "cuda":
        cuda.launch(kernel, device, chunks, values)
    else:
        binding.call(kernel, chunks, *values)
