"""`rcp init`."""

from __future__ import annotations

import os
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

import rcp
from rcp_workbench import terminal
from rcp_workbench.catalogue import bundled_recipes
from rcp_workbench.editing import schema_text
from rcp_workbench.settings import toml_key, toml_value

_SCHEMA_FILE = "rcp.schema.json"
_NOT_LISTED = ("published", "engine", "kernels", "launch")


@click.command()
@click.argument(
    "recipe",
    shell_complete=lambda ctx, param, typed: [n for n in bundled_recipes() if n.startswith(typed)],
)
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("--profile", metavar="NAME", help="The size to change. Default: the base tables.")
def init(recipe: str, file: Path | None, profile: str | None) -> None:
    """Start a recipe of your own that extends another.

    FILE (default: my_RECIPE.toml) lists every setting of RECIPE, explained and commented out.
    A JSON Schema goes beside it, so that editors complete and check the keys.
    """
    parent = rcp.read_recipe(recipe, profile=profile)
    file = file or Path(f"my_{parent.file.stem}")
    if file.suffix != ".toml":
        file = Path(f"{file}.toml")
    if os.path.lexists(file):
        raise rcp.InputError(f"{file} already exists", "Name another file, or remove this one.")
    extends = recipe
    if os.path.isfile(os.path.expanduser(recipe)):
        extends = Path(os.path.relpath(parent.file.resolve(), file.resolve().parent)).as_posix()
    profile = parent.settings["profile"]
    command = f"{shlex.quote(str(file))} --profile {shlex.quote(profile)}"
    rcp.write_whole(file, "\n".join(_lines(parent, extends)) + "\n")
    rcp.write_whole(file.with_name(_SCHEMA_FILE), schema_text())
    terminal.say(f"Wrote {file}, and {_SCHEMA_FILE} for your editor. Change what you need, then:")
    terminal.say(f"  rcp check {command}\n  rcp run {command}")


def _lines(parent: rcp.ResolvedRecipe, extends: str) -> Iterator[str]:
    settings, profile = parent.settings, parent.settings["profile"]
    # A profile wins over base tables, so a change to one must be written inside it.
    scope = "" if profile == parent.profiles[0] else f"profiles.{toml_key(profile)}."
    yield f"#:schema ./{_SCHEMA_FILE}"
    yield f"# The values in comments are those of the {profile} profile. Remove a # to change one."
    yield "schema = 1"
    yield f"extends = {toml_value(extends)}"
    yield f"# description = {toml_value(settings['description'])}"
    yield f"# seed = {settings['seed']}"
    definitions = rcp.recipe_schema()["definitions"]
    for kind, table in settings.items():
        if isinstance(table, Mapping) and kind not in _NOT_LISTED:
            yield f"\n[{scope}{kind}]"
            staged = {key for stage in settings.get("stages", ()) for key in stage.get(kind, ())}
            yield from _table(table, _documented(definitions[kind], table.get("use")), staged)
    if stages := settings.get("stages"):
        yield "\n## Stages win over the tables above. To change one, remove the # from all of them."
        for stage in stages:
            yield f"# [[{scope}stages]]"
            yield from (f"# {key} = {toml_value(value)}" for key, value in stage.items())


def _documented(definition: Mapping[str, Any], use: str | None) -> Mapping[str, Any]:
    """The schema's entries for one component's settings. A local component has none."""
    for rule in definition.get("allOf", ()):
        if "then" in rule and rule["if"]["properties"]["use"]["const"] == use:
            return rule["then"]["properties"]
    return {} if use else definition["properties"]


def _table(table: Mapping[str, Any], known: Mapping[str, Any], staged: set[str]) -> Iterator[str]:
    for key in {**table, **known}:
        if key not in staged:
            about = known.get(key, {}).get("description", "")
            yield from textwrap.wrap(about, 100, initial_indent="## ", subsequent_indent="## ")
            yield f"# {key} = {toml_value(table.get(key))}"
