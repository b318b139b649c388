"""`rcp import` and `rcp export`."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import click

from rcp._cli import options
from rcp._console import Console
from rcp._errors import InputError
from rcp._recipe.source import Source
from rcp._run.disk import writing
from rcp._run.folder import RunFolder
from rcp._run.state import State
from rcp._run.stored import StoredRun
from rcp._training.exporting import export_run
from rcp._training.loading import blank_task
from rcp._training.saving import save_alone
from rcp._types import Context

_out = click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", required=True, help="A new folder."
)


@click.command("import")
@options.recipe
@click.argument("checkpoint", type=click.Path(exists=True, path_type=Path))
@_out
@options.profile
@options.overrides
def import_(
    recipe: str, checkpoint: Path, out: Path, profile: str | None, overrides: tuple[str, ...]
) -> None:
    """Make a run folder from CHECKPOINT, written by the project that RECIPE reproduces.

    Sizes come from the checkpoint. No code in it is run.
    """
    console = Console()
    resolved = Source(recipe, overrides).resolve(profile)
    model = resolved.stages[-1]["model"]
    if not model.implements("import_checkpoint"):
        raise InputError(
            f"the model '{model.use}' has no `import_checkpoint` hook",
            "To start from the weights of an rcp run, set train.init_from.",
        )
    with _new_folder(out) as aside:
        folder = RunFolder(aside)
        folder.claim()
        context = Context(resolved.seed, folder.assets, console.say)
        imported = model.call("import_checkpoint", path=checkpoint, context=context)
        fixed = [f"{key}={json.dumps(value)}" for key, value in imported.settings.items()]
        resolved = Source(recipe, [*fixed, *overrides]).resolve(profile)
        task = blank_task(resolved.stages[-1], resolved.seed, folder.assets)
        task.engine.set_weights(imported.weights, str(checkpoint))
        save_alone(task.engine, folder, State(stage=len(resolved.stages) - 1))
        folder.write_recipe(resolved, folder.recipe_file)
    name = shlex.quote(str(out))
    console.say(f"Imported {task.parameters:,} parameters into {out}. Next:")
    console.say(f"  rcp generate {name} < input.txt\n  rcp eval {name} --set data.test=PATH")


@click.command()
@options.run_folder
@_out
@click.option(
    "--format",
    "layout",
    metavar="NAME",
    help="safetensors, or one of the model's own formats. Default: the model's usual one.",
)
@options.checkpoint
@options.overrides
def export(
    run: Path, out: Path, layout: str | None, checkpoint: str | None, overrides: tuple[str, ...]
) -> None:
    """Write RUN's model for use elsewhere, with a model card, and check it by loading it again."""
    stored = StoredRun.open(run, Console().say, checkpoint, overrides)
    with _new_folder(out) as aside:
        contents = export_run(stored, layout, aside)
    Console().say(f"Exported to {out}: {contents}")


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """A folder that takes the name `path` only once it is complete."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists", "Choose a new or empty folder with --out.")
    aside = path.absolute().with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            aside.mkdir(parents=True)
        yield aside
        with writing(path):
            aside.replace(path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
