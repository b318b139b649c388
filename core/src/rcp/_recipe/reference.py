"""The documentation of settings, read from their dataclass."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import textwrap
from dataclasses import dataclass
from typing import Any

from rcp._recipe.values import describe, field_types, written


@dataclass(frozen=True)
class Setting:
    name: str
    type: str
    default: str
    doc: str


def settings_of(component: type) -> list[Setting]:
    hints, docs = field_types(component), attribute_docs(component)
    found = []
    for field in dataclasses.fields(component):
        needed = field.default is field.default_factory is dataclasses.MISSING
        default = "required" if needed else "unset"
        if (value := default_of(field)) is not None:
            default = json.dumps(value, ensure_ascii=False)
        if field.init:
            found.append(
                Setting(field.name, describe(hints[field.name]), default, docs.get(field.name, ""))
            )
    return found


def summary_of(component: type) -> str:
    return (inspect.getdoc(component) or "").partition("\n")[0]


def default_of(field: dataclasses.Field[Any]) -> Any:
    """As TOML data; None if there is none."""
    value = field.default
    if field.default_factory is not dataclasses.MISSING:
        value = field.default_factory()
    return None if value is None or value is dataclasses.MISSING else written(value)


@functools.cache
def attribute_docs(component: type) -> dict[str, str]:
    """The string that follows each field, which Python itself discards."""
    docs = {}
    for owner in reversed(component.__mro__[:-1]):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        except (OSError, TypeError):
            continue
        for pair in itertools.pairwise(getattr(definition, "body", ())):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = " ".join(text.split())
    return docs
