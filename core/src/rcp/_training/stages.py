"""One process's way through a run: prepare, resume, train each stage, score."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rcp._console import Console
from rcp._engine import Engine
from rcp._errors import InputError
from rcp._recipe.changes import changes
from rcp._recipe.resolved import Recipe, Stage
from rcp._run.checkpoints import Checkpoint, Damaged
from rcp._run.folder import RunFolder
from rcp._run.request import Request
from rcp._run.state import State
from rcp._run.stored import StoredRun, weights_name
from rcp._run.versions import versions
from rcp._training import limits
from rcp._training.loop import Loop
from rcp._training.preparing import describe_split, prepare
from rcp._training.resuming import misfits
from rcp._training.task import Task
from rcp._types import Context, DataSource, Split

# After these changes, the old best score is not comparable with new ones.
_RESETS_BEST = re.compile(r"(stages\.[^.]+\.)?(loss\.|train\.best:|data\.valid: the content)")


class Run:
    def __init__(self, recipe: Recipe, request: Request, console: Console) -> None:
        self.recipe, self.request, self.console = recipe, request, console
        self.folder = RunFolder(request.folder)
        self.context = Context(recipe.seed, self.folder.assets, console.say)
        self.begun = False
        """Whether the folder has been given over to this recipe."""
        self._data: list[tuple[DataSource, dict[str, Split]]] = []

    def prepare(self) -> None:
        """Prepare every stage's data now, so that no fault in it waits for a later stage."""
        if not self._data:
            self._data = [self._prepare(stage) for stage in self.recipe.stages]

    def train(self, engine: Engine, signal: Callable[[], str | None]) -> dict[str, Any]:
        """Returns the content of `result.json`."""
        latest = self.folder.checkpoints.latest(self.console.say) if engine.rank == 0 else None
        latest = engine.gather(latest)[0]
        state = latest.state if latest else State()
        if state.stage >= len(self.recipe.stages):
            raise InputError(
                f"{self.folder} is in stage {state.stage + 1}, which the recipe does not have",
                "Choose another --out.",
            )
        # The first two updates compile kernels and allocate the optimizer's state.
        third = min(state.step + 3, self.request.stop_after or state.step + 3)
        marked_steps = self.request.stop_after, third if self.request.trace else None
        while True:
            stage, (data, splits) = self.recipe.stages[state.stage], self._data[state.stage]
            fresh = not (latest or state.step or stage.train.init_from)
            task = Task(stage, data, engine, self.context, fresh, state.choices)
            peak_lr = self._restore(task, state)
            if not self.begun:
                self._begin(engine, state, misfits(state, stage, splits, peak_lr))
            self._announce(task, state)
            state.choices = task.choices
            state.fingerprints = {name: s.summary.fingerprint for name, s in splits.items()}
            state.total_steps = limits.total_steps(
                stage.train, splits["train"].summary.steps_per_epoch
            )
            state.budget_seconds = stage.train.budget_seconds

            stopped_by = None
            trains = not limits.end_reason(stage.train, state) and not self._is_past_stop(state)
            if trains:
                loop = Loop(
                    task, splits, state, peak_lr, self.folder, self.console, signal, *marked_steps
                )
                stopped_by = loop.run()
            result = self._result(task, state)
            reason = limits.end_reason(stage.train, state)
            if stopped_by:
                return {"status": "interrupted", "signal": stopped_by, **result}
            if reason and stage is self.recipe.stages[-1]:
                scores = self._score(task, state, just_validated=trains)
                return {"status": "finished", "reason": reason, **result, **scores}
            if self._is_past_stop(state):
                return {"status": "stopped", **result}
            state = state.next_stage()

    def _is_past_stop(self, state: State) -> bool:
        return self.request.stop_after is not None and state.step >= self.request.stop_after

    def _prepare(self, stage: Stage) -> tuple[DataSource, dict[str, Split]]:
        data, splits = prepare(stage, self.context)
        prefix = f"stage {stage.name}, " if len(self.recipe.stages) > 1 else ""
        for name, split in splits.items():
            self.console.say(f"{prefix}{name}: {describe_split(split)}")
        return data, splits

    def _restore(self, task: Task, state: State) -> float:
        """Set the weights and the optimizer for `state`. Returns the peak learning rate."""
        engine, train = task.engine, task.stage.train
        saved = self.folder.checkpoints.path(state.step)
        # This shards the model, if it is to be sharded, so each process then reads only its part.
        peak_lr = engine.start_training(
            lambda named: task.stage["optimizer"].call("build_optimizer", parameters=named),
            train.max_grad_norm,
            train.ema_decay,
        )
        if state.stage_step:
            engine.load(saved)
        elif saved.exists():
            engine.load_weights([saved], ema=False)
        elif state.step == 0 and train.init_from:
            origin = StoredRun.open(Path(train.init_from), self.console.say)
            self.console.say(
                f"Starting from {weights_name(origin.checkpoints)} of {origin.folder}."
            )
            engine.load_weights(origin.paths, ema=True)
        return peak_lr

    def _begin(self, engine: Engine, state: State, objections: list[str]) -> None:
        folder = self.folder
        if objections and not self.request.accept_changes:
            raise self.request.refusal(objections)
        self.begun = True
        changed = []
        if engine.rank == 0:
            changed = [*map(str, changes(folder.read_recipe(), self.recipe)), *objections]
            folder.result_file.unlink(missing_ok=True)
            folder.checkpoints.tidy(state.step)
            folder.metrics.rewind(state.step)
            if changed:
                folder.note_changes(state.step, changed)
                folder.write_recipe(self.recipe, folder.recipe_file)
            if state.step:
                self.console.say(f"Resuming {folder} after step {state.step:,}.")
            for change in changed:
                self.console.say(f"  changed: {change}")
        if any(_RESETS_BEST.match(change) for change in engine.gather(changed)[0]):
            state.best_step = state.best_value = state.valid = None

    def _announce(self, task: Task, state: State) -> None:
        recipe, engine = self.recipe, task.engine
        stage = f", stage {task.stage.name}" if len(recipe.stages) > 1 else ""
        ops: dict[str, list[str]] = {}
        for op, kernel in task.choices["kernels"].items():
            ops.setdefault(kernel, []).append(op)
        # The largest group need not be spelt out.
        usual, *others = sorted(ops, key=lambda kernel: -len(ops[kernel])) or ["none"]
        kernels = [usual, *(f"{kernel} for {', '.join(ops[kernel])}" for kernel in others)]
        self.console.say(
            f"{recipe.name} ({recipe.profile}{stage}): {task.parameters:,} parameters,"
            f" {engine.processes} x {engine.describe()['device']}, {engine.precision},"
            f" micro-batches of up to {task.cap.tokens:,} tokens"
        )
        self.console.say(f"kernels: {'; '.join(kernels)}")
        for key, old in state.choices.items():
            if old != task.choices.get(key):
                self.console.say(f"  {key} was {old}; results will differ by rounding and dropout")

    def _result(self, task: Task, state: State) -> dict[str, Any]:
        splits = self._data[state.stage][1]
        return {
            "recipe": self.recipe.name,
            "profile": self.recipe.profile,
            "steps": state.step,
            "epochs": state.epochs,
            "tokens": state.tokens,
            "seconds": state.seconds,
            "skipped_steps": state.skipped_steps,
            "parameters": task.parameters,
            "metrics": {"valid": state.valid["metrics"]} if state.valid else {},
            "checkpoint": self.folder.checkpoints.path(state.step).name,
            "generates": "generate" in task.stage.components,
            "choices": task.choices,
            "environment": dict(task.engine.describe()),
            "versions": versions(self.recipe),
            "data": {name: asdict(split.summary) for name, split in splits.items()},
        }

    def _score(self, task: Task, state: State, just_validated: bool) -> dict[str, Any]:
        """Evaluate the final weights on the validation and test data."""
        train, checkpoints = task.stage.train, self.folder.checkpoints
        latest = Checkpoint(checkpoints.path(state.step), state)
        try:
            chosen = checkpoints.choose(train.final_weights, latest, train.keep_checkpoints)
        except Damaged as fault:
            self.console.say(f"{fault.cause}. Scoring {latest.path.name} instead.")
            chosen = [latest]
        if chosen != [latest]:
            task.engine.load_weights([checkpoint.path for checkpoint in chosen], ema=True)
        scored: dict[str, Any] = {"checkpoint": weights_name(chosen), "metrics": {}}
        scored |= {"scorer": {}, "samples": []}
        for name, split in self._data[state.stage][1].items():
            if name == "train":
                continue
            if name == "valid" and just_validated and state.valid and chosen == [latest]:
                evaluation = state.valid
            else:
                self.console.say(f"Scoring {scored['checkpoint']} on {name} ...")
                evaluation = task.evaluate(name, split)
            scored["metrics"][name] = evaluation["metrics"]
            scored |= {"scorer": evaluation["scorer"], "samples": evaluation["samples"]}
            if task.engine.rank == 0 and (name == "test" or len(chosen) > 1):
                row = {"split": name, "step": state.step, "stage": task.stage.name, "final": True}
                self.folder.metrics.append(
                    {**row, "checkpoint": scored["checkpoint"], **evaluation["metrics"]}
                )
        return scored
