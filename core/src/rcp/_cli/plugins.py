"""`rcp plugins`."""

from __future__ import annotations

import inspect
import itertools
import textwrap
from typing import Any

import click

from rcp import _plugins
from rcp._cli import options
from rcp._errors import InputError, suggest
from rcp._hooks import SPECS
from rcp._recipe.files import find_recipe
from rcp._recipe.layers import plain, read_file
from rcp._recipe.reference import settings_of, summary_of
from rcp._recipe.train import Train
from rcp._run.disk import to_json

_KINDS = ("recipe", *SPECS, "command")


@click.group()
def plugins() -> None:
    """List and describe the installed plugins."""


@plugins.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List every component, recipe and command, with the error of any that is broken."""
    rows = [_row(entry) for entry in _entries()]
    if as_json:
        click.echo(to_json(rows, 2), nl=False)
        return
    for owner, group in itertools.groupby(rows, lambda row: (row["distribution"], row["version"])):
        click.secho(" ".join(owner), bold=True)
        for row in group:
            words = (
                click.style(f"BROKEN: {row['error']}", fg="red") if row["error"] else row["summary"]
            )
            click.echo(f"  {row['kind']:<10} {row['name']:<22} {words}")


@plugins.command()
@click.argument("name")
def show(name: str) -> None:
    """Describe NAME and its settings: a component, KIND:NAME, a distribution, or `train`."""
    if name == "train":
        _show_settings("[train]", Train)
        return
    entries = [e for e in _entries() if name in (e.name, f"{e.kind}:{e.name}", e.distribution)]
    if not entries:
        names = {known for entry in _entries() for known in (entry.name, entry.distribution)}
        raise InputError(f"nothing installed is named '{name}'", suggest(name, names))
    for entry in entries:
        owner = f"{entry.distribution} {entry.version}"
        if entry.kind in SPECS:
            component = _plugins.checked(entry.kind, entry.name, entry.load())
            hooks = ", ".join(_plugins.implemented_hooks(component))
            _show_settings(
                f'[{entry.kind}] use = "{entry.name}"  ({owner}; hooks: {hooks})', component
            )
        else:
            row = _row(entry)
            click.secho(f"{entry.kind} {entry.name}  ({owner})", bold=True)
            click.echo(f"{row['error'] or row['summary']}\n")


def _entries() -> list[_plugins.Entry]:
    known = (entry for entry in _plugins.installed() if entry.kind in _KINDS)
    return sorted(known, key=lambda entry: (entry.distribution, _KINDS.index(entry.kind)))


def _row(entry: _plugins.Entry) -> dict[str, Any]:
    row: dict[str, Any] = {**vars(entry), "hooks": [], "summary": "", "error": None}
    try:
        _plugins.find(entry.kind, entry.name)
        if entry.kind == "recipe":
            row["summary"] = plain(read_file(find_recipe(entry.name))).get("description", "")
        elif entry.kind == "command":
            row["summary"] = entry.load().get_short_help_str(80)
        else:
            component = _plugins.checked(entry.kind, entry.name, entry.load())
            row |= {
                "hooks": _plugins.implemented_hooks(component),
                "summary": summary_of(component),
            }
    except InputError as error:
        row["error"] = error.cause
    return row


def _show_settings(title: str, component: type) -> None:
    click.secho(title, bold=True)
    click.echo(f"{inspect.getdoc(component)}\n")
    for setting in settings_of(component):
        click.echo(
            f"  {click.style(setting.name, bold=True)} = {setting.default}  ({setting.type})"
        )
        if setting.doc:
            click.echo(
                textwrap.fill(setting.doc, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
            )
    click.echo()
