"""Saving a checkpoint from all processes together."""

from __future__ import annotations

import shutil

from rcp._engine import Engine
from rcp._run.disk import writing
from rcp._run.folder import RunFolder
from rcp._run.state import State


def save(engine: Engine, folder: RunFolder, state: State, keep: int) -> None:
    checkpoints = folder.checkpoints
    aside = checkpoints.aside(state.step)
    try:
        with writing(checkpoints.path(state.step)):
            aside.mkdir(parents=True, exist_ok=True)
            engine.save(aside)
            engine.gather(None)
            if engine.rank == 0:
                if folder.metrics.path.exists():
                    folder.metrics.sync()
                checkpoints.publish(state)
                checkpoints.rotate(keep, state.best_step)
    except BaseException:
        shutil.rmtree(aside, ignore_errors=True)
        raise
    engine.gather(None)
