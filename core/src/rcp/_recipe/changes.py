"""How a recipe differs from the one that a run folder was trained with."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rcp import _plugins
from rcp._recipe.resolved import Recipe, Stage
from rcp._recipe.values import field_types, has_tag, written

Weight = Literal["place", "operational", "location", "limit", "maths"]

PLACE_TABLES = ("launch", "engine", "kernels", "track")
"""Where and how a run is carried out. They hold for all its stages."""
_SCORING_TABLES = ("generate", "evaluate")
_LIMITS = ("max_steps", "max_epochs", "budget_seconds", "exit_seconds", "stop_when")
_PACE = ("log_every", "eval_every", "save_every", "micro_batch_tokens", "keep_checkpoints")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    weight: Weight
    """Only `"maths"` surely changes the run. Data fingerprints settle a location, and the
    schedule settles a limit. A change of `"place"` gives a finished run nothing to do."""

    def __str__(self) -> str:
        old, new = ("unset" if value is None else _shown(value) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def changes(old: Recipe, new: Recipe, old_place: Mapping[str, Any] | None = None) -> list[Change]:
    """`old_place` holds the `PLACE_TABLES` as written, for an `old` that was resolved without."""
    before, after = _settings(old, old_place), _settings(new, None)
    found = []
    for key in {**before, **after}:
        old_value, weight = before.get(key) or (None, after[key][1])
        new_value = after.get(key, (None,))[0]
        if old_value != new_value:
            found.append(Change(key, old_value, new_value, weight))
    return found


def judging(stage: Stage) -> dict[str, str]:
    """The settings on which the score behind `train.best` depends."""
    kinds = ("loss", *(() if stage.train.best_metric == "loss" else _SCORING_TABLES))
    found = {"train.best": stage.train.best}
    for kind in (kind for kind in kinds if kind in stage.components):
        found[f"{kind}.use"] = _identity(stage[kind].use)
        for key, value, weight in _fields(kind, stage[kind].settings):
            if weight != "operational":
                found[f"{kind}.{key}"] = _shown(value)
    return found


def _settings(recipe: Recipe, place: Mapping[str, Any] | None) -> dict[str, tuple[Any, Weight]]:
    found: dict[str, tuple[Any, Weight]] = {"seed": (recipe.seed, "maths")}
    for index, stage in enumerate(recipe.stages):
        prefix = f"stages.{stage.name}." if len(recipe.stages) > 1 else ""
        if prefix:
            found[f"{prefix}position"] = (index + 1, "maths")
        for kind, component in stage.components.items():
            if kind not in PLACE_TABLES:
                usual: Weight = "operational" if kind in _SCORING_TABLES else "maths"
                found[f"{prefix}{kind}.use"] = (_identity(component.use), usual)
                for key, value, weight in _fields(kind, component.settings):
                    found[f"{prefix}{kind}.{key}"] = (value, weight or usual)
        for key, value, weight in _fields("train", stage.train):
            if key in _LIMITS and stage is recipe.stages[-1]:
                weight = "limit"
            found[f"{prefix}train.{key}"] = (value, "place" if key in _PACE else weight or "maths")
    tables = recipe.stages[0].tables() if place is None else place
    for kind in PLACE_TABLES:
        for key, value in tables.get(kind, {}).items():
            found[f"{kind}.{key}"] = (_identity(value) if key == "use" else value, "place")
    return found


def _fields(kind: str, settings: Any) -> Iterator[tuple[str, Any, Weight | None]]:
    hints = field_types(type(settings))
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        weight: Weight | None = None
        if field.metadata.get("operational"):
            weight = "operational"
        elif kind == "data" and has_tag(hints.get(field.name), "location"):
            weight = "location"
        yield field.name, None if value is None else written(value), weight


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _identity(use: str) -> str:
    """A local component is known by its content, since the run folder holds a copy."""
    if local := _plugins.local_file(use):
        path, name = local
        with contextlib.suppress(OSError):
            content = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            return f"{path.name}:{name} (content {content})"
    return use
