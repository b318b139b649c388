"""Resolved recipes as flat mappings, so that they can be compared key by key."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ABOUT = ("schema", "name", "description", "requires", "published", "stages")
# Where and how a run is carried out, and how much is kept of it: none of this is the experiment.
_INCIDENTAL = re.compile(
    r"(stages\.[^.]+\.)?((launch|engine|kernels|track)\..*"
    r"|train\.(log_every|save_every|micro_batch_tokens|max_skipped_steps))"
)


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def experiment(recipe: Mapping[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """The keys that can change a score. `folder` is where the recipe's relative paths start."""
    flat = dotted({key: value for key, value in recipe.items() if key not in _ABOUT})
    if stages := recipe.get("stages"):
        flat["stages"] = [stage["name"] for stage in stages]
        for stage in stages:
            tables = {key: value for key, value in stage.items() if key != "name"}
            flat |= dotted(tables, f"stages.{stage['name']}.")
    return {
        key: _by_content(value, folder) if key.endswith(".use") else value
        for key, value in flat.items()
        if not _INCIDENTAL.fullmatch(key)
    }


def differing(*recipes: Mapping[str, Any]) -> list[str]:
    """In the recipes' order, with the keys of one table together."""
    tables: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for recipe in recipes for key in recipe):
        if any(recipe.get(key) != recipes[0].get(key) for recipe in recipes):
            tables.setdefault(key.rpartition(".")[0], []).append(key)
    return [key for keys in tables.values() for key in keys]


def toml_value(value: Any) -> str:
    """As it would be written in a recipe, on one line."""
    if isinstance(value, Mapping):
        pairs = (f"{toml_key(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    return json.dumps("none" if value is None else value, ensure_ascii=False, default=str)


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key, ensure_ascii=False)


def shown(value: Any) -> str:
    """For people: no quotes, and no `.0`."""
    if isinstance(value, str):
        return value or '""'
    return "unset" if value is None else toml_value(value).removesuffix(".0")


def _by_content(use: Any, folder: Path) -> Any:
    """A local component is the same one wherever its file lies, until that is edited."""
    file, _, name = str(use).rpartition(":")
    if file.endswith(".py"):
        with contextlib.suppress(OSError):
            digest = hashlib.sha256((folder / file).read_bytes()).hexdigest()
            return f"{Path(file).name}:{name} ({digest[:8]})"
    return use
