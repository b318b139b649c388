"""A recipe's stage, changed so that two runs of it can be compared."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, get_args

from rcp import _plugins
from rcp._recipe.resolved import Stage
from rcp._recipe.values import field_types
from rcp._types import Progress
from rcp._units import Interval

_DROPOUT = re.compile(r"dropout|drop_path|pdrop|layerdrop")
_A_YEAR = 3e7


def comparable(stage: Stage) -> Stage:
    """In fp32 on the CPU unless the recipe insists, with nothing left to the clock."""
    train = replace(
        stage.train,
        precision="fp32",
        budget_seconds=stage.train.budget_seconds and _A_YEAR,
        exit_seconds=None,
        stop_when=(),
        best="min valid.loss",
        final_weights="last",
        log_every=Interval(1),
        eval_every=Interval(0),
        save_every=Interval(0),
    )
    # A tracker would publish these trial runs.
    untracked = {kind: one for kind, one in stage.components.items() if kind != "track"}
    stage = replace(stage, train=train, components=untracked)
    if getattr(stage["engine"].settings, "device", None) == "auto":
        stage = _setting(stage, "engine", device="cpu")
    if stage["kernels"].use == "auto":
        stage = using(stage, "kernels", "plain")
    # A check never submits a job to other machines.
    if stage.placement().queued:
        stage = using(stage, "launch", "auto")
    return using(stage, "schedule", "constant") if _reads_clock(stage) else stage


def without_dropout(stage: Stage) -> Stage:
    """Dropout masks may depend on the layout, and nothing else may."""
    hints = field_types(type(stage["model"].settings))
    rates = [k for k, h in hints.items() if _DROPOUT.search(k) and float in (h, *get_args(h))]
    return _setting(stage, "model", **dict.fromkeys(rates, 0.0))


def using(stage: Stage, kind: str, use: str) -> Stage:
    component = replace(stage[kind], use=use, settings=_plugins.component_class(kind, use)())
    return replace(stage, components={**stage.components, kind: component})


def _setting(stage: Stage, kind: str, **values: Any) -> Stage:
    component = replace(stage[kind], settings=replace(stage[kind].settings, **values))
    return replace(stage, components={**stage.components, kind: component})


def _reads_clock(stage: Stage) -> bool:
    def factor(seconds: float) -> float:
        steps, budget = stage.train.max_steps or 1000, stage.train.budget_seconds
        return stage["schedule"].call("schedule", progress=Progress(1, steps, seconds, budget, 1.0))

    return len({factor(share * _A_YEAR) for share in (0, 1e-7, 0.3, 0.99)}) > 1
