"""The hooks, by the recipe table whose component implements them.

An implementation takes any subset of a hook's arguments, by name.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from rcp._engine import Engine
    from rcp._types import Context, DataSource, Imported, Loss, Placement, Progress, Scores

hookimpl = pluggy.HookimplMarker("rcp")
_required = pluggy.HookspecMarker("rcp")(firstresult=True)
_of_every_addon = pluggy.HookspecMarker("rcp")
_OPTIONAL: set[str] = set()


def _optional(spec: Callable[..., Any]) -> Callable[..., Any]:
    _OPTIONAL.add(spec.__name__)
    return _required(spec)


class _AnyHooks:
    @_optional
    def check_inputs(self) -> None:
        """Raise `SettingError` if a file or tool is missing. Quick, offline and without torch."""


class _DataHooks(_AnyHooks):
    @_required
    def build_data(self, context: Context) -> DataSource:
        """The data source. Leave downloading and preparing to its `split`."""


class _ModelHooks(_AnyHooks):
    @_required
    def build_model(self, data: Any, ops: Any, context: Context, fresh: bool) -> Any:
        """A `torch.nn.Module`. A parameter that gets no gradient must not require one.

        Unless `fresh`, its weights will be overwritten or only counted: skip pretrained ones.
        """

    @_optional
    def keep_assets(self, context: Context) -> None:
        """Before data is prepared, put what the model brings (a tokenizer) into the assets."""

    @_optional
    def import_checkpoint(self, path: Path, context: Context) -> Imported:
        """Read another project's checkpoint. Put its tokenizer into `context.assets`."""

    @_optional
    def export(self, model: Any, data: Any, format: str | None, folder: Path, decoding: Any) -> str:
        """Write the model into the empty `folder`, and check it. Returns a line that says so.

        `decoding` is the `[generate]` component, or None.
        """


class _LossHooks(_AnyHooks):
    @_required
    def loss(self, model: Any, batch: Any, progress: Progress) -> Loss:
        """The summed loss of a batch on the device. `model.training` tells the mode.

        `progress` is as the schedule gets it; in evaluation, it is that of the checkpoint.
        """

    @_required
    def loss_count(self, batch: Any) -> int:
        """The batch's share of the divisor, usually its targets. The batch is on the host."""

    @_optional
    def target_tokens(self, batch: Any) -> int:
        """The batch's targets, for throughput, where `loss_count` counts something else."""


class _OptimizerHooks(_AnyHooks):
    @_required
    def build_optimizer(self, parameters: Mapping[str, Any]) -> Any:
        """A `torch.optim.Optimizer` for the named parameters, set to the peak learning rate."""


class _ScheduleHooks(_AnyHooks):
    @_required
    def schedule(self, progress: Progress) -> float:
        """The factor on the peak learning rate: a pure function of `progress`."""


class _GenerateHooks(_AnyHooks):
    @_required
    def generate(
        self,
        model: Any,
        data: Any,
        prompts: Sequence[str],
        seeds: Sequence[int],
        watch: Callable[[Sequence[str]], None] | None,
        context: Context,
        nbest: int,
        ensemble: Sequence[Any],
    ) -> Sequence[str]:
        """One text for each prompt. A prompt's random draws come from its own seed.

        A sampler may call `watch` with unfinished texts, which `rcp generate --watch` shows.
        One that takes `nbest` gives `rcp.Output`s. `ensemble` is the model and any others whose
        probabilities are to be averaged with its own.
        """


class _EvaluateHooks(_AnyHooks):
    @_required
    def evaluate(
        self,
        model: Any,
        data: Any,
        split: str,
        metrics: Mapping[str, float],
        generate: Callable[[Sequence[str]], list[str]],
    ) -> Scores:
        """Scores beyond the loss and its `metrics`.

        Every process calls this. `generate` shares the prompts among them, runs the recipe's
        `[generate]` component, and gives each process all the texts. Prompts and texts pass
        through as they are, so a subclass of `str` can carry more from one hook to the other.
        """


class _KernelsHooks(_AnyHooks):
    @_required
    def build_ops(
        self,
        device: str,
        precision: str,
        recorded: Mapping[str, str] | None,
        is_deterministic: bool,
        context: Context,
    ) -> Any:
        """The ops table, whose `choices` name each op's kernel.

        `recorded` holds the choices that a resumed run made before on this kind of device.
        If `is_deterministic`, the choice must not depend on timing.
        `device` is `"meta"` when the model is only measured, and no op will be called.
        """

    @_optional
    def offer_ops(
        self,
        ops: Any,
        device: str,
        precision: str,
        recorded: Mapping[str, str] | None,
        is_deterministic: bool,
        context: Context,
    ) -> Any:
        """For `use = "auto"`: `ops`, overlaid with the kernels that are known to work here."""


class _EngineHooks(_AnyHooks):
    @_required
    def build_engine(self, precision: str, context: Context) -> Engine:
        """Provisional. Join the processes named by `RANK` and `WORLD_SIZE`, if those are set."""


class _LaunchHooks(_AnyHooks):
    @_required
    def launch(self, job: Any) -> int:
        """Start the job's processes. Returns their exit status."""

    @_optional
    def placement(self) -> Placement:
        """For a launcher that submits to a queue, or is run on each of several nodes."""

    @_optional
    def implied_settings(self) -> Mapping[str, Any]:
        """What the tool's own configuration file asks of `train.precision` and `engine.*`.

        It fills in what the recipe leaves open; a contradiction is an error.
        """


class _TrackHooks(_AnyHooks):
    @_required
    def track(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        step: int,
        rows: Iterator[Mapping[str, Any]],
    ) -> None:
        """Follow a run, in a thread of its first process. An error here is only a warning.

        The run goes on after `step`, which is 0 for a new one. `rows` gives every row of
        `metrics.jsonl`: first those kept from before, then each new one, until training stops.
        `settings` is the resolved recipe. Import and set up before asking for the first row.
        """


class _AddonHooks(_AnyHooks):
    """All are optional. Add-ons are called in the recipe's order: the first wraps the others."""

    @_of_every_addon
    def adapt_model(self, model: Any, data: Any, context: Context) -> None:
        """Change the model in place, on the host, once its starting weights are loaded."""

    @_of_every_addon
    def merge_model(self, model: Any) -> None:
        """Fold what `adapt_model` added into the model's own modules, keeping its outputs."""

    @_required
    def loss(self, model: Any, batch: Any, progress: Progress, data: Any, context: Context) -> Loss:
        """A wrapper: `loss = yield`, and return another. Evaluation takes only its metrics."""

    @_of_every_addon
    def adapt_groups(self, groups: Mapping[str, dict[str, Any]], model: Any) -> None:
        """Edit each trained parameter's optimizer options. A `"name"` labels it in the log."""

    @_of_every_addon
    def watch_update(
        self, gradients: Mapping[str, Any], parameters: Mapping[str, Any], progress: Progress
    ) -> Mapping[str, float]:
        """Metrics for the log, from whole tensors by name, before clipping and the step."""

    @_required
    def export(self, model: Any, data: Any, format: str | None, folder: Path) -> str | None:
        """Like the model's hook, for a format of the add-on's own. None passes on any other."""


SPECS: dict[str, type] = {
    "model": _ModelHooks,
    "data": _DataHooks,
    "loss": _LossHooks,
    "optimizer": _OptimizerHooks,
    "schedule": _ScheduleHooks,
    "generate": _GenerateHooks,
    "evaluate": _EvaluateHooks,
    "kernels": _KernelsHooks,
    "engine": _EngineHooks,
    "launch": _LaunchHooks,
    "track": _TrackHooks,
    "addon": _AddonHooks,
}


def hook_names(kind: str) -> list[str]:
    return [name for name in dir(SPECS[kind]) if not name.startswith("_")]


def required_hooks(kind: str) -> list[str]:
    return [name for name in hook_names(kind) if name not in _OPTIONAL and kind != "addon"]
