"""A stage as a `Task` outside training."""

from __future__ import annotations

from pathlib import Path

from rcp._console import Console
from rcp._recipe.resolved import Stage
from rcp._run.stored import StoredRun
from rcp._training.task import Task
from rcp._types import Context


def blank_task(stage: Stage, seed: int, assets: Path) -> Task:
    context = Context(seed, assets, Console().say)
    data = stage["data"].call("build_data", context=context)
    engine = stage["engine"].call("build_engine", precision=stage.train.precision, context=context)
    return Task(stage, data, engine, context)


def stored_task(run: StoredRun) -> Task:
    task = blank_task(run.stage, run.recipe.seed, run.folder.assets)
    task.engine.load_weights(run.paths, ema=True)
    return task
