"""accelerate's config file, in rcp's terms. Reading it needs neither accelerate nor torch."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import rcp

T = TypeVar("T")

_ENGINES = {
    "NO": None,
    "MULTI_GPU": None,
    "MULTI_CPU": None,
    "FSDP": "fsdp",
    "DEEPSPEED": "deepspeed",
}
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_KEYS = (
    *("compute_environment", "distributed_type", "mixed_precision", "use_cpu", "debug", "gpu_ids"),
    *("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port"),
    *("rdzv_backend", "same_network", "main_training_function", "enable_cpu_affinity"),
    *("deepspeed_config", "fsdp_config", "dynamo_config", "dynamo_backend", "downcast_bf16"),
    *("num_cpu_threads_per_process", "tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo"),
    *("tpu_env", "tpu_vm", "command_file", "commands", "ipex_config", "fp16"),
)
_UNSUPPORTED = ("megatron_lm_config", "mpirun_config", "fp8_config", "parallelism_config")
_NEUTRAL = (None, False, "none", "auto", "no", "NO")


@dataclass(frozen=True)
class Config:
    path: Path | None
    values: dict[str, Any]

    @classmethod
    def read(cls, chosen: str | None) -> Config:
        path = Path(chosen) if chosen else _default_file()
        if path is None:
            return cls(None, {})
        import yaml

        try:
            # Decoded as accelerate will decode it.
            values = yaml.safe_load(path.read_text("utf-8"))
        except OSError as error:
            raise _fault(f"cannot read {path}: {error.strerror}", "Correct the path.") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise _fault(f"{path}: {error}", "Correct it, and save it as UTF-8.") from None
        if not isinstance(values, dict) or "distributed_type" not in values:
            raise _fault(f"{path} sets no distributed_type", "Write one with `accelerate config`.")
        for key, value in values.items():
            if key in _UNSUPPORTED and value:
                raise _fault(f"{path} sets {key}, which rcp does not support", "Remove it.")
            if key not in (*_KEYS, *_UNSUPPORTED):
                raise _fault(f"{path} has the unknown key {key}", rcp.suggest(str(key), _KEYS))
        return cls(path, values)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise _fault(f"{self.path}: {key} cannot be {value!r}", "Correct it there.")
        return value

    def sized(self, job: rcp.Job, nodes: int) -> rcp.Job:
        """accelerate counts the processes of all machines, and `-n` those of one."""
        total = self.get("num_processes", int)
        if job.processes_given or total in (None, -1):
            return job
        machines = self.get("num_machines", int) or nodes
        if total is None or total < 1 or total % machines:
            raise _fault(
                f"{self.path}: {total} processes do not divide among {machines} machine(s)",
                "Correct num_processes there, or pass -n.",
            )
        return replace(job, processes=total // machines)

    def implied_settings(self) -> dict[str, Any]:
        """rcp does not use `Accelerator`, so its own engine must do what the file asks."""
        if not self.path:
            return {}
        self._choose("compute_environment", {"LOCAL_MACHINE": None}, "LOCAL_MACHINE")
        engine = self._choose("distributed_type", _ENGINES, "NO")
        implied: dict[str, Any] = {"engine.use": engine} if engine else {}
        if self.get("fp16", bool):
            implied["train.precision"] = "fp16"
        elif self.values.get("mixed_precision") is not None:
            implied["train.precision"] = self._choose("mixed_precision", _PRECISIONS, "no")
        if self.get("use_cpu", bool) or self.values["distributed_type"] == "MULTI_CPU":
            implied["engine.device"] = "cpu"
        dynamo = {**self.values, **(self.get("dynamo_config", dict) or {})}.get("dynamo_backend")
        if dynamo not in _NEUTRAL:
            self._refuse_unless("dynamo_backend", dynamo, str(dynamo).upper() == "INDUCTOR")
            implied["engine.compile"] = True
        if engine:
            implied |= self._fsdp() if engine == "fsdp" else self._deepspeed()
        return implied

    def _fsdp(self) -> dict[str, Any]:
        """How to wrap, prefetch and save is the engine's business, and changes no result."""
        table = self.get("fsdp_config", dict) or {}
        own = {str(key).removeprefix("fsdp_"): value for key, value in table.items()}
        self._refuse_unless("fsdp_offload_params", True, not own.get("offload_params"))
        strategy = own.get("sharding_strategy", own.get("reshard_after_forward", True))
        reshards, keeps = strategy in (True, "FULL_SHARD"), strategy in (False, 2, "SHARD_GRAD_OP")
        self._refuse_unless("the sharding strategy", strategy, reshards or keeps)
        recomputes = {"engine.activation_checkpointing": True}
        return {
            "engine.reshard_after_forward": reshards,
            **(recomputes if own.get("activation_checkpointing") else {}),
        }

    def _deepspeed(self) -> dict[str, Any]:
        own = self.get("deepspeed_config", dict) or {}
        for key in ("offload_optimizer_device", "offload_param_device", "gradient_clipping"):
            if own.get(key) not in _NEUTRAL:
                raise _fault(
                    f"{self.path} sets {key}",
                    "Put offloading into a deepspeed_config_file, and clipping into the recipe.",
                )
        steps = own.get("gradient_accumulation_steps", 1)
        self._refuse_unless("gradient_accumulation_steps", steps, steps in (1, "auto"))
        self._refuse_unless(
            "deepspeed_hostfile", own.get("deepspeed_hostfile"), not own.get("deepspeed_hostfile")
        )
        implied = {"engine.zero_stage": own["zero_stage"]} if "zero_stage" in own else {}
        if file := own.get("deepspeed_config_file"):
            implied["engine.config_file"] = os.path.abspath(str(file))
        return implied

    def _choose(self, key: str, options: dict[str, Any], default: str) -> Any:
        value = self.values.get(key, default)
        # YAML reads a bare `no` or `NO` as false.
        name = default if value is False else str(value)
        if name not in options:
            raise _fault(f"{self.path}: {key} is {name}", f"rcp takes: {', '.join(options)}.")
        return options[name]

    def _refuse_unless(self, key: str, value: Any, supported: bool) -> None:
        if not supported:
            raise _fault(
                f"{self.path} sets {key} to {value}, which rcp does not support", "Remove it."
            )


def _default_file() -> Path | None:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(os.environ.get("HF_HOME", os.path.join(cache, "huggingface")))
    path = Path(home, "accelerate", "default_config.yaml")
    return path if os.path.isfile(path) else None


def _fault(cause: str, remedy: str) -> rcp.SettingError:
    return rcp.SettingError("config_file", cause, remedy)
