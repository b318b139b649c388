"""The geometry of a line chart, for the page to draw as SVG."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]

WIDTH, HEIGHT = 360, 216
LEFT, RIGHT, TOP, BOTTOM = 46, WIDTH - 14, 10, HEIGHT - 36
_DOTS_UP_TO = 16
# A peak this many times the median would flatten the rest, so it gets a logarithmic axis.
_LOG_PEAK = 20


@dataclass(frozen=True)
class Line:
    group: int
    run: str
    points: Sequence[Point]
    """A value that is not finite leaves a gap."""


class Axis:
    """Maps values to the pixels from `start` to `end`."""

    def __init__(self, values: Sequence[float], start: float, end: float, log: bool) -> None:
        self._start, self._end, self.log = start, end, log
        low, high = (self._scaled(pick(values, default=1)) for pick in (min, max))
        if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        self._low, self._high = low, high
        rough = high / 5 - low / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough * 0.8)
        step = max(step, 1) if log else step
        marks = [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
        shown = {self._pixel(mark): 10.0**mark if log else mark for mark in marks}
        tiny = max(map(abs, shown.values())) < 0.01
        self.ticks = [(pixel, _compact(value, tiny)) for pixel, value in shown.items()]

    def __call__(self, value: float) -> float:
        return self._pixel(self._scaled(value))

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self.log else value

    def _pixel(self, scaled: float) -> float:
        fraction = (scaled - self._low) / (self._high - self._low)
        return round(self._start + fraction * (self._end - self._start), 1)


class Chart:
    def __init__(self, title: str, x_name: str, lines: Sequence[Line]) -> None:
        self.title, self.x_name, self.lines = title, x_name, lines
        points = [point for line in lines for point in line.points]
        values = [y for _, y in points if math.isfinite(y)]
        self.has_gaps = len(values) < len(points)
        from_zero = title in ("Learning rate", "Target tokens per second")
        positive = not from_zero and min(values, default=0) > 0
        log = positive and max(values) > _LOG_PEAK * statistics.median(values)
        self.x = Axis([0, *(x for x, _ in points)], LEFT, RIGHT, log=False)
        self.y = Axis([0, *values] if from_zero else values, BOTTOM - 4, TOP, log)

    def path(self, line: Line) -> str:
        steps, pen_down = [], False
        for x, y in line.points:
            if math.isfinite(y):
                # "h0" makes a point between two gaps visible.
                place = f"{self.x(x):g} {self.y(y):g}"
                steps.append(f"L{place}" if pen_down else f"M{place}h0")
            pen_down = math.isfinite(y)
        return "".join(steps)

    def dots(self, line: Line) -> list[Point]:
        few = line.points if len(line.points) <= _DOTS_UP_TO else ()
        return [(self.x(x), self.y(y)) for x, y in few if math.isfinite(y)]

    def readings(self, line: Line) -> str:
        """The values at the path's points, for the pointer to show."""
        return ",".join(f"{x:.10g} {y:.5g}" for x, y in line.points if math.isfinite(y))


def _compact(value: float, with_exponent: bool) -> str:
    if value and (with_exponent or not 1e-4 <= abs(value) < 1e15):
        mantissa, exponent = f"{value:.5e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.6g}"
