"""Add what has become public to tests/public_surface.txt. No line ever leaves that file.

Each line is one promise: a name, a parameter, a hook's argument, an entry point, a recipe key and
its default, a bundled recipe's table, a flag or a JSON field.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints, is_typeddict

import click
from click.testing import CliRunner

import rcp
from rcp import _plugins
from rcp._cli import main
from rcp._hooks import SPECS, hook_names, required_hooks
from rcp._recipe.reference import settings_of
from rcp._recipe.source import Head
from rcp._recipe.train import Train
from rcp.testing import Finding
from rcp_perf.bench import Report as BenchReport
from rcp_slurm.commands import Report as SlurmReport
from rcp_text.documents import Tokenized
from rcp_text.pairs import Corpus
from rcp_text.records import Records
from rcp_torch.foreign import Inert

ROOT = Path(__file__).resolve().parents[1]
FILE = ROOT / "tests/public_surface.txt"
GROUPS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
# Tables whose keys are the data's, a plugin's or a library's, and not rcp's.
_OPEN = ("counts", "kernels", "versions", "state", "files", "settings", "published")
# Their constructors are private: a function or a class method gives them.
_MADE_BY_RCP = (rcp.ResolvedRecipe, rcp.TrainedRun, Corpus, Inert, Records, Tokenized)


def public_modules() -> list[str]:
    """Those of core and the two bases that have an `__all__`."""
    sources = (ROOT / "core/src", *ROOT.glob("plugins/base-*/src"))
    return sorted(
        ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        for source in sources
        for file in source.rglob("*.py")
        if re.search(r"^__all__ = ", file.read_text("utf-8"), re.MULTILINE)
    )


def surface() -> set[str]:
    return {*_python(), *_hooks(), *_settings(), *_recipes(), *_commands(), *_json()}


def _python() -> Iterator[str]:
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            value, title = getattr(module, name), f"python {module.__name__}.{name}"
            yield title
            if inspect.isclass(value) and value is not rcp.Engine:  # That one is provisional.
                yield from _members(title, value)
            elif inspect.isfunction(inspect.unwrap(value)):
                yield from _parameters(title, value)


def _members(title: str, kind: type) -> Iterator[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("rcp")]
    if own and kind not in _MADE_BY_RCP:
        with contextlib.suppress(ValueError):
            yield from _parameters(title, kind)
    for base in own:
        stored = (
            node.attr
            for node in ast.walk(ast.parse(inspect.getsource(base)))
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if getattr(node.value, "id", "") == "self"
        )
        for name in {*vars(base), *inspect.get_annotations(base), *stored}:
            if not name.startswith("_"):
                yield f"{title}.{name}"
                if inspect.isroutine(member := getattr(kind, name, None)) and callable(member):
                    yield from _parameters(f"{title}.{name}", member)


def _parameters(title: str, function: Any) -> Iterator[str]:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        where = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else f"argument {place + 1}"
        plain = isinstance(parameter.default, int | float | str | tuple | None)
        default = f" = {parameter.default!r}" if plain else " = ..."
        is_required = parameter.default is parameter.empty
        yield f"{title}: {where} {parameter.name}{'' if is_required else default}"


def _hooks() -> Iterator[str]:
    for kind, spec in SPECS.items():
        for name in hook_names(kind):
            yield f"hook {kind}.{name}{'' if name in required_hooks(kind) else ', optional'}"
            for argument in list(inspect.signature(getattr(spec, name)).parameters)[1:]:
                yield f"hook {kind}.{name}: {argument}"


def _settings() -> Iterator[str]:
    tables: dict[str, type] = {"top": Head, "train": Train}
    for kind in _plugins.KINDS:
        for name in GROUPS[f"rcp.{kind}"]:
            yield f"entry point rcp.{kind}: {name}"
            if kind in SPECS:
                tables[f"{kind} {name}"] = _plugins.component_class(kind, name)
    for table, component in tables.items():
        free = {f.name for f in dataclasses.fields(component) if f.metadata.get("operational")}
        for setting in settings_of(component):
            title = f"setting {table}: {setting.name}"
            yield f"{title} = {setting.default}{', operational' * (setting.name in free)}"
            yield from (
                f"{title} takes {one}" for one in re.split(r",? or (?=[a\"t])", setting.type)
            )


def _recipes() -> Iterator[str]:
    """A run of a bundled recipe could not resume if the recipe had changed."""
    for file in ROOT.glob("recipes/*.toml"):
        recipe = tomllib.loads(file.read_text("utf-8"))
        for profile, tables in {"paper": recipe, **recipe.get("profiles", {})}.items():
            for name in tables.keys() - {"profiles", "published", "description"}:
                value = json.dumps(tables[name], sort_keys=True)
                yield f"recipe {file.stem} {profile}: {name} = {value}"


def _commands() -> Iterator[str]:
    def flags(title: str, command: click.Command) -> Iterator[str]:
        yield title
        for parameter in command.params:
            is_option = isinstance(parameter, click.Option)
            for name in parameter.opts if is_option else [parameter.human_readable_name]:
                yield f"{title} {name}{', required' * parameter.required}"
        for name, inner in getattr(command, "commands", {}).items():
            yield from flags(f"{title} {name}", inner)

    context, outside = click.Context(main), {e.name for e in _plugins.of_kind("command")}
    for name in set(main.list_commands(context)) - (outside - GROUPS["rcp.command"].keys()):
        yield from flags(f"command rcp {name}", main.get_command(context, name))


def _json() -> Iterator[str]:
    def fields(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, list):
            for item in value:
                yield from fields(item, path)
        for key, item in value.items() if isinstance(value, dict) else ():
            yield f"json {path}{key}"
            yield from () if key in _OPEN else fields(item, f"{path}{key}.")

    def declared(kind: type, path: str) -> Iterator[str]:
        for key, hint in get_type_hints(kind).items():
            yield f"json {path}{key}"
            yield from declared(hint, f"{path}{key}.") if is_typeddict(hint) else ()

    # These take too long to run here, or need a cluster.
    reports = {"bench": BenchReport, "slurm status": SlurmReport, "plugins check": Finding}
    for name, report in reports.items():
        yield from declared(report, f"rcp {name}: ")

    def printed(*arguments: str) -> str:
        outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        return outcome.stdout

    toy = str(ROOT / "tests/toy.toml")
    with tempfile.TemporaryDirectory() as scratch:
        printed("run", toy, f"--out={scratch}", "-n1", "--set=engine.device=cpu")
        for file in Path(scratch).rglob("*.json"):
            if file.name != "engine.json":
                yield from fields(json.loads(file.read_bytes()), f"{file.name}: ")
        yield from fields(rcp.open_run(scratch).metrics, "metrics.jsonl: ")
        commands = {"plan": [toy], "data": [toy], "eval": [scratch], "compare": [scratch]}
        for name, arguments in {**commands, "recipes": [], "plugins list": []}.items():
            output = printed(*name.split(), *arguments, "--json")
            yield from fields(json.loads(output), f"rcp {name}: ")


if __name__ == "__main__":
    promised, now = set(FILE.read_text("utf-8").splitlines()), surface()
    FILE.write_text("".join(f"{line}\n" for line in sorted(promised | now)), "utf-8")
    sys.exit("\n".join(f"no longer holds: {line}" for line in sorted(promised - now)) or None)
