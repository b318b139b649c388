"""When a stage ends, and what falls due on the way. All are functions of the saved state."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rcp._errors import InputError, suggest
from rcp._recipe.resolved import Component
from rcp._recipe.train import Train
from rcp._run.state import State
from rcp._types import Progress
from rcp._units import Interval


def total_steps(train: Train, steps_per_epoch: int | None) -> int | None:
    limits = [train.max_steps] if train.max_steps else []
    if train.max_epochs and steps_per_epoch:
        limits.append(max(1, math.ceil(train.max_epochs * steps_per_epoch - 1e-9)))
    return min(limits, default=None)


def progress(state: State, peak_lr: float) -> Progress:
    return Progress(
        state.stage_step, state.total_steps, state.stage_seconds, state.budget_seconds, peak_lr
    )


def last_factor_in_warmup(schedule: Component, at: Progress) -> float | None:
    """The share of the peak rate at the last update, if the rate is then still on its way up."""
    if not at.total_steps or at.total_steps < 2:
        return None
    before, last = (
        schedule.call("schedule", progress=replace(at, step=at.total_steps - n)) for n in (2, 1)
    )
    return float(last) if before < last < 1 else None


def end_reason(train: Train, state: State) -> str | None:
    if train.max_steps and state.stage_step >= train.max_steps:
        return "max_steps"
    if train.max_epochs and state.epochs >= train.max_epochs - 1e-9:
        return "max_epochs"
    for key in ("budget_seconds", "exit_seconds"):
        if state.stage_seconds >= (getattr(train, key) or math.inf):
            return key
    for condition in train.conditions() if state.valid else ():
        if condition.holds(valid_metric(state, condition.metric), state.stage_seconds):
            return condition.text
    return None


def valid_metric(state: State, name: str) -> float:
    metrics = state.valid["metrics"] if state.valid else {}
    if name not in metrics:
        raise InputError(
            f"train.best or train.stop_when names valid.{name}, which is not measured",
            suggest(name, metrics),
        )
    return float(metrics[name])


def fraction_done(train: Train, state: State) -> float:
    spans = (
        (state.stage_step, state.total_steps),
        (state.epochs, train.max_epochs),
        (state.stage_seconds, train.budget_seconds),
    )
    return min(1.0, max((done / whole for done, whole in spans if whole), default=0.0))


@dataclass(frozen=True)
class Moment:
    """A point in a stage, in every unit that an interval can have."""

    steps: int
    epochs: float
    seconds: float

    @classmethod
    def of(cls, state: State) -> Moment:
        return cls(state.stage_step, state.epochs, state.stage_seconds)

    def is_due(self, interval: Interval, since: Moment) -> bool:
        return interval.crossed(getattr(since, interval.unit), getattr(self, interval.unit))
