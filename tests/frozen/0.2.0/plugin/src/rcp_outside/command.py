"""The command `rcp outside`."""

import json
from pathlib import Path

import click

import rcp


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
def command(run):
    """Print the training loss of the run folder RUN, as CSV."""
    file = run / "metrics.jsonl"
    if not file.is_file():
        raise rcp.InputError(f"{run} has no metrics.jsonl", "Give a folder that `rcp run` wrote.")
    click.echo("step,loss")
    # A run that is still going may be halfway through its last line.
    for row in map(json.loads, file.read_bytes().split(b"\n")[:-1]):
        if row["split"] == "train":
            click.echo(f"{row['step']},{row['loss']}")
