"""The `[published]` table: what the authors report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Published:
    """The authors' scores, which reports show beside a run's. `published = "none"` drops them."""

    recipe: str
    """The bundled recipe whose base tables the scores belong to. Departures are from that one."""
    source: str
    """Where the figures come from, and anything that limits the comparison."""
    metrics: Mapping[str, Mapping[str, float]]
    """By split and name, as in `result.json`: `metrics.test.bleu = 27.8`."""
