"""Recipe files as a JSON Schema, from the settings of the installed components."""

from __future__ import annotations

import contextlib
import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from rcp import _plugins
from rcp._errors import InputError
from rcp._hooks import SPECS
from rcp._recipe.reference import attribute_docs, default_of, summary_of
from rcp._recipe.source import OPTIONAL_TABLES, Head
from rcp._recipe.train import Train
from rcp._recipe.values import field_types
from rcp._units import UNITS, Interval

Schema = dict[str, Any]

_LOCAL_FILE = {"type": "string", "pattern": r"\.py:\w+$"}


def recipe_schema() -> dict[str, Any]:
    """A JSON Schema (draft 7) of recipe files, with every installed component that loads.

    No key is required, since any may be inherited. Ranges are left to `rcp check`.
    """
    definitions = {kind: _component_table(kind) for kind in SPECS} | {"train": _settings(Train)}
    tables = {name: {"$ref": f"#/definitions/{name}"} for name in definitions}
    head = _settings(Head)["properties"]
    stage = _table({"name": {"type": "string"}, **tables})
    stages = {"type": "array", "items": stage, "description": "Each overlays the base tables."}
    profile = _table({"seed": head["seed"], "stages": stages, **tables})
    bundled = [entry.name for entry in _plugins.of_kind("recipe")]
    top: dict[str, Any] = {
        "extends": {
            "description": "The path or bundled name of the recipe that this one changes.",
            "anyOf": [*({"const": name} for name in bundled), {"type": "string"}],
        },
        "profiles": {
            "description": "Other sizes, chosen with --profile. Each overlays the base tables.",
            "type": "object",
            "additionalProperties": profile,
        },
        "stages": stages,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "rcp recipe",
        **_table({**head, **top, **tables}),
        "definitions": definitions,
    }


def _component_table(kind: str) -> Schema:
    """The table's keys follow its `use`. Where that is inherited, any component's key passes."""
    components = {}
    for entry in _plugins.of_kind(kind):
        with contextlib.suppress(InputError):
            components[entry.name] = _settings(_plugins.component_class(kind, entry.name))
    names = [{"const": name, "description": c["description"]} for name, c in components.items()]
    if kind in OPTIONAL_TABLES:
        names.append({"const": "none", "description": "Drops the inherited table."})
    readings: dict[str, list[Schema]] = {}
    rules = []
    for name, component in components.items():
        chosen = {"properties": {"use": {"const": name}}, "required": ["use"]}
        rules.append({"if": chosen, "then": _table({"use": {}, **component["properties"]})})
        for key, setting in component["properties"].items():
            readings.setdefault(key, []).append({"title": name, **setting})
    inherited = _table({key: {"anyOf": options} for key, options in readings.items()})
    use = {"description": 'A component, or "./file.py:Class".', "anyOf": [*names, _LOCAL_FILE]}
    return {
        "type": "object",
        "properties": {"use": use},
        "allOf": [*rules, {"if": {"required": ["use"]}, "else": inherited}],
    }


def _table(properties: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": dict(properties), "additionalProperties": False}


def _settings(component: type) -> Schema:
    hints, docs = field_types(component), attribute_docs(component)
    properties = {}
    for field in dataclasses.fields(component):
        if field.init:
            notes = {"description": docs.get(field.name), "default": default_of(field)}
            known = {key: note for key, note in notes.items() if note is not None}
            properties[field.name] = _value(hints[field.name]) | known
    return {"description": summary_of(component), **_table(properties)}


def _value(hint: Any) -> Schema:
    form, arguments = get_origin(hint), get_args(hint)
    if form in (typing.Union, types.UnionType):
        return {"anyOf": [_value(option) for option in arguments]}
    if form is Annotated:
        has_unit = isinstance(arguments[1], str) and arguments[1] in UNITS
        return _amount(arguments[0], arguments[1]) if has_unit else _value(arguments[0])
    if form is Literal:
        return {"enum": list(arguments)}
    if form is tuple and arguments[-1] is not Ellipsis:
        items, length = [_value(item) for item in arguments], len(arguments)
        return {"type": "array", "items": items, "minItems": length, "maxItems": length}
    if form in (tuple, list):
        return {"type": "array", "items": _value(arguments[0])}
    if form in (dict, Mapping):
        return {"type": "object", "additionalProperties": _value(arguments[1])}
    if hint is Interval:
        return _amount(float, "steps", "epochs", "seconds")
    if hint in (int, float):
        return _amount(hint, "count")
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _settings(hint)
    plain: dict[Any, Schema] = {
        bool: {"type": "boolean"},
        str: {"type": "string"},
        type(None): {"const": "none"},
    }
    return plain.get(hint, {})


def _amount(number: type, *kinds: str) -> Schema:
    """A number, or text such as `"15min"` with one of these kinds' units."""
    units = "|".join(sorted({unit for kind in kinds for unit in UNITS[kind] if unit}))
    return {
        "type": ["integer" if number is int else "number", "string"],
        "pattern": rf"^\s*[-+]?[0-9_.]+([eE][-+]?[0-9]+)?\s*({units})?\s*$",
    }
