"""The ten curves of ExtremeBERT's conf files, under their names and with their keys."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import rcp
from rcp_masked_lm.curves.clock import Curve, SpanningCurve
from rcp_torch.schedules import floor_factor


@dataclass(frozen=True, kw_only=True)
class InverseTimeDecay(Curve):
    """The peak divided by `1 + peak * decay_rate * t`."""

    decay_rate: float
    """What a conf file calls `lambda`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "decay_rate", at_least=0)

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        return 1 / (1 + progress.peak_lr * self.decay_rate * self.clock(elapsed))


@dataclass(frozen=True, kw_only=True)
class PiecewiseConstant(Curve):
    """The peak, then a given share of it from each point on."""

    starting_points: tuple[rcp.Steps, ...]
    """Where each piece starts."""
    factors: tuple[float, ...]
    """Each piece's share of the peak."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "starting_points", "factors", at_least=0)
        self.require_rising("starting_points")
        self.require_one_each("starting_points", "factors")

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        return (1.0, *self.factors)[bisect_right(self.starting_points, self.clock(elapsed))]


@dataclass(frozen=True, kw_only=True)
class CosineDecay(Curve):
    """Half cosines from the peak to `min_lr`, with warm restarts."""

    t_0: rcp.Steps
    """Updates from the peak to the first minimum. The update after that restarts."""
    t_mul: float = 1.0
    """Each cycle is this many times as long as the one before."""
    min_lr: float = 0.0
    """The learning rate at the end of a cycle."""
    power: float = 1.0
    """The learning rate itself, not its share of the peak, is raised to this power."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "t_0", "power", above=0)
        rcp.require_range(self, "t_mul", at_least=1)
        rcp.require_range(self, "min_lr", at_least=0)
        if self.has_points:
            key = "activation_point" if self.activation_point else "restarting_points"
            raise rcp.SettingError(key, "has no effect on this curve", "Use t_0 and t_mul.")

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        count, length = math.floor(elapsed), float(self.t_0)
        if self.t_mul == 1:
            count %= self.t_0 + 1
        while count > length:
            count, length = count - math.floor(length) - 1, length * self.t_mul
        floor, peak = floor_factor(self.min_lr, progress), progress.peak_lr
        factor = floor + (1 - floor) * (1 + math.cos(math.pi * count / length)) / 2
        return peak and math.pow(peak * factor, self.power) / peak


@dataclass(frozen=True, kw_only=True)
class ExponentialDecay(Curve):
    """A smooth exponential fall."""

    decay_rate: float
    """The share of the learning rate that is left after each period."""
    decay_step: rcp.Steps
    """Updates in a period."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "decay_rate", at_least=0, at_most=1)
        rcp.require_range(self, "decay_step", above=0)

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        return math.pow(self.decay_rate, self.clock(elapsed) / self.decay_step)


@dataclass(frozen=True, kw_only=True)
class PiecewiseInverseTime(SpanningCurve):
    """In each piece, the peak divided by `a * (t - start) + b`."""

    starting_points: tuple[rcp.Steps, ...]
    """Where each piece starts; the first at 0."""
    a: tuple[float, ...]
    """Each piece's slope."""
    b: tuple[float, ...]
    """Each piece's divisor at its start."""
    min_lr: float | None = None
    """Rescales the curve to reach this rate at the last update of its span."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "a", "min_lr", at_least=0)
        rcp.require_range(self, "b", above=0)
        self.require_rising("starting_points")
        self.require_one_each("starting_points", "a", "b")
        if self.starting_points[:1] != (0,):
            raise rcp.SettingError("starting_points", "do not start at 0", "Put 0 first.")

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        if self.min_lr is None:
            return self._unscaled(elapsed)
        floor = floor_factor(self.min_lr, progress)
        return _rescaled(self._unscaled, elapsed, self.span(progress), floor)

    def _unscaled(self, elapsed: float) -> float:
        if elapsed < self.activation_point:
            return 1.0
        t = self.clock(elapsed)
        piece = bisect_right(self.starting_points, t) - 1
        return 1 / (self.a[piece] * (t - self.starting_points[piece]) + self.b[piece])


@dataclass(frozen=True, kw_only=True)
class ContinuousEigencurve(SpanningCurve):
    """Eigencurve (Pan, Ye and Zhang 2022) for a Hessian whose eigenvalues follow a power law."""

    alpha: float
    """The exponent of the power law; neither 1 nor 3."""
    kappa: float
    """The Hessian's condition number."""
    min_lr: float
    """The learning rate at the last update of the span."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "kappa", at_least=1)
        rcp.require_range(self, "min_lr", at_least=1e-10)
        if self.alpha in (1, 3):
            raise rcp.SettingError("alpha", "cannot be 1 or 3", "Give a number near it.")

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        span, alpha = self.span(progress), self.alpha

        def unscaled(moment: float) -> float:
            phi = done = self.done(moment, progress)
            if (q := math.pow(self.kappa, (1 - alpha) / 2)) != 1:  # At 1, `done` is the limit.
                exponent = (alpha - 3) / (alpha - 1)
                phi = (math.pow(1 - (1 - q) * done, exponent) - 1) / (exponent * (q - 1))
            return 1 / (1 + span * phi / self.kappa)

        try:
            return _rescaled(unscaled, elapsed, span, floor_factor(self.min_lr, progress))
        except (OverflowError, ValueError):
            raise rcp.SettingError(
                "alpha", "makes the curve overflow", "Bring alpha or kappa nearer to 1."
            ) from None


@dataclass(frozen=True, kw_only=True)
class PolyRemainTimeDecay(SpanningCurve):
    """The share of the span that remains, raised to a power."""

    decay_rate: float
    """The power."""

    scale_free: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "decay_rate", at_least=0)

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        return math.pow(1 - self.done(elapsed, progress), self.decay_rate)


@dataclass(frozen=True, kw_only=True)
class StepDecay(SpanningCurve):
    """Equal intervals, each at a fixed share of the learning rate before."""

    decay_rate: float
    """The learning rate is divided by this after each interval."""
    num_interval: int
    """Intervals in the span."""

    scale_free: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "decay_rate", above=1)
        rcp.require_range(self, "num_interval", above=0)

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        interval = self.span(progress) / self.num_interval
        return math.pow(self.decay_rate, -math.floor(self.clock(elapsed) / interval))


@dataclass(frozen=True)
class ElasticStepDecay(SpanningCurve):
    """Hold the peak for most of the span, then step down at ever shorter intervals."""

    interval_shrink_rate: float = 1.4142
    """Each interval is this many times shorter than the last; a step keeps half this share."""
    cr_k: int = 6
    """Intervals at the peak."""

    scale_free: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "interval_shrink_rate", above=1, below=2)
        rcp.require_range(self, "cr_k", at_least=2)

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        done, shrink = self.done(elapsed, progress), self.interval_shrink_rate
        if done == 1:
            return 0.0
        interval = math.floor(math.log(1 - done) / math.log(1 / shrink))
        return math.pow(shrink / 2, max(0, interval - self.cr_k + 1))


@dataclass(frozen=True)
class LinearDecay(SpanningCurve):
    """A straight line to 0 at the end of the span."""

    scale_free: ClassVar[bool] = True

    def shape(self, elapsed: float, progress: rcp.Progress) -> float:
        return 1 - self.done(elapsed, progress)


def _rescaled(curve: Callable[[float], float], elapsed: float, span: float, floor: float) -> float:
    """`curve` stretched about 1 so that it gives `floor` at the last update of the span."""
    if (last := curve(span - 1)) == 1:
        raise rcp.SettingError(
            "min_lr", "the curve ends at the peak, so it cannot be rescaled", "Lengthen its span."
        )
    return max(0.0, floor + (curve(elapsed) - last) / (1 - last) * (1 - floor))
