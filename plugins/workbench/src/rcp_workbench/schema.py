"""Recipe files as a JSON Schema, from the settings of the installed components."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import rcp
from rcp import tooling

Schema = dict[str, Any]

_LOCAL_FILE = {"type": "string", "pattern": r"\.py:\w+$"}


def recipe_schema() -> dict[str, Any]:
    """A JSON Schema (draft 7) of recipe files, with every installed component that loads.

    No key is required, since any may be inherited. Ranges are left to `rcp check`.
    """
    parts = tooling.tables()
    head = _settings(parts.pop(""))["properties"]
    definitions = {
        name: _component_table(name, optional=part) if isinstance(part, bool) else _settings(part)
        for name, part in parts.items()
    }
    tables = {name: {"$ref": f"#/definitions/{name}"} for name in definitions}
    del tables["addon"]
    tables["addons"] = _addons(definitions["addon"])
    stage = _table({"name": {"type": "string"}, **tables})
    stages = {"type": "array", "items": stage, "description": "Each overlays the base tables."}
    parent = {"type": "string", "description": "The profile that this one changes."}
    profile = _table({"extends": parent, "seed": head["seed"], "stages": stages, **tables})
    bundled = [entry.name for entry in tooling.entries() if entry.kind == "recipe"]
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


def _component_table(kind: str, optional: bool) -> Schema:
    """The table's keys follow its `use`. Where that is inherited, any component's key passes."""
    components = {}
    for entry in tooling.entries():
        if entry.kind == kind and (loaded := tooling.inspect_entry(entry).loaded):
            with contextlib.suppress(rcp.InputError):
                components[entry.name] = _settings(loaded)
    names = [{"const": name, "description": c["description"]} for name, c in components.items()]
    if optional:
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


def _addons(by_use: Schema) -> Schema:
    """Where `use` is left out, the table's name chooses."""
    named = {
        rule["if"]["properties"]["use"]["const"]: {
            "if": {"required": ["use"]},
            "else": rule["then"],
        }
        for rule in by_use["allOf"][:-1]
    }
    one = {"anyOf": [{"const": "none"}, {"$ref": "#/definitions/addon"}]}
    return {
        "type": "object",
        "description": "Changes to the method, which compose.",
        "properties": {n: {"anyOf": [{"const": "none"}, rule]} for n, rule in named.items()},
        "patternProperties": {"": one},
    }


def _table(properties: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": dict(properties), "additionalProperties": False}


def _settings(component: Any) -> Schema:
    properties = {}
    for setting in tooling.settings_of(component):
        properties[setting.name] = schema = _value(setting.hint)
        if setting.doc:
            schema["description"] = setting.doc
        if setting.default not in ("required", "unset"):
            schema["default"] = json.loads(setting.default)
    summary = (inspect.getdoc(component) or "").partition("\n")[0]
    return {"description": summary, **_table(properties)}


def _value(hint: Any) -> Schema:
    form, arguments = get_origin(hint), get_args(hint)
    if units := tooling.units_of(hint):  # A number, or text such as "15min".
        return {
            "type": ["integer" if int in (hint, *arguments) else "number", "string"],
            "pattern": rf"^\s*[-+]?[0-9_.]+([eE][-+]?[0-9]+)?\s*({'|'.join(units)})?\s*$",
        }
    if form in (typing.Union, types.UnionType):
        return {"anyOf": [_value(option) for option in arguments]}
    if form is Annotated:
        return _value(arguments[0])
    if form is Literal:
        return {"enum": list(arguments)}
    if form is tuple and arguments[-1] is not Ellipsis:
        items, length = [_value(item) for item in arguments], len(arguments)
        return {"type": "array", "items": items, "minItems": length, "maxItems": length}
    if form in (tuple, list):
        return {"type": "array", "items": _value(arguments[0])}
    if form in (dict, Mapping):
        return {"type": "object", "additionalProperties": _value(arguments[1])}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _settings(hint)
    plain: dict[Any, Schema] = {
        bool: {"type": "boolean"},
        str: {"type": "string"},
        type(None): {"const": "none"},
    }
    return plain.get(hint, {})
