"""`rcp recipes`, and the names of what is bundled."""

from __future__ import annotations

import importlib.metadata
import json
import textwrap
from pathlib import Path
from typing import Any

import click

import rcp
from rcp_workbench.files import read_toml
from rcp_workbench.settings import dotted, shown


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def recipes(as_json: bool) -> None:
    """List the bundled recipes and sweeps, with published scores."""
    rows = [_recipe_row(name) for name in bundled_recipes()]
    sweeps = {name: read_toml(file)["description"] for name, file in bundled_sweeps().items()}
    if as_json:
        listed = [{"name": name, "description": text} for name, text in sweeps.items()]
        click.echo(json.dumps({"recipes": rows, "sweeps": listed}, indent=2))
        return
    width = max(map(len, [*bundled_recipes(), *sweeps]), default=0) + 2

    def entry(name: str, *paragraphs: str) -> None:
        lines = (line for text in paragraphs for line in textwrap.wrap(text, max(40, 98 - width)))
        indented = f"\n  {' ' * width}".join(lines)
        click.echo(f"  {click.style(name.ljust(width), bold=True)}{indented}")

    click.echo("Recipes, for `rcp run NAME`. The scores are the authors', for the paper profile.")
    for row in rows:
        if row["error"]:
            entry(row["name"], f"BROKEN: {row['error']}")
            continue
        published = row["published"] or {"metrics": {}}
        scores = [f"{name} {shown(value)}" for name, value in dotted(published["metrics"]).items()]
        entry(
            row["name"],
            row["description"],
            f"profiles: {', '.join(row['profiles'])}",
            f"published: {', '.join(scores)} ({published['source']})" if scores else "",
        )
    click.echo("\nSweeps, for `rcp sweep NAME`.")
    for name, description in sweeps.items():
        entry(name, description)


def bundled_recipes() -> list[str]:
    return sorted(importlib.metadata.entry_points(group="rcp.recipe").names)


def bundled_sweeps() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("sweeps/*.toml"))}


def _recipe_row(name: str) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "description": "", "profiles": []}
    row |= {"published": None, "error": None}
    try:
        recipe = rcp.read_recipe(name)
    except rcp.InputError as error:
        return row | {"error": error.cause}
    return row | {
        "description": recipe.settings["description"],
        "profiles": list(recipe.profiles),
        "published": recipe.settings.get("published"),
    }
