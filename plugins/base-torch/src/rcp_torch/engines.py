"""The `[engine]` components."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import rcp


@dataclass(frozen=True)
class Ddp:
    """A whole copy of the model in each process, with gradients added once per update."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`"auto"` is CUDA if there is a GPU."""
    deterministic: bool = False
    """Use deterministic CUDA kernels, so that resuming is bit-exact on a GPU too. Slower."""
    timeout_seconds: rcp.Seconds = 3600.0
    """How long a process waits for the others during training."""

    @rcp.hookimpl
    def build_engine(self, precision: str) -> rcp.Engine:
        from rcp_torch.device import choose_device, choose_precision
        from rcp_torch.group import Group
        from rcp_torch.replicated import ReplicatedEngine

        device = choose_device(self.device, self.deterministic)
        return ReplicatedEngine(
            Group(device, self.timeout_seconds), choose_precision(precision, device)
        )
