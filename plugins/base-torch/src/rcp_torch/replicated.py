"""The engine for one process and for DDP. `rcp.Engine` documents its methods."""

from __future__ import annotations

import contextlib
import json
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import rcp
from rcp_torch import tensor_files
from rcp_torch.device import device_name, matmul_flops, to_device
from rcp_torch.ema import MovingAverage
from rcp_torch.group import Group
from rcp_torch.loss_scale import LossScale
from rcp_torch.objective import Objective
from rcp_torch.tensor_files import StoredTensors

T = TypeVar("T")


class ReplicatedEngine:
    def __init__(self, group: Group, precision: str) -> None:
        self._group = group
        self.rank, self.processes = group.rank, group.processes
        self.device, self.precision = group.device.type, precision

    def describe(self) -> Mapping[str, str]:
        cuda = {"cuda": str(torch.version.cuda)} if self.device == "cuda" else {}
        return {"device": device_name(self._group.device), "torch": str(torch.__version__), **cuda}

    def add(self, values: Sequence[float]) -> list[float]:
        return self._group.add(values)

    def gather(self, value: T) -> list[T]:
        return self._group.gather(value)

    def seed(self, seed: int) -> None:
        # The CPU generator keeps only the low 32 bits.
        torch.default_generator.manual_seed(seed)
        if self.device == "cuda":
            torch.cuda.manual_seed(seed)

    def measure(self, build_model: Callable[[], Any]) -> Mapping[str, float]:
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in build_model().parameters())
        flops = matmul_flops(self._group.device, self.precision)
        return {"parameters": parameters, "flops_per_second": flops}

    def adopt(self, model: nn.Module, loss: Callable[[Any, Any], rcp.Loss]) -> int:
        for stale in ("_optimizer", "_wrapped"):
            self.__dict__.pop(stale, None)
        self._model = model.to(self._group.device).train()
        self._objective = Objective(model, loss, self.device, self.precision)
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._ema: MovingAverage | None = None
        return sum(parameter.numel() for parameter in model.parameters())

    def start_training(
        self,
        build_optimizer: Callable[[Mapping[str, Any]], Any],
        max_grad_norm: float,
        ema_decay: float,
    ) -> float:
        self._wrapped: nn.Module = self._objective
        self._buckets_settled = self.processes == 1
        if self.processes > 1:
            self._wrapped = DistributedDataParallel(self._objective, gradient_as_bucket_view=True)
        self._optimizer: torch.optim.Optimizer = build_optimizer(self._parameters)
        self._peak_lrs = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._max_grad_norm = max_grad_norm
        self._scale = LossScale() if self.precision == "fp16" else None
        self._ema = MovingAverage(self._parameters, ema_decay) if ema_decay else None
        return self._peak_lrs[0]

    def micro_batch_tokens(self) -> int:
        parameters = sum(parameter.numel() for parameter in self._model.parameters())
        if self.device == "cpu":
            return 4096 if parameters < 1e8 else 2048
        # A Transformer's activations take about parameters / 200 bytes a token in mixed precision.
        spare = torch.cuda.get_device_properties(self._group.device).total_memory - 20 * parameters
        token_bytes = max(parameters / 200, 1e5) * (2 if self.precision == "fp32" else 1)
        return max(512, int(spare / 2 / token_bytes) // 512 * 512)

    def update(self, batches: Sequence[Any], weight: float, lr_factor: float) -> rcp.Update:
        if not self._buckets_settled:
            self._settle_buckets(batches[0])
        scale = self._scale.value if self._scale else 1.0
        # DDP divides the added gradients by the number of processes.
        self._backward(batches, weight * scale * self.processes)
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients)) / scale
        totals = self._objective.take_totals(self._group)
        skipped = self._fault(totals.loss, norm)
        if not skipped:
            clip = min(1.0, self._max_grad_norm / (norm + 1e-6)) if self._max_grad_norm else 1.0
            self._step(gradients, clip / scale, lr_factor)
        self._model.zero_grad()
        return rcp.Update(totals, norm, skipped)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        weights = self._ema.swapped_in() if self._ema else contextlib.nullcontext()
        self._model.eval()
        try:
            with weights, torch.no_grad(), self._objective.autocast():
                yield self._model
        finally:
            self._model.train()

    def totals(self, batches: Sequence[Any], counted: bool) -> rcp.Totals:
        for batch in batches:
            self._objective(to_device(batch, self._group.device), counted)
        return self._objective.take_totals(self._group)

    def save(self, folder: Path) -> None:
        if self.rank > 0:
            return
        weights = tensor_files.distinct_state(self._model)
        tensor_files.write_tensors(folder / "model.safetensors", weights)
        if not hasattr(self, "_optimizer"):
            return
        tensors, values = tensor_files.optimizer_state(self._optimizer, self._parameters)
        tensor_files.write_tensors(folder / "optimizer.safetensors", tensors)
        if self._ema:
            tensor_files.write_tensors(folder / "ema.safetensors", self._ema.tensors)
        state = {
            "optimizer": type(self._optimizer).__name__,
            "optimizer_values": values,
            "loss_scale": self._scale and asdict(self._scale),
            "ema_updates": self._ema and self._ema.updates,
        }
        (folder / "engine.json").write_text(json.dumps(state, indent=2) + "\n")

    def load(self, folder: Path) -> None:
        self.set_weights(StoredTensors(folder, "model"), str(folder))
        state = json.loads((folder / "engine.json").read_bytes())
        flat = ChainMap(state["optimizer_values"], StoredTensors(folder, "optimizer"))  # type: ignore[arg-type]
        if state["optimizer"] != (current := type(self._optimizer).__name__):
            raise rcp.InputError(
                f"{folder} holds the state of {state['optimizer']}, which {current} cannot use",
                "Start a new run from these weights with train.init_from.",
            )
        tensor_files.restore_optimizer(self._optimizer, self._parameters, flat)
        if self._scale and state["loss_scale"]:
            self._scale = LossScale(**state["loss_scale"])
        if self._ema and state["ema_updates"]:
            tensor_files.copy_mean(self._ema.tensors, [StoredTensors(folder, "ema")], str(folder))
            self._ema.updates = state["ema_updates"]

    def load_weights(self, folders: Sequence[Path], ema: bool) -> None:
        stems = ("ema", "model") if ema else ("model",)
        sources = [ChainMap(*(StoredTensors(f, stem) for stem in stems)) for f in folders]  # type: ignore[arg-type]
        tensor_files.copy_mean(tensor_files.distinct_state(self._model), sources, str(folders[-1]))
        self._ema = None

    def set_weights(self, weights: Mapping[str, Any], source: str) -> None:
        tensor_files.copy_mean(tensor_files.distinct_state(self._model), [weights], source)

    def close(self) -> None:
        self._group.close()

    def _backward(self, batches: Sequence[Any], weight: float) -> None:
        for number, batch in enumerate(batches, 1):
            with contextlib.ExitStack() as stack:
                if isinstance(self._wrapped, DistributedDataParallel) and number < len(batches):
                    stack.enter_context(self._wrapped.no_sync())
                loss = self._wrapped(to_device(batch, self._group.device), weight > 0)
                (loss * weight).backward()

    def _settle_buckets(self, batch: Any) -> None:
        """DDP regroups gradients after its first pass, which changes the order of additions.

        Spending that pass here keeps the first update after a resume bit-exact.
        """
        buffers = [buffer.clone() for buffer in self._model.buffers()]
        with torch.random.fork_rng([self._group.device] if self.device == "cuda" else []):
            self._backward([batch], 0.0)
        for buffer, before in zip(self._model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        self._model.zero_grad()
        self._buckets_settled = True

    def _fault(self, loss: float, norm: float) -> str:
        if not math.isfinite(loss):
            return f"the loss is {loss}"
        if math.isfinite(norm):
            return ""
        if not self._scale:
            return f"the gradient's norm is {norm}"
        self._scale.overflowed()
        return f"the fp16 gradient overflowed, and the loss scale is now {self._scale.value:g}"

    def _step(self, gradients: list[Tensor], factor: float, lr_factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak * lr_factor
        self._optimizer.step()
        if self._ema:
            self._ema.update()
        if self._scale:
            self._scale.succeeded()
