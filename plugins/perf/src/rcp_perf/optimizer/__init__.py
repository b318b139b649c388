"""The `[optimizer]` component whose step is two passes over all parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import rcp
from rcp_torch.optimizers import AdamSettings

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


@dataclass(frozen=True)
class FusedAdamW(AdamSettings):
    """AdamW in one pass with unscaling, clipping and the moving average; CUDA C++ on a GPU."""

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        from rcp_perf.optimizer.adamw import AdamW, check

        optimizer = AdamW(self.groups(parameters), self.lr, self.betas, self.eps)
        check(next(iter(parameters.values())).device)
        return optimizer
