"""`rcp sweep`."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import tomli

import rcp
from rcp_workbench import terminal
from rcp_workbench.compare import print_comparison
from rcp_workbench.comparison import Comparison
from rcp_workbench.runs import Run, is_run
from rcp_workbench.sweep.file import Sweep, read_sweep, suggest
from rcp_workbench.sweep.local import run_here
from rcp_workbench.sweep.slurm import active_jobs, fits_an_array, submit, wait_for
from rcp_workbench.sweep.trials import Trial, expand


@click.command()
@click.argument("source", metavar="SWEEP", type=click.Path())
@click.option("--profile", metavar="NAME", help="The size of every trial.")
@click.option("--grid", metavar="KEY=A,B", multiple=True, help="Values to try; repeatable.")
@click.option("--seeds", metavar="1,2,3", help="Run each point of the grid with each seed.")
@click.option("--set", "fixed", metavar="KEY=VALUE", multiple=True, help="Fix a setting.")
@click.option("--only", metavar="CASE", multiple=True, help="Run just this case; repeatable.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Default: runs/NAME-PROFILE-sweep.",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Trials at once, sharing the GPUs and cores. Default: 1, or no limit with --slurm.",
)
@click.option("-n", "--processes", type=click.IntRange(1), metavar="N", help="For each trial.")
@click.option("--slurm", is_flag=True, help="Submit a job array: --set launch.use=slurm.")
@click.option("--dry-run", is_flag=True, help="List the trials and their states, and run nothing.")
def sweep(
    source: str,
    profile: str | None,
    grid: tuple[str, ...],
    seeds: str | None,
    fixed: tuple[str, ...],
    only: tuple[str, ...],
    out: Path | None,
    jobs: int | None,
    processes: int | None,
    slurm: bool,
    dry_run: bool,
) -> None:
    """Run a grid of settings over seeds, here or on SLURM.

    SWEEP is a sweep file, a bundled sweep, or a recipe with --grid or --seeds. The same command
    does only the unfinished trials, and resumes any that was interrupted.
    """
    plan = read_sweep(source)
    plan = replace(plan, profile=profile or plan.profile)
    axes = dict(_axis(text) for text in [*grid, *([] if seeds is None else [f"seed={seeds}"])])
    if not axes and not any(case.name or case.grid for case in plan.cases):
        raise rcp.InputError(f"{source} has nothing to vary", "Add --grid KEY=A,B or --seeds 1,2.")
    out = out or Path("runs", "-".join(filter(None, [plan.name, plan.profile, "sweep"])))
    if is_run(out) or out.is_file():
        raise rcp.InputError(f"{out} is a file or a single run", "Choose another --out.")
    settings = dict(map(_assignment, [*fixed, *["launch.use=slurm"] * slurm]))
    # A fixed key of the grid is an axis with one value, so that its trials keep their names.
    for key in settings.keys() & {*axes, *(key for case in plan.cases for key in case.grid)}:
        values = _axis(f"{key}={settings[key]}")[1]
        settings[key] = values[0] if len(values) == 1 else settings[key]
    trials = _selected(expand(plan, out, settings, axes), only, plan)
    left = [trial for trial in trials if trial.state != "finished"]
    if dry_run:
        terminal.show(terminal.table([["state", "trial"], *([t.state, t.name] for t in trials)]))
    terminal.say(f"{out}: {len(trials)} trials, {len(trials) - len(left)} finished.")
    for trial in left:
        if not trial.origin or trial.origin not in left:
            trial.recipe.check_inputs()
    if dry_run:
        return
    status = 0
    if left:
        _check_place(plan, left[0])
        if all(map(fits_an_array, left)):
            submit(left, jobs, processes)
            if not left[0].launch["wait"]:
                terminal.say("The same command will submit what is left, or show the scores.")
                return
            wait_for(out)
            status = int(any(trial.state != "finished" for trial in left))
        else:
            status = run_here(left, jobs or 1, processes)
    _conclude(trials, out, show_scores=status < 128)
    sys.exit(status)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip() or not value:
        raise rcp.InputError(f"'{text}' is not of the form KEY=VALUE", "For example: seed=1")
    return key.strip(), value


def _axis(text: str) -> tuple[str, list[Any]]:
    key, values = _assignment(text)
    try:
        return key, tomli.loads(f"values = [{values}]")["values"]
    except (ValueError, RecursionError):
        return key, [value.strip() for value in values.split(",")]


def _selected(trials: list[Trial], only: Sequence[str], plan: Sweep) -> list[Trial]:
    """The trials of these cases, and those that they start from."""
    names = [case.name for case in plan.cases if case.name]
    for name in only:
        if name not in names:
            raise rcp.InputError(f"{plan.source} has no case '{name}'", suggest(name, names))
    kept: set[Trial | None] = set()
    for trial in reversed(trials):
        if not only or trial.case in only or trial in kept:
            kept |= {trial, trial.origin}
    return [trial for trial in trials if trial in kept]


def _check_place(plan: Sweep, trial: Trial) -> None:
    recipe, is_elsewhere = trial.recipe, trial.launch["use"] == "slurm"
    if not (plan.profile or is_elsewhere or len(recipe.profiles) == 1 or rcp.visible_gpus()):
        raise rcp.InputError(
            "there is no GPU, and a sweep does not choose a smaller size by itself",
            f"Choose one with --profile: {', '.join(recipe.profiles)}.",
        )
    if active := active_jobs(trial.out):
        raise rcp.InputError(
            f"this sweep is still queued or running, as job {', '.join(active)}",
            f"Wait for it, or stop it with `scancel {' '.join(active)}`.",
        )


def _conclude(trials: Sequence[Trial], out: Path, show_scores: bool) -> None:
    states = {trial: trial.state for trial in trials}
    finished: dict[str, list[Run]] = {}
    for trial in trials:
        if states[trial] == "finished" and show_scores:
            finished.setdefault(trial.case, []).append(Run(trial.folder))
    # Cases that are judged alike share a table; different tasks get one each.
    tables: dict[Any, list[str]] = {}
    for case, runs in finished.items():
        tables.setdefault((runs[0].best_rule, runs[0].fingerprint("valid")), []).append(case)
    for cases in tables.values():
        if len(tables) > 1:
            click.echo(f"{', '.join(cases)}:")
        print_comparison(Comparison([run for case in cases for run in finished[case]]))
        click.echo()
    counts = Counter(states.values())
    if counts.keys() == {"finished"}:
        terminal.say(f"All trials are finished. Next:\n  rcp report {shlex.quote(str(out))}")
    else:
        tally = ", ".join(f"{count} {state}" for state, count in counts.items())
        terminal.say(f"Trials: {tally}. Run the same command to go on.")
