"""What is known of each entry point once it is imported: its hooks, or why it is broken."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rcp import _plugins
from rcp._errors import InputError, suggest
from rcp._hooks import SPECS
from rcp._plugins import KINDS, Entry
from rcp._recipe.files import find_recipe
from rcp._recipe.layers import plain, read_file
from rcp._recipe.reference import summary_of


@dataclass(frozen=True)
class Inspected:
    entry: Entry
    loaded: Any = None
    hooks: tuple[str, ...] = ()
    summary: str = ""
    error: InputError | None = None


def listed() -> list[Entry]:
    """Every entry that users choose from, by distribution and then by kind."""
    order = {kind: number for number, kind in enumerate(KINDS)}
    entries = (entry for entry in _plugins.installed() if entry.kind != "provides")
    return sorted(entries, key=lambda e: (e.distribution, order.get(e.kind, len(order)), e.kind))


def named(name: str) -> list[Entry]:
    """A distribution's entries, with or without its `rcp-`; else those of NAME or KIND:NAME."""
    entries = listed()
    owners = (_plugins.normal(name), _plugins.normal(f"rcp-{name}"))
    found = [entry for entry in entries if _plugins.normal(entry.distribution) in owners]
    found = found or [e for e in entries if name in (e.name, f"{e.kind}:{e.name}")]
    if not found:
        for kind in KINDS:
            _plugins.refuse_if_left_out(kind, name.removeprefix(f"{kind}:"))
        names = {known for entry in entries for known in (entry.name, entry.distribution)}
        raise InputError(
            f"nothing installed is named '{name}'",
            f"{suggest(name, names)} Install a new plugin first: pip install -e DIR",
        )
    return found


def inspected(entry: Entry) -> Inspected:
    try:
        return _inspected(entry)
    except InputError as error:
        return Inspected(entry, error=error)
    except Exception as error:
        # Finding a recipe in a subpackage imports the packages above it.
        return Inspected(entry, error=InputError(f"{type(error).__name__}: {error}"))


def built_in_commands() -> list[str]:
    from rcp._cli import _BUILT_IN

    return list(_BUILT_IN)


def _inspected(entry: Entry) -> Inspected:
    if entry.kind == "metadata":
        raise InputError(f"cannot read {entry.name}", f"Reinstall {entry.distribution}.")
    if entry.kind not in KINDS:
        raise InputError(
            f"rcp {_plugins.core_version()} has no entry-point group 'rcp.{entry.kind}'",
            f"{suggest(entry.kind, KINDS)} Or the plugin needs a newer rcp.",
        )
    if entry.kind == "command" and entry.name in built_in_commands():
        raise InputError(f"rcp has its own command '{entry.name}', which wins", "Rename this one.")
    _plugins.find(entry.kind, entry.name)
    if entry.kind in SPECS:
        component = _plugins.checked(entry.kind, entry.name, entry.load())
        hooks = tuple(_plugins.implemented_hooks(component))
        return Inspected(entry, component, hooks, summary_of(component))
    if entry.kind == "command":
        command = entry.load()
        return Inspected(entry, command, summary=command.get_short_help_str(80))
    description = plain(read_file(find_recipe(entry.name))).get("description", "")
    return Inspected(entry, summary=str(description))
