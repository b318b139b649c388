"""What each chart shows, from the rows of `metrics.jsonl`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rcp_workbench.comparison import Comparison
from rcp_workbench.report.charts import Chart, Line, Point

_NOT_METRICS = {"step", "epochs", "skipped_steps", "tokens", "seconds"}
_TITLES = {
    "train.loss": "Training loss",
    "train.lr": "Learning rate",
    "train.throughput": "Target tokens per second",
    "train.grad_norm": "Gradient norm",
}
_AXES = {"step": "updates", "tokens": "target tokens", "seconds": "seconds of training"}
_POINTS_IN_A_CHART = 4000
_POINTS_IN_A_LINE = (60, 500)


def charts(comparison: Comparison, by: str) -> list[Chart]:
    fewest, most = _POINTS_IN_A_LINE
    limit = max(fewest, min(most, _POINTS_IN_A_CHART // len(comparison.runs)))
    lines: dict[str, list[Line]] = {}
    for number, group in enumerate(comparison.groups):
        for run in group.runs:
            series: dict[tuple[str, Any], list[Point]] = {}
            for name, row, value in _values(run.rows):
                series.setdefault((name, row.get("stage")), []).append((row[by], value))
            # A line for each stage: a new one may have another loss, and restarts the schedule.
            for (name, _), points in series.items():
                line = Line(number, comparison.names[run], thinned(points, limit))
                lines.setdefault(name, []).append(line)
    deciding = comparison.groups[0].deciding
    scores = sorted((n for n in lines if n.startswith("valid.")), key=lambda n: n != deciding)
    order = dict.fromkeys(["train.loss", *scores, *_TITLES, *lines])
    return [Chart(_title(name), _AXES[by], lines[name]) for name in order if name in lines]


def thinned(points: Sequence[Point], limit: int) -> list[Point]:
    """Keeps the ends, and each stretch's extremes and first gap, so that no spike is lost."""
    if len(points) <= limit:
        return list(points)
    kept, stretch = {0, len(points) - 1}, math.ceil(2 * len(points) / limit)
    for start in range(0, len(points), stretch):
        indices = range(start, min(start + stretch, len(points)))
        finite = [index for index in indices if math.isfinite(points[index][1])]
        kept.update(pick(finite, key=lambda i: points[i][1]) for pick in (min, max) if finite)
        kept.update([index for index in indices if not math.isfinite(points[index][1])][:1])
    return [points[index] for index in sorted(kept)]


def _values(rows: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Mapping[str, Any], float]]:
    tokens = seconds = 0.0
    for row in rows:
        # Final scores are of the chosen checkpoint, not of the step that their row has.
        if row.get("final") or not _AXES.keys() <= row.keys():
            continue
        for name, value in row.items():
            if name not in _NOT_METRICS and (value is None or type(value) in (int, float)):
                yield f"{row['split']}.{name}", row, math.nan if value is None else value
        if row["split"] == "train" and row["seconds"] > seconds:
            yield "train.throughput", row, (row["tokens"] - tokens) / (row["seconds"] - seconds)
            tokens, seconds = row["tokens"], row["seconds"]


def _title(name: str) -> str:
    split, _, metric = name.partition(".")
    kind = {"train": "Training", "valid": "Validation"}.get(split, split)
    return _TITLES.get(name, f"{kind} {metric}")
