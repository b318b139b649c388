"""A user's DeepSpeed JSON. It may tune ZeRO, but the recipe is the experiment."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rcp

if TYPE_CHECKING:
    from rcp_torch.engine.layout import Setup

_PASSED_ON = (
    *("zero_optimization", "communication_data_type", "comms_logger", "flops_profiler"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
)
# The recipe's optimizer is the one that runs.
_FIXED = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
_COMPARED = ("optimizer", "gradient_clipping", "fp16", "bf16", *_FIXED)
_REFUSED = {
    "train_batch_size": "the recipe's [data] table sets the batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens sets the micro-batch",
    "gradient_accumulation_steps": "rcp accumulates until the recipe's batch is complete",
    "scheduler": "the recipe's [schedule] table sets the learning rate",
    "activation_checkpointing": "engine.activation_checkpointing does this",
}
# These move the state to where a checkpoint cannot reach it, or change the arithmetic.
_REFUSED_IN_ZERO = ("zenflow", "super_offload", "reflow", "mics_shard_size", "zero_quantized")


@dataclass(frozen=True)
class UserConfig:
    path: str | None
    values: dict[str, Any]
    """Without the keys that are `"auto"`, which the Hugging Face Trainer's files are full of."""

    @classmethod
    def read(cls, path: str | None) -> UserConfig:
        if path is None:
            return cls(None, {})
        try:
            values = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_auto)
        except OSError as error:
            raise _fault(f"cannot read {path}: {error.strerror}", "Correct the path.") from None
        except (ValueError, RecursionError) as error:
            raise _fault(f"{path}: {error}", "Correct the JSON there.") from None
        if not isinstance(values, dict):
            raise _fault(f"{path} does not hold a JSON object", "Give a DeepSpeed configuration.")
        config = cls(path, values)
        config._check_keys()
        return config

    def stage(self, asked: int | None) -> int:
        own = self._table("zero_optimization").get("stage", asked or 2)
        if type(own) is not int or own not in (1, 2, 3):
            raise _fault(
                f"{self.path}: zero_optimization.stage is {json.dumps(own)}",
                'Choose 1, 2 or 3. Without sharding, use engine.use = "ddp".',
            )
        self._require("zero_optimization.stage", own, "engine.zero_stage", asked or own)
        return own

    def precision(self) -> str:
        """What the file makes of a recipe's `"auto"`."""
        enabled = {name: self._table(name).get("enabled") for name in ("bf16", "fp16")}
        chosen = [name for name, on in enabled.items() if on]
        return chosen[0] if chosen else "auto" if enabled["bf16"] is None else "fp32"

    def for_training(
        self, setup: Setup, asked: int | None, log: Callable[[str], None]
    ) -> dict[str, Any]:
        """The settings for `deepspeed.initialize`."""
        for name in ("bf16", "fp16"):
            table, on = self._table(name), setup.precision == name
            if table.get("enabled", on) != on:
                self._require(f"{name}.enabled", not on, "train.precision", setup.precision)
            if on and (unused := sorted(table.keys() - {"enabled"})):
                log(f"{self.path}: rcp scales the loss itself; not used: {', '.join(unused)}")
        clipping = self.values.get("gradient_clipping", setup.max_grad_norm)
        self._require("gradient_clipping", clipping, "train.max_grad_norm", setup.max_grad_norm)
        zero = {"reduce_bucket_size": 50_000_000, **self._table("zero_optimization")}
        return {
            **{key: value for key, value in self.values.items() if key in _PASSED_ON},
            "zero_optimization": {**zero, "stage": self.stage(asked)},
            "gradient_clipping": setup.max_grad_norm,
            # DeepSpeed insists on a batch size, which then serves only its own statistics.
            "train_micro_batch_size_per_gpu": 1,
            **_FIXED,
        }

    def check_optimizer(self, optimizer: Any) -> None:
        """The recipe's optimizer is the one that runs, so one described here must be the same."""
        if "optimizer" not in self.values:
            return
        own, ours = self._table("optimizer"), type(optimizer).__name__.lower()
        settings = dict(self._table("params", own))
        group = optimizer.param_groups[0]
        kind = str(own.get("type", ours)).lower()
        # DeepSpeed's "Adam" decouples the decay unless it is told not to.
        if settings.pop("adam_w_mode", True) and kind == "adam":
            kind = "adamw"
        if {kind, ours} != {"adam", "adamw"} or group["weight_decay"]:
            self._require("optimizer.type", kind, "the optimizer", ours)
        for key, value in settings.items():
            if key != "torch_adam":
                self._require(f"optimizer.params.{key}", value, f"optimizer.{key}", group.get(key))

    def _check_keys(self) -> None:
        for key in self.values:
            if key in _REFUSED:
                remedy = "Remove it." if key.endswith(("ing", "er")) else 'Set it to "auto".'
                raise _fault(f"{self.path} sets {key}, but {_REFUSED[key]}", remedy)
            if key not in (*_PASSED_ON, *_COMPARED):
                remedy = rcp.suggest(key, (*_PASSED_ON, *_COMPARED))
                raise _fault(f"{self.path} sets {key}, which rcp does not take", remedy)
        for key, ours in {**_FIXED, "communication_data_type": "fp32"}.items():
            self._require(key, self.values.get(key, ours), "under rcp it", ours)
        for name in ("fp16", "bf16", "optimizer"):
            self._table(name)
        zero = self._table("zero_optimization")
        for key, value in zero.items():
            on_disk = key.startswith("offload_") and self._table(key, zero).get("device") == "nvme"
            if on_disk or (key.startswith(_REFUSED_IN_ZERO) and value not in (False, None, -1)):
                raise _fault(
                    f"{self.path} sets zero_optimization.{key} to {json.dumps(value)}, which rcp"
                    " does not support",
                    'Offload to "cpu".' if on_disk else "Remove it.",
                )

    def _table(self, key: str, parent: dict[str, Any] | None = None) -> dict[str, Any]:
        table = (self.values if parent is None else parent).get(key, {})
        if not isinstance(table, dict):
            raise _fault(f"{self.path}: {key} is not an object", "Correct the JSON there.")
        return table

    def _require(self, key: str, own: Any, recipe_key: str, ours: Any) -> None:
        if not _same(own, ours):
            raise _fault(
                f"{self.path} sets {key} to {json.dumps(own)}, but {recipe_key} is"
                f" {json.dumps(ours)}",
                'Make them agree, or set it to "auto" there.',
            )


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other)
    return bool(one == other)


def _without_auto(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"{max(keys, key=keys.count)} is set twice")
    return {key: value for key, value in pairs if value != "auto"}


def _fault(cause: str, remedy: str) -> rcp.SettingError:
    return rcp.SettingError("config_file", cause, remedy)
