"""A stage as a `Task` outside training."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rcp._console import Console
from rcp._engine import Engine
from rcp._errors import InputError
from rcp._recipe.resolved import Stage
from rcp._run.stored import StoredRun, weights_name
from rcp._training.task import Task
from rcp._types import Context, Estimate


def measure(stage: Stage, engine: Engine, context: Context) -> tuple[Mapping[str, float], Estimate]:
    """The sizes of the model and the data, with no memory taken and nothing downloaded."""
    data = stage["data"].call("build_data", context=context)
    ops = stage["kernels"].call(
        "build_ops", device="meta", precision=engine.precision, recorded=None, context=context
    )
    measured = engine.measure(
        lambda: stage["model"].call("build_model", data=data, ops=ops, context=context, fresh=False)
    )
    return measured, data.estimate()


def blank_task(stage: Stage, seed: int, assets: Path) -> Task:
    context = Context(seed, assets, Console().say)
    data = stage["data"].call("build_data", context=context)
    engine = stage["engine"].call("build_engine", precision=stage.train.precision, context=context)
    return Task(stage, data, engine, context)


def stored_task(run: StoredRun) -> Task:
    task = blank_task(run.stage, run.recipe.seed, run.folder.assets)
    task.engine.load_weights(run.paths, ema=True)
    return task


def score(run: StoredRun, task: Task, split: str | None) -> dict[str, Any]:
    """Scores in the form of `result.json`. The split defaults to test, or else valid."""
    if split not in (None, "valid", "test"):
        raise InputError(f"'{split}' is not a split to score", "Choose valid or test.")
    names = [split] if split else ["test", "valid"]
    for name in names:
        if (found := task.data.split(name)) is not None:
            evaluation = task.evaluate(name, found)
            return {
                "profile": run.recipe.profile,
                "checkpoint": weights_name(run.checkpoints),
                **evaluation,
                "metrics": {name: evaluation["metrics"]},
            }
    raise InputError(f"the recipe has no {names[0]} data", f"Pass --set data.{names[0]}=PATH.")
