"""Whether a checkpoint still fits the data and the schedule, which only a worker can tell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from rcp._recipe.resolved import Stage
from rcp._run.state import State
from rcp._training import limits
from rcp._types import Split

_POINTS = 200


def misfits(state: State, stage: Stage, splits: Mapping[str, Split], peak_lr: float) -> list[str]:
    """The reasons why going on would not equal an unbroken run of the new recipe."""
    if state.stage_step == 0:
        return []
    found = []
    for name in ("train", "valid"):
        old = state.fingerprints.get(name)
        new = splits[name].summary.fingerprint if name in splits else None
        if old != new:
            found.append(f"data.{name}: the content changed (fingerprint {old} -> {new})")
    total = limits.total_steps(stage.train, splits["train"].summary.steps_per_epoch)
    before = limits.progress(state, peak_lr)
    after = replace(before, total_steps=total, budget_seconds=stage.train.budget_seconds)
    if before != after:
        for point in range(_POINTS + 1):
            step = (state.stage_step - 1) * point // _POINTS
            seconds = state.stage_seconds * point / _POINTS
            old_lr, new_lr = (
                stage["schedule"].call("schedule", progress=replace(p, step=step, seconds=seconds))
                for p in (before, after)
            )
            if old_lr != new_lr:
                found.append(
                    f"the length of the run changes the learning rate of update {step + 1}, which"
                    f" is already done: {old_lr * peak_lr:.6g} -> {new_lr * peak_lr:.6g}"
                )
                break
    return found
