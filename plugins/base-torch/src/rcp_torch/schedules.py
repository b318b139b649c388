"""The usual `[schedule]` components. By default, the first update of a warm-up has rate 0."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import rcp

__all__ = ["WarmupSettings", "floor_factor"]


@dataclass(frozen=True)
class InverseSqrt:
    """Warm up, then fall with the inverse square root of the step."""

    warmup_steps: rcp.Steps = 4000
    """Updates until the peak."""
    initial_lr: float = 0.0
    """The learning rate of the first update."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "warmup_steps", above=0)
        rcp.require_range(self, "initial_lr", at_least=0)

    @rcp.hookimpl
    def schedule(self, progress: rcp.Progress) -> float:
        if progress.step < self.warmup_steps:
            first = self.initial_lr and self.initial_lr / progress.peak_lr
            return first + (1 - first) * progress.step / self.warmup_steps
        return math.sqrt(self.warmup_steps / progress.step)


@dataclass(frozen=True)
class WarmupSettings:
    """The clock and the warm-up of a schedule that spans its stage."""

    by: Literal["step", "time"] = "step"
    """`"time"` spans `train.budget_seconds`, and so depends on the hardware."""
    warmup_steps: rcp.Steps = 0
    """Updates until the peak."""
    warmup_fraction: float = 0.0
    """Instead: the share of the stage until the peak."""
    whole_warmup: bool = False
    """Round that share up to whole updates, as the Trainer does."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "warmup_steps", at_least=0)
        rcp.require_range(self, "warmup_fraction", at_least=0, below=1)
        if self.warmup_steps and (self.warmup_fraction or self.by == "time"):
            raise rcp.SettingError(
                "warmup_steps", 'does not go with warmup_fraction or by = "time"', "Set it to 0."
            )

    def position(self, progress: rcp.Progress) -> float:
        return progress.seconds if self.by == "time" else progress.step

    def length(self, progress: rcp.Progress) -> float:
        length = progress.budget_seconds if self.by == "time" else progress.total_steps
        if length is None:
            needed = "train.budget_seconds" if self.by == "time" else "train.max_steps"
            raise rcp.SettingError(
                "by", f"a schedule by {self.by} needs the length of the stage", f"Set {needed}."
            )
        return length

    def warmup(self, progress: rcp.Progress) -> float:
        length = self.warmup_fraction and self.warmup_fraction * self.length(progress)
        return (math.ceil(length) if self.whole_warmup else length) or self.warmup_steps


def floor_factor(min_lr: float, progress: rcp.Progress) -> float:
    """The setting `min_lr` as a share of the peak."""
    if min_lr > progress.peak_lr:
        raise rcp.SettingError(
            "min_lr", f"{min_lr:g} is above the peak, {progress.peak_lr:g}", "Raise optimizer.lr."
        )
    return min_lr and min_lr / progress.peak_lr


@dataclass(frozen=True)
class Constant(WarmupSettings):
    """Warm up, then hold the peak."""

    @rcp.hookimpl
    def schedule(self, progress: rcp.Progress) -> float:
        position, warmup = self.position(progress), self.warmup(progress)
        return position / warmup if position < warmup else 1.0


@dataclass(frozen=True)
class _Decay(WarmupSettings):
    hold_fraction: float = 0.0
    """The decay starts no earlier than this share of the stage."""
    final_factor: float = 0.0
    """The share of the peak that is left at the end."""
    min_lr: float = 0.0
    """Instead: the learning rate at the end, whatever the peak."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "hold_fraction", "final_factor", at_least=0, at_most=1)
        rcp.require_range(self, "min_lr", at_least=0)
        if self.min_lr and self.final_factor:
            raise rcp.SettingError("min_lr", "does not go with final_factor", "Set one to 0.")

    def shape(self, done: float) -> float:
        raise NotImplementedError

    @rcp.hookimpl
    def schedule(self, progress: rcp.Progress) -> float:
        position, warmup = self.position(progress), self.warmup(progress)
        end, final = self.length(progress), self.final_factor or floor_factor(self.min_lr, progress)
        if position < warmup:
            return position / warmup
        if position >= end:
            return final
        start = max(warmup, self.hold_fraction * end)
        done = (position - start) / (end - start) if position > start else 0.0
        return final + (1 - final) * self.shape(done)


@dataclass(frozen=True)
class Linear(_Decay):
    """Warm up, then fall in a straight line to the end of the stage."""

    def shape(self, done: float) -> float:
        return 1 - done


@dataclass(frozen=True)
class Cosine(_Decay):
    """Warm up, then fall along half a cosine to the end of the stage."""

    def shape(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class Exp(WarmupSettings):
    """Warm up along a parabola, then fall exponentially, with no end."""

    decay_rate: float = 0.99
    """The share of the learning rate that is left after each period."""
    decay_step: rcp.Steps = 1000
    """Updates in a period."""
    decay_seconds: rcp.Seconds | None = None
    """The period of a schedule by time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "decay_rate", at_least=0, at_most=1)
        rcp.require_range(self, "decay_step", "decay_seconds", above=0)
        if (self.by == "time") != (self.decay_seconds is not None):
            raise rcp.SettingError(
                "decay_seconds", 'goes together with by = "time"', "Set both or neither."
            )

    @rcp.hookimpl
    def schedule(self, progress: rcp.Progress) -> float:
        position, warmup = self.position(progress), self.warmup(progress)
        if position < warmup:
            return (position / warmup) ** 2
        periods = (position - warmup) / (self.decay_seconds or self.decay_step)
        return math.pow(self.decay_rate, periods)
