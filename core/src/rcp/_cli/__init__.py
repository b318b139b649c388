"""The `rcp` command. A subcommand's module is imported only when it is called."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import click

from rcp import _plugins, _site
from rcp._cli.summaries import summary_of
from rcp._console import printable
from rcp._errors import ExpectedError

_BUILT_IN = {
    "run": ("run:run", "Prepare the data, train and evaluate; or resume."),
    "check": ("check:check", "Validate a recipe without running it."),
    "data": ("data:data", "Prepare a recipe's data alone, and show what the model will see."),
    "plan": ("plan:plan", "Show the size, memory, disk and time that a recipe needs."),
    "eval": ("use:evaluate", "Score a run on a split."),
    "generate": ("use:generate", "Turn lines of standard input into lines of output."),
    "export": ("convert:export", "Write a run's model in another library's layout."),
    "import": ("convert:import_", "Make a run folder from an original project's checkpoint."),
    "plugins": ("plugins:plugins", "List, describe, start and check plugins."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*{**_BUILT_IN, **{entry.name: None for entry in _plugins.of_kind("command")}}]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in _BUILT_IN:
            module, _, name = _BUILT_IN[cmd_name][0].partition(":")
            command = getattr(importlib.import_module(f"rcp._cli.{module}"), name)
        elif cmd_name in self.list_commands(ctx):
            command = _plugins.find("command", cmd_name).load()
        else:
            _plugins.refuse_if_left_out("command", cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, summary) for name, (_, summary) in _BUILT_IN.items()]
        added = (entry for entry in _plugins.of_kind("command") if entry.name not in _BUILT_IN)
        rows += [(entry.name, summary_of(entry)) for entry in added]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            _site.apply_environment()
            return super().invoke(ctx)
        except ExpectedError as error:
            click.echo(printable(f"error: {error}"), err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted. Everything up to the last checkpoint is kept.", err=True)
            sys.stdout.flush()
            # At once: an orderly exit would wait for background threads.
            os._exit(130)


def _version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        click.echo(f"rcp {_plugins.core_version()}")
        ctx.exit()


@click.group("rcp", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version", is_flag=True, expose_value=False, callback=_version, help="Show the version."
)
def main() -> None:
    """Run, resume, change and extend a paper's training, from a TOML recipe."""
