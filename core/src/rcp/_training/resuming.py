"""Whether a checkpoint still fits the data and the schedule, which only a worker can tell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rcp._recipe.changes import judging
from rcp._recipe.resolved import Stage
from rcp._run.state import State
from rcp._training import limits
from rcp._types import Split

_POINTS = 200


def misfits(
    state: State, stage: Stage, splits: Mapping[str, Split], peak_lr: float
) -> Iterator[str]:
    """The reasons why going on would not equal an unbroken run of the new recipe."""
    if state.stage_step == 0:
        return
    for name in ("train", "valid"):
        old = state.fingerprints.get(name)
        new = splits[name].summary.fingerprint if name in splits else None
        if old != new:
            yield f"data.{name}: the content changed (fingerprint {old} -> {new})"
    total = limits.total_steps(stage.train, splits["train"].summary.steps_per_epoch)
    before = limits.progress(state, peak_lr)
    after = replace(before, total_steps=total, budget_seconds=stage.train.budget_seconds)
    if before == after:
        return
    if total and total < state.stage_step:
        yield f"it would end after {total:,} updates, and {state.stage_step:,} are done"
        return
    for point in range(_POINTS + 1):
        step = (state.stage_step - 1) * point // _POINTS
        seconds = state.stage_seconds * point / _POINTS
        old_lr, new_lr = (
            stage["schedule"].call("schedule", progress=replace(p, step=step, seconds=seconds))
            for p in (before, after)
        )
        if old_lr != new_lr:
            yield (
                f"the length of the run changes the learning rate of update {step + 1}, which"
                f" is already done: {old_lr * peak_lr:.6g} -> {new_lr * peak_lr:.6g}"
            )
            return


def note_judge(state: State, stage: Stage, splits: Mapping[str, Split]) -> bool:
    """Record what decides the best checkpoint. Returns whether earlier scores are out of date.

    If they are, a validation of the latest weights falls due again.
    """
    old, new = state.judged_by, judging(stage)
    new["data.valid"] = splits["valid"].summary.fingerprint if "valid" in splits else ""
    state.judged_by = new
    # A setting that only one side has came with another `use`, or with another release.
    if all(old[key] == new[key] for key in old.keys() & new.keys()):
        return False
    state.validation_due = "valid" in splits and (state.validation_due or state.valid is not None)
    state.valid = None
    return True
