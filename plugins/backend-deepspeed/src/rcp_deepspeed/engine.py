"""The `deepspeed` engine component."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import rcp
from rcp_deepspeed import require_deepspeed
from rcp_deepspeed.config import UserConfig
from rcp_torch.engine import EngineSettings

if TYPE_CHECKING:
    from rcp_torch.engine.layout import Layout, Setup

# Of the weights, the gradients and Adam's two moments, by stage.
_WHOLE_COPIES = {1: 2, 2: 1, 3: 0}


@dataclass(frozen=True)
class Zero(EngineSettings):
    """DeepSpeed's ZeRO, around the recipe's own optimizer, schedule and precision."""

    zero_stage: Literal[1, 2, 3] | None = None
    """1 shards the optimizer's state, 2 the gradients too, and 3 the weights as well.
    The default is the stage in `config_file`, or else 2."""
    config_file: rcp.Location | None = None
    """A DeepSpeed JSON file, for offloading and bucket sizes. It may not contradict the recipe."""

    @rcp.hookimpl
    def check_inputs(self) -> None:
        require_deepspeed()
        UserConfig.read(self.config_file).stage(self.zero_stage)

    @rcp.hookimpl
    def build_engine(self, precision: str, context: rcp.Context) -> rcp.Engine:
        from rcp_torch.engine.layout import Sharding

        try:
            config = UserConfig.read(self.config_file)
        except rcp.SettingError:
            config = UserConfig.read(None)  # Only training needs the file, and it reads it again.

        def build(setup: Setup) -> Layout:
            from rcp_deepspeed.zero import ZeroLayout

            own = UserConfig.read(self.config_file)
            return ZeroLayout(own.for_training(setup, self.zero_stage, context.log), own, setup)

        sharding = Sharding(build, _WHOLE_COPIES[config.stage(self.zero_stage)])
        return self.engine(config.precision() if precision == "auto" else precision, sharding)
