"""`rcp slurm`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TypedDict

import click

import rcp
from rcp_slurm.queue import Submission, call

_run = click.argument("run", type=click.Path(path_type=Path))


class Report(TypedDict):
    """What `status --json` prints."""

    job: str
    state: str
    requeues: int
    status: str | None
    checkpoint: str | None
    error: str | None


@click.group()
def slurm() -> None:
    """Follow, query and cancel a run that was submitted with --launcher slurm."""


@slurm.command()
@_run
def follow(run: Path) -> None:
    """Show the job's output until it ends, and exit with its status. Ctrl-C leaves it running."""
    sys.exit(_submission(run).follow())


@slurm.command()
@_run
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(run: Path, as_json: bool) -> None:
    """Show the state of the job and of the run. The exit status is not 0 if either has failed."""
    submission = _submission(run)
    state, result = submission.state(), submission.result()
    saved = sorted(path.name for path in run.glob("checkpoints/step-*"))
    report: Report = {
        "job": submission.id,
        "state": state.name,
        "requeues": state.requeues,
        "status": result.get("status"),
        "checkpoint": saved[-1] if saved else None,
        "error": result.get("error"),
    }
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        progress = f"saved at {saved[-1]}" if saved else "nothing saved"
        click.echo(submission.describe(state))
        click.echo(f"Run: {report['status'] or 'unfinished'}, {progress}")
        if report["error"]:
            click.echo(report["error"])
    sys.exit(submission.exit_status(state))


@slurm.command()
@_run
@click.option("--now", is_flag=True, help="Do not wait for it to save.")
def cancel(run: Path, now: bool) -> None:
    """Make the job save and end. The same `rcp run` goes on from there."""
    submission = _submission(run)
    state = submission.state()
    if not state.is_active:
        click.echo(f"{submission.describe(state)}. There is nothing to cancel.", err=True)
    elif now or state.name != "RUNNING":
        call("scancel", submission.id)
        click.echo(f"Cancelled job {submission.id}.", err=True)
    elif submission.stop(state):
        click.echo(f"Job {submission.id} will save after its current update, and end.", err=True)
    else:
        click.echo(f"Job {submission.id} is stopping. --now ends it without saving.", err=True)


def _submission(run: Path) -> Submission:
    if not (found := Submission.find(run)):
        raise rcp.InputError(
            f"{run} is not the folder of a submitted run",
            "Submit one with `rcp run --launcher slurm`.",
        )
    return found
