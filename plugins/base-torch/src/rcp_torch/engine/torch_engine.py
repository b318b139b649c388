"""The engine behind DDP, FSDP2 and ZeRO. `rcp.Engine` documents its methods."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

import rcp
from rcp_torch import tensor_files
from rcp_torch.device import cpu_has, device_name, matmul_flops, to_device
from rcp_torch.engine import adapting, memory
from rcp_torch.engine.blocks import TrainingForwards
from rcp_torch.engine.group import Group
from rcp_torch.engine.in_order import InOrder, virtual_ranks
from rcp_torch.engine.layout import Setup, Sharding
from rcp_torch.engine.objective import Objective
from rcp_torch.engine.replicated import Replicated
from rcp_torch.engine.shards import Lazy, TensorOrShard, on_host, whole
from rcp_torch.engine.skeleton import Skeleton, SkipInit
from rcp_torch.engine.tracing import tracing
from rcp_torch.engine.training import Training
from rcp_torch.engine.whole import sharded_layout
from rcp_torch.tensor_files import StoredTensors

if TYPE_CHECKING:
    from rcp_torch.engine import EngineSettings

T = TypeVar("T")


class TorchEngine:
    """A model is sharded only once it trains, so using one needs no special engine or library."""

    def __init__(
        self, settings: EngineSettings, group: Group, precision: str, sharding: Sharding | None
    ) -> None:
        self._settings, self._group, self._sharding = settings, group, sharding
        self.rank, self.processes = group.rank, group.processes
        self.device, self.precision = group.device.type, precision
        self.virtual_processes, self.virtual_ranks = self.processes, range(self.rank, self.rank + 1)
        self.is_deterministic, self._usual_threads = False, torch.get_num_threads()
        self._guard = memory.OomGuard(group)
        self._training: Training | None = None
        self._skeleton: Skeleton | None = None
        """Set while the model is sharded."""
        self._frozen_by_addons: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()

    def make_deterministic(self) -> None:
        if (settings := self._settings).deterministic is not True:
            return
        if self._sharding:
            raise rcp.InputError(
                "a sharded engine adds gradients in an order that depends on the processes, so it"
                " cannot keep to engine.deterministic",
                'Use engine.use = "ddp". Or, for exact resuming on one layout alone, set'
                ' engine.deterministic = "resume".',
            )
        self.virtual_processes = settings.virtual_processes or (4 if self.device == "cpu" else 8)
        self.virtual_ranks = virtual_ranks(self.rank, self.processes, self.virtual_processes)
        self.is_deterministic = True
        torch.set_num_threads(settings.threads)

    def describe(self) -> Mapping[str, str]:
        cuda = {"cuda": str(torch.version.cuda)} if self.device == "cuda" else {}
        is_emulated = self.device == "cpu" and not cpu_has(self.precision)
        more = {"emulated": self.precision} if is_emulated else cuda
        return {"device": device_name(self._group.device), "torch": str(torch.__version__), **more}

    def all_reduce(self, values: Sequence[float]) -> list[float]:
        return self._group.all_reduce(values)

    def gather(self, value: T) -> list[T]:
        return self._group.gather(value)

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._group.main_process_first()

    def seed(self, seed: int) -> None:
        # The CPU generator keeps only the low 32 bits.
        torch.default_generator.manual_seed(seed)
        if self.device != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def measure(self, build_model: Callable[[], Any]) -> Mapping[str, float]:
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in build_model().parameters())
        flops = matmul_flops(self._group.device, self.precision)
        return {"parameters": parameters, "flops_per_second": flops}

    @contextlib.contextmanager
    def building(self, fresh: bool) -> Iterator[None]:
        self._stop_training()
        # Pages that are never written take no memory, so such a model may exceed the host's.
        with SkipInit() if self._sharding and not fresh else memory.within_memory():
            yield

    def adapt(
        self, model: nn.Module, change: Callable[[], object], weights: Any = None, source: str = ""
    ) -> list[str]:
        # A parameter that the model froze itself may still be changed by it, as an average is.
        trained = {id(p): p for p in model.parameters() if p.requires_grad}
        notes = adapting.adapt(model, change, weights, source)
        self._frozen_by_addons[model] = {
            name for name, p in model.named_parameters() if id(p) in trained and not p.requires_grad
        }
        return notes

    def helper(self, build_model: Callable[[], Any]) -> nn.Module:
        with torch.random.fork_rng([self._group.device] if self.device == "cuda" else []):
            return build_model().to(self._group.device).eval().requires_grad_(False)

    def adopt(self, model: nn.Module, loss: Callable[[Any, Any], rcp.Loss]) -> int:
        self._stop_training()
        self._frozen = self._frozen_by_addons.get(model, set())
        self._frozen_folder: Path | None = None
        self._wrap = partial(Objective, loss=loss, device=self.device, precision=self.precision)
        self._model = (model if self._sharding else model.to(self._group.device)).train()
        self._names = list(tensor_files.distinct_state(model))
        self._size = sum(parameter.numel() for parameter in model.parameters())
        return self._size

    def start_training(
        self,
        build_optimizer: Callable[[Mapping[str, Any]], Any],
        max_grad_norm: float,
        ema_decay: float,
        adapt_groups: Callable[..., object] | None = None,
    ) -> float:
        regrouping = adapting.Regrouping(build_optimizer, adapt_groups, self.precision)
        self._start = partial(self._lay_out, regrouping, max_grad_norm, ema_decay)
        self._start()
        return regrouping.peak_lr

    def micro_batch_tokens(self) -> int:
        whole = self._sharding.whole_copies if self._sharding else 4
        copies = whole + (4 - whole) / self.processes + 0.5
        recomputes = self._settings.activation_checkpointing
        guess = memory.first_guess(
            self._group.device, self._size, copies, self.precision, recomputes
        )
        return min(self.gather(guess))

    def update(
        self,
        batches: Sequence[Any],
        weight: float,
        lr_factor: float,
        recover: bool = False,
        watch: Callable[..., Mapping[str, float]] | None = None,
        ranks: Sequence[int] = (),
        seed_of: Callable[[int], int] = int,
    ) -> rcp.Update:
        if self.is_deterministic:
            self._backward_in_order(list(zip(ranks, batches, strict=False)), weight, seed_of)
        elif not self._backward(self._in_step(batches, weight, bool(self._skeleton)), recover):
            self._recover()
            raise MemoryError
        assert self._training
        layout, scale, watched = self._training.layout, self._training.scale, {}
        if watch:
            gradients = Lazy(self._trained, lambda name: layout.gradient(name) / scale)
            weights = Lazy(layout.parameters, lambda n: whole(layout.parameters[n], self._group))
            with torch.no_grad():
                watched = dict(watch(gradients=gradients, parameters=weights))
        try:
            if isinstance(layout, Replicated):
                layout.fetch()
            totals = self._objective.take_totals(self._group, self.is_deterministic)
            return self._training.step(totals, lr_factor, watched)
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            raise rcp.RunError(
                f"out of memory in the optimizer step: {error}",
                "Shard its state over more processes, with --set engine.use=fsdp.",
            ) from error

    @contextlib.contextmanager
    def evaluating(self, alone: bool = True) -> Iterator[nn.Module]:
        training, device = self._training, self._group.device
        self._by_block = bool(self._skeleton) and not alone
        with contextlib.ExitStack() as stack:
            if self._skeleton and training:
                weights = {**training.layout.parameters, **training.averages()}
                guard = self._guard if self._by_block else None
                model = stack.enter_context(
                    self._skeleton.filled(self._model, weights, device, guard)
                )
            else:
                model = self._model.to(device)
                if training and training.ema and training.ema.updates:
                    stack.enter_context(training.ema.swapped_in())
            stack.callback(model.train, bool(training))
            self._evaluated = self._wrap(model.eval(), keep_casts=not self._by_block)
            with torch.no_grad(), self._evaluated.autocast():
                yield model

    def totals(
        self,
        batches: Sequence[Any],
        counted: bool,
        recover: bool = False,
        ranks: Sequence[int] = (),
    ) -> rcp.Totals:
        weighted = self._in_step(batches, counted, self._by_block)

        def passes() -> None:
            for number, (batch, weight) in enumerate(weighted):
                self._evaluated(to_device(batch, self._group.device), weight > 0)
                if (
                    self.is_deterministic
                    and ranks[number:]
                    and ranks[number] not in ranks[number + 1 :]
                ):
                    self._evaluated.end_rank()

        if not self._guard.survives(passes, recover, lambda: None):
            self._evaluated.forget_totals()
            raise MemoryError
        return self._evaluated.take_totals(self._group, self.is_deterministic)

    def save(self, folder: Path) -> None:
        def write(folder: Path, stem: str, tensors: Mapping[str, Any]) -> None:
            if self._skeleton:
                tensor_files.write_shards(folder, stem, tensors, self._group)
            elif self.rank == 0:
                tensor_files.write_tensors(folder / f"{stem}.safetensors", tensors)

        weights = dict(self._weights())
        if self._training and self._frozen:
            frozen = {name: weights.pop(name) for name in self._frozen}
            if not self._frozen_folder:
                (aside := folder.with_name(".frozen.partial")).mkdir(exist_ok=True)
                write(aside, "model", frozen)
                self.gather(None)
                named = tensor_files.name_by_content(aside) if self.rank == 0 else None
                self._frozen_folder = self.gather(named)[0]
            if self.rank == 0 and self._frozen_folder:
                (folder / tensor_files.FROZEN).write_text(self._frozen_folder.name)
        write(folder, "model", weights)
        if self._training:
            self._training.save(folder, partial(write, folder), self.rank == 0)

    def load(self, folder: Path) -> None:
        assert self._training
        self.set_weights(self.read_weights([folder], ema=False), str(folder))
        self._training.load(folder)
        shared = tensor_files.frozen_folder(folder)
        if shared and set(StoredTensors(shared, "model")) == self._frozen:
            self._frozen_folder = shared

    def read_weights(self, folders: Sequence[Path], ema: bool) -> Mapping[str, Any]:
        return tensor_files.read_weights(folders, ema)

    def set_weights(self, weights: Mapping[str, Any], source: str) -> None:
        tensor_files.assign(self._weights(), weights, source)
        if self._training:
            self._training.layout.parameters_changed()
            if self._training.ema:
                self._training.ema.updates = 0

    def sha256(self, weights: Mapping[str, Any]) -> str:
        return tensor_files.sha256(weights)

    def tracing(self, file: Path) -> contextlib.AbstractContextManager[None]:
        return tracing(file, self.device)

    def close(self) -> None:
        if self._training:
            self._training.layout.close()
        self._group.close()
        if self.is_deterministic:
            torch.set_num_threads(self._usual_threads)

    def _lay_out(self, build_optimizer: Any, max_grad_norm: float, ema_decay: float) -> Training:
        model, settings = self._model, self._settings
        self._trained = dict.fromkeys(n for n, p in model.named_parameters() if p.requires_grad)
        self._objective = self._wrap(model, keep_casts=not self._sharding)
        if self._sharding:
            self._skeleton = Skeleton(model)
            for buffer in model.buffers():
                buffer.data = buffer.to(self._group.device)
        setup = Setup(
            self._objective,
            self._group,
            self._guard,
            build_optimizer,
            max_grad_norm,
            self.precision,
        )
        if self._sharding:
            layout = sharded_layout(self._sharding.build, setup)
        else:
            layout = (
                InOrder(setup, self.virtual_processes)
                if self.is_deterministic
                else Replicated(setup)
            )
        self._forwards = TrainingForwards(
            model, settings.activation_checkpointing, settings.compile
        )
        shards = self.processes if self._sharding else 1
        self._training = Training(layout, set(self._trained), ema_decay, self.precision, shards)
        return self._training

    def _stop_training(self) -> None:
        if self._training:
            self._training.layout.close()
            del self._objective, self._forwards, self._model
            self._training = self._skeleton = None
            vars(self).pop("_evaluated", None)
            if self._sharding:
                gc.collect()  # A sharded model's hooks refer to it.

    def _in_step(
        self, batches: Sequence[Any], weight: float, even: bool
    ) -> list[tuple[Any, float]]:
        """Where each pass has collectives, all processes must make as many, if for nothing."""
        most = int(self._group.all_gather_floats([len(batches)]).max()) if even else len(batches)
        return [(b, weight) for b in batches] + [(batches[-1], 0.0)] * (most - len(batches))

    def _backward(self, weighted: Sequence[tuple[Any, float]], recover: bool) -> bool:
        assert self._training
        layout, scale = self._training.layout, self._training.scale

        def passes() -> None:
            for number, (batch, weight) in enumerate(weighted, 1):
                last = number == len(weighted)
                layout.backward(to_device(batch, self._group.device), weight, scale, last)

        whole = layout.passes.running if isinstance(layout, Replicated) else contextlib.nullcontext
        with self._forwards.applied(), whole():
            return self._guard.survives(passes, recover, layout.abandon)

    def _backward_in_order(
        self, ranked: Sequence[tuple[int, Any]], weight: float, seed_of: Callable[[int], int]
    ) -> None:
        assert self._training
        layout, scale = cast(InOrder, self._training.layout), self._training.scale

        def passes(rank: int) -> None:
            self.seed(seed_of(rank))
            for batch in (batch for owner, batch in ranked if owner == rank):
                layout.backward(to_device(batch, self._group.device), weight, scale, False)
            self._objective.end_rank()

        with self._forwards.applied(), layout.passes.running():
            layout.add_up(passes)
        self.seed(seed_of(-1))  # For an optimizer that draws numbers.

    def _recover(self) -> None:
        """Go back to the state before an update whose passes were broken off."""
        assert self._training
        self._objective.forget_totals()
        if isinstance(self._training.layout, Replicated):
            self._training.layout.restart()
            return
        # FSDP and ZeRO cannot be trusted after half a pass: move the shards to a new model.
        assert self._skeleton
        values, tensors, averages = self._training.state()
        weights, tensors, averages = map(on_host, (self._weights(), tensors, averages))
        model = self._skeleton.blank(self._model)
        self._stop_training()
        self._model = model
        training = self._start()
        self.set_weights(weights, "the model")
        training.restore(values, tensors, averages, "the model")

    def _weights(self) -> Mapping[str, TensorOrShard]:
        if not (self._skeleton and self._training):
            return tensor_files.distinct_state(self._model)
        held = {**dict(self._model.named_buffers()), **self._training.layout.parameters}
        return {name: held[name] for name in self._names}
