"""Add-ons that treat parameters by their names or layers."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import rcp


def matching(key: str, patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """A pattern is a glob for a whole name, or for any run of its dotted parts."""
    found: list[str] = []
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            parts = {part for name in names for part in name.split(".") if not part.isdecimal()}
            raise rcp.SettingError(key, f"'{pattern}' matches nothing", rcp.suggest(pattern, parts))
        found += matches
    return list(dict.fromkeys(found))


def layer_of(name: str) -> str:
    """`encoder.3` for `encoder.3.ffn.up.weight`; outside numbered layers, the module's name."""
    numbered = re.match(r"(.*?\.)?\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


@dataclass(frozen=True)
class Freeze:
    """Leave some parameters as they are. They have no optimizer state, and are stored once."""

    parameters: tuple[str, ...] = ("*",)
    """Patterns for their names, such as `"embedding"` or `"encoder.[0-2]"`."""
    keep: tuple[str, ...] = ()
    """Patterns for those among them that train all the same."""

    @rcp.hookimpl
    def adapt_model(self, model: Any) -> None:
        named = dict(model.named_parameters(remove_duplicate=False))
        kept = {id(named[name]) for name in matching("keep", self.keep, named)}
        for name in matching("parameters", self.parameters, named):
            if id(named[name]) not in kept:
                named[name].requires_grad_(False)


@dataclass(frozen=True)
class Rates:
    """Scale the learning rate by layer or by name. The log has each group's, as `lr.NAME`."""

    layer_decay: float = 1.0
    """The last layer keeps the learning rate, each one below it has this share of the next
    one's, and the embeddings count as the lowest."""
    scale: Mapping[str, float] = field(default_factory=dict)
    """Factors by pattern, such as `{ embedding = 0.1, "decoder.*.ffn" = 2 }`. They multiply."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "layer_decay", above=0)
        if min(self.scale.values(), default=0) < 0:
            raise rcp.SettingError("scale", "has a negative factor", "Give 0 or more.")

    @rcp.hookimpl
    def adapt_groups(self, groups: Mapping[str, dict[str, Any]], model: Any) -> None:
        changes: dict[str, list[tuple[str, float]]] = {name: [] for name in groups}
        if self.layer_decay != 1:
            for name, (layer, depth) in _depths(model).items():
                changes.get(name, []).append((layer, self.layer_decay**depth))
        for pattern, factor in self.scale.items():
            for name in matching("scale", [pattern], groups):
                changes[name].append((pattern, factor))
        for name, found in changes.items():
            if found:
                labels = [groups[name].get("name"), *(label for label, _ in found)]
                groups[name]["lr"] *= math.prod(factor for _, factor in found)
                groups[name]["name"] = "+".join(filter(None, labels))


def _depths(model: Any) -> dict[str, tuple[str, int]]:
    """The layer of each parameter that is in or below one, and how many layers lie above that."""
    names = [name for name, _ in model.named_parameters()]
    layers = list(dict.fromkeys(layer_of(n) for n in names if layer_of(n)[-1].isdecimal()))
    if not layers:
        raise rcp.SettingError("layer_decay", "the model has no numbered layers", "Use `scale`.")
    depths, below = {}, ("embeddings", len(layers))
    for name in names:
        if (layer := layer_of(name)) in layers:
            below = layer, len(layers) - 1 - layers.index(layer)
        # Some models define their position embeddings last.
        depths[name] = ("embeddings", len(layers)) if "embed" in layer else below
    return depths


@dataclass(frozen=True)
class GradNorms:
    """Log each layer's gradient norm before clipping, as `grad_norm.LAYER`."""

    affects: ClassVar = "nothing"

    @rcp.hookimpl
    def watch_update(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        squares: dict[str, Any] = {}
        for name, gradient in gradients.items():
            squares[layer_of(name)] = squares.get(layer_of(name), 0) + gradient.square().sum()
        return {f"grad_norm.{layer}": total.sqrt() for layer, total in squares.items()}
