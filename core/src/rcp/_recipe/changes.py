"""How a recipe differs from the one that a run folder was trained with."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Any, Literal

from rcp import _plugins
from rcp._recipe.resolved import Recipe
from rcp._recipe.values import field_types, holds_locations, written

Weight = Literal["operational", "location", "limit", "maths"]

_OPERATIONAL_TABLES = ("launch", "engine", "kernels", "generate", "evaluate", "track")
_LIMITS = ("train.max_steps", "train.max_epochs", "train.budget_seconds")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    weight: Weight
    """Only `"maths"` surely changes the run. Data fingerprints settle a location, and the
    schedule settles a limit."""

    def __str__(self) -> str:
        old, new = (
            "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)
            for value in (self.old, self.new)
        )
        return f"{self.key}: {old} -> {new}"


def changes(old: Recipe, new: Recipe) -> list[Change]:
    before, after = _settings(old), _settings(new)
    found = []
    for key in {**before, **after}:
        old_value, weight = before.get(key) or (None, after[key][1])
        new_value = after.get(key, (None,))[0]
        if old_value != new_value:
            found.append(Change(key, old_value, new_value, weight))
    return found


def _settings(recipe: Recipe) -> dict[str, tuple[Any, Weight]]:
    found: dict[str, tuple[Any, Weight]] = {"seed": (recipe.seed, "maths")}
    for index, stage in enumerate(recipe.stages):
        prefix = f"stages.{stage.name}." if len(recipe.stages) > 1 else ""
        if prefix:
            found[f"{prefix}position"] = (index + 1, "maths")
        tables = {kind: component.settings for kind, component in stage.components.items()}
        for kind, settings in {**tables, "train": stage.train}.items():
            usual: Weight = "operational" if kind in _OPERATIONAL_TABLES else "maths"
            if kind != "train":
                found[f"{prefix}{kind}.use"] = (_identity(stage[kind].use), usual)
            hints = field_types(type(settings))
            for field in dataclasses.fields(settings):
                key, weight = f"{kind}.{field.name}", usual
                if field.metadata.get("operational"):
                    weight = "operational"
                elif kind == "data" and holds_locations(hints.get(field.name)):
                    weight = "location"
                elif key in _LIMITS and stage is recipe.stages[-1]:
                    weight = "limit"
                value = getattr(settings, field.name)
                found[prefix + key] = (None if value is None else written(value), weight)
    return found


def _identity(use: str) -> str:
    """A local component is known by its content, since the run folder holds a copy."""
    if local := _plugins.local_file(use):
        path, name = local
        return f"{path.name}:{name} (content {hashlib.sha256(path.read_bytes()).hexdigest()[:8]})"
    return use
