"""`rcp plugins`."""

from __future__ import annotations

import inspect
import itertools
import shlex
import shutil
import sys
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from rcp import _scaffold
from rcp._checking.entries import Inspected, inspected, listed, named
from rcp._checking.findings import Finding
from rcp._cli import options
from rcp._console import printable
from rcp._hooks import SPECS
from rcp._recipe.reference import settings_of
from rcp._recipe.train import Train
from rcp._run.disk import to_json

_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow", "advice": "yellow"}


@click.group()
def plugins() -> None:
    """List, describe, start and check plugins."""


@plugins.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List what each plugin adds, with its hooks, or its error if it is broken."""
    results = [inspected(entry) for entry in listed()]
    if as_json:
        click.echo(to_json([_row(result) for result in results], 2), nl=False)
        return
    width = max((len(result.entry.name) for result in results), default=0)
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for owner, group in itertools.groupby(results, _owner):
        click.secho(printable(owner), bold=True)
        for result in group:
            head = printable(f"  {result.entry.kind:<10} {result.entry.name:<{width}}  ")
            if result.error:
                error = printable(f"BROKEN: {result.error}").replace("\n", "\n" + " " * len(head))
                click.echo(head + click.style(error, fg="red"))
                continue
            hooks = f"[{', '.join(result.hooks)}] " if result.hooks else ""
            room = max(columns - len(head) - len(hooks), 3)
            summary = textwrap.shorten(printable(result.summary), room, placeholder="...")
            click.echo(head + click.style(hooks, dim=True) + summary)


@plugins.command()
@click.argument("name")
def show(name: str) -> None:
    """Describe NAME and its settings: a distribution, a component, KIND:NAME, or `train`."""
    if name == "train":
        _show_settings("[train]", Train)
        return
    results = [inspected(entry) for entry in named(name)]
    for result in results:
        entry, owner = result.entry, _owner(result)
        if result.error:
            continue
        if entry.kind in SPECS:
            hooks = ", ".join(result.hooks)
            title = f'[{entry.kind}] use = "{entry.name}"  ({owner}; hooks: {hooks})'
            _show_settings(title, result.loaded)
        else:
            click.secho(f"{entry.kind} {entry.name}  ({owner})", bold=True)
            click.echo(f"{printable(result.summary)}\n")
    for error in filter(None, (result.error for result in results)):
        raise error


@plugins.command()
@click.argument("name")
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(_scaffold.KINDS),
    multiple=True,
    required=True,
    help="What the plugin adds; repeatable. `recipe` is a whole task, from data to scores.",
)
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Default: ./rcp-NAME.")
def new(name: str, kinds: tuple[str, ...], out: Path | None) -> None:
    """Write the package rcp-NAME, with a working component, recipe and test."""
    scaffold = _scaffold.Scaffold.of(name, kinds)
    folder = out or Path(scaffold.distribution)
    files = scaffold.write(folder)
    # Without the dot, pip would take a missing folder for a name on the index.
    path = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    click.echo("\n  ".join([f"Wrote {folder}:", *files]))
    click.echo(
        f"\nNext:\n  pip install -e {path}\n  rcp run {scaffold.name}\n"
        f"  rcp plugins check {scaffold.name}"
    )


@plugins.command()
@click.argument("name")
@click.option("--recipe", metavar="RECIPE", help="Try it in this recipe. Default: its own ones.")
@click.option("--profile", metavar="NAME", help="Default: check or demo, if the recipe has one.")
@options.overrides
@click.option(
    "-n",
    "--processes",
    type=click.IntRange(1),
    default=2,
    metavar="N",
    help="Compare one process with so many. Default: 2; 1 skips that.",
)
@click.option(
    "--prompt",
    "prompts",
    metavar="TEXT",
    multiple=True,
    help="For trying a sampler; repeatable. Default: the evaluator's first prompts.",
)
@options.as_json
def check(name: str, as_json: bool, **chosen: Any) -> None:
    """Try NAME against the contracts: a distribution, a component, KIND:NAME, or a recipe.

    It trains for a few updates in a temporary folder. The exit status is 1 if one is broken.
    """
    from rcp._checking import suite

    findings: list[Finding] = []
    for finding in suite.check(name, suite.Options(**chosen)):
        if not as_json:
            if not findings or finding.subject != findings[-1].subject:
                click.secho(printable(finding.subject), bold=True)
            status = click.style(finding.status, fg=_COLOURS[finding.status])
            click.echo(printable(str(finding)).replace(finding.status, status, 1))
        findings.append(finding)
    counts: Counter[str] = Counter(finding.status for finding in findings)
    if as_json:
        click.echo(to_json([asdict(finding) for finding in findings], 2), nl=False)
    else:
        click.echo("\n" + ", ".join(f"{counts[s]} {s}" for s in _COLOURS if counts[s]))
    sys.exit(1 if counts["failed"] else 0)


def _owner(result: Inspected) -> str:
    return f"{result.entry.distribution} {result.entry.version}"


def _row(result: Inspected) -> dict[str, Any]:
    names = ("kind", "name", "target", "distribution", "version")
    return {name: getattr(result.entry, name) for name in names} | {
        "hooks": list(result.hooks),
        "summary": result.summary,
        "error": result.error and result.error.cause,
    }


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
