"""The `[train]` table: how long to train, and when to log, evaluate and save."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

from rcp._errors import SettingError, require_range
from rcp._units import (
    Affects,
    Epochs,
    Interval,
    Location,
    Seconds,
    Steps,
    amount,
    operational,
    setting,
)

_BEST = re.compile(r"(min|max) valid\.(\w+)")
_CONDITION = re.compile(r"valid\.(\w+) *(>=|<=|>|<) *(\S+)(?: +after +(\S+))?")


@dataclass(frozen=True)
class Phase:
    """An interval that holds until a fraction of the stage is done."""

    until: float
    every: Interval


@dataclass(frozen=True)
class Condition:
    text: str
    metric: str
    relation: str
    bound: float
    after_seconds: float

    @classmethod
    def parse(cls, text: str) -> Condition:
        if match := _CONDITION.fullmatch(text.strip()):
            bound, after = amount(match[3], "count"), amount(match[4] or 0, "seconds")
            if bound is not None and after is not None:
                return cls(text, match[1], match[2], bound, after)
        raise SettingError(
            "stop_when",
            f"cannot read '{text}'",
            'Write it like "valid.bleu >= 27" or "valid.loss > 2.1 after 12h".',
        )

    def holds(self, value: float, seconds: float) -> bool:
        if math.isnan(value):
            # A diverged loss is over any bound, and waiting will not mend it.
            return self.metric == "loss" and self.relation[0] == ">"
        beyond = value > self.bound if self.relation[0] == ">" else value < self.bound
        reached = beyond or (self.relation.endswith("=") and value == self.bound)
        return reached and seconds >= self.after_seconds


def _if_averaged(train: Train) -> Affects:
    return "scores" if train.final_weights == "average" else "nothing"


def _if_validation_decides(train: Train) -> Affects:
    decides = train.final_weights == "best" or train.stop_when or train.patience
    return "scores" if decides else "nothing"


@dataclass(frozen=True)
class Train:
    """The loop's settings. The first limit that is reached ends the stage."""

    max_steps: Steps | None = setting(None, affects="weights", role="limit")
    """Updates in this stage."""
    max_epochs: Epochs | None = setting(None, affects="weights", role="limit")
    """Passes over the training data in this stage."""
    budget_seconds: Seconds | None = setting(None, affects="weights", role="limit")
    """Time for this stage, evaluation and saving included. Schedules by time span it."""
    exit_seconds: Seconds | None = setting(None, affects="weights", role="limit")
    """Ends the stage at this time without reshaping its schedule."""
    stop_when: str | tuple[str, ...] = setting((), affects="weights", role="limit")
    """Ends the stage at a score: `"valid.bleu >= 27"`, `"valid.loss > 2.1 after 12h"`."""
    patience: int | None = setting(None, affects="weights", role="limit")
    """Ends the stage after this many validations without a new best."""
    init_from: Location | None = setting(None, affects="weights", role="start")
    """A run or checkpoint folder whose weights and tokenizer the run starts from."""
    max_grad_norm: float = 0.0
    """Clips the gradient's global norm; 0 means no clipping."""
    ema_decay: float = 0.0
    """Keeps a moving average of the weights, and evaluates that; 0 means none."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the arithmetic; weights stay fp32. `"auto"` is the fastest safe one here."""
    micro_batch_tokens: Literal["auto"] | int = operational("auto")
    """Caps memory: padded tokens in one forward pass. It never changes an update."""
    log_every: Interval = operational(Interval(100))
    """How often the mean loss since the last row goes into `metrics.jsonl`."""
    eval_every: Interval | tuple[Phase, ...] = setting(
        Interval(0), affects=_if_validation_decides, role="selection"
    )
    """How often to validate; or a timetable such as `[{until = 0.05, every = 100}, ...]`."""
    save_every: Interval = setting(Interval(900, "seconds"), affects=_if_averaged, role="selection")
    """How often to save. A new best, a stop and the end of a stage are always saved."""
    keep_checkpoints: int = setting(2, affects=_if_averaged, role="selection")
    """How many of the latest checkpoints to keep, besides the best and each stage's last."""
    best: str = setting("min valid.loss", affects=_if_validation_decides, role="selection")
    """What makes a checkpoint the best, such as `"max valid.bleu"`."""
    final_weights: Literal["best", "last", "average"] = setting("best", affects="scores")
    """The weights to score and use at the end. `"average"` is the mean of the last ones and of the
    latest that `save_every` saved: `keep_checkpoints` in all."""
    max_skipped_steps: int = operational(30)
    """The run fails after this many updates in a row with a loss or gradient that is not finite."""

    def __post_init__(self) -> None:
        limits = ("max_steps", "max_epochs", "budget_seconds")
        if all(getattr(self, limit) is None for limit in limits):
            raise SettingError(
                "max_steps", "nothing ends the training", f"Set one of: {', '.join(limits)}."
            )
        counts = ("exit_seconds", "micro_batch_tokens", "keep_checkpoints", "max_skipped_steps")
        require_range(self, *limits, *counts, "patience", above=0)
        require_range(self, "max_grad_norm", at_least=0)
        require_range(self, "ema_decay", at_least=0, below=1)
        if not _BEST.fullmatch(self.best):
            raise SettingError(
                "best", f"cannot read '{self.best}'", 'Write "min valid.loss" or "max valid.bleu".'
            )
        if isinstance(self.eval_every, tuple):
            ends = [phase.until for phase in self.eval_every]
            if not ends or ends != sorted(set(ends)) or ends[0] <= 0 or ends[-1] != 1:
                raise SettingError(
                    "eval_every", "the phases do not cover the stage", "Let `until` rise to 1."
                )
        if (self.conditions() or self.patience) and self.eval_every == Interval(0):
            key = "patience" if self.patience else "stop_when"
            raise SettingError(key, "nothing is validated before the end", "Set train.eval_every.")
        if self.final_weights == "average" and self.save_every.unit == "seconds":
            raise SettingError(
                "final_weights",
                "an average of saves by the clock would depend on the hardware",
                'Give train.save_every in updates or epochs, such as "1ep".',
            )

    def conditions(self) -> list[Condition]:
        texts = [self.stop_when] if isinstance(self.stop_when, str) else self.stop_when
        return [Condition.parse(text) for text in texts]

    @property
    def best_metric(self) -> str:
        return self.best.partition(".")[2]

    def is_better(self, value: float, than: float) -> bool:
        return value < than if self.best.startswith("min") else value > than

    def eval_interval(self, fraction: float) -> Interval:
        if isinstance(self.eval_every, Interval):
            return self.eval_every
        return next(
            (p.every for p in self.eval_every if fraction < p.until), self.eval_every[-1].every
        )
