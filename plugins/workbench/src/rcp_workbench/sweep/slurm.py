"""Submitting trials as SLURM job arrays, by the settings of the `slurm` launcher."""

from __future__ import annotations

import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import rcp
from rcp_workbench import terminal
from rcp_workbench.sweep import record
from rcp_workbench.sweep.trials import Trial

# SLURM's default MaxArraySize allows indices up to 1000.
_LARGEST_ARRAY = 1000
_LONGEST_PAUSE_SECONDS = 30


def sbatch_options(trial: Trial, processes: int | None) -> list[str]:
    launcher = trial.recipe.components["launch"]
    return list(launcher.sbatch_options(trial.out.absolute().name, processes))


def submit(
    trials: Sequence[Trial], jobs: int | None, processes: int | None, flags: Sequence[str]
) -> None:
    """Trials that start from another's weights get an array of their own, which waits for it."""
    folder = trials[0].out.absolute() / "slurm"
    elements: dict[Trial | None, str] = {}
    submitted: list[str] = []
    for array in _arrays(trials):
        count = processes or array[0].launch["gpus"] or 1
        script = folder / f"array-{len(submitted) + 1}.sh"
        commands = [trial.command([f"-n{count}", *flags]) for trial in array]
        options = [
            f"--array=0-{len(array) - 1}{f'%{jobs}' if jobs else ''}",
            *sbatch_options(array[0], processes),
        ]
        if awaited := elements.get(array[0].origin):
            options += [f"--dependency=afterok:{awaited}", "--kill-on-invalid-dep=yes"]
        job = array[0].recipe.components["launch"].submit_array(script, commands, options)
        submitted.append(job)
        record.write(trials[0].out, submitted)
        elements |= {trial: f"{job}_{index}" for index, trial in enumerate(array)}
        terminal.say(f"Submitted {len(array)} trial(s) as job array {job}; output in {folder}.")


def wait_for(out: Path) -> None:
    terminal.say("Waiting for the trials. Ctrl-C leaves them running.")
    pause = 1.0
    while active_jobs(out):
        time.sleep(pause := min(1.1 * pause, _LONGEST_PAUSE_SECONDS))


def active_jobs(out: Path) -> list[str]:
    """The sweep's arrays that are still queued or running."""
    jobs = record.read(out).get("jobs")
    if not jobs or not shutil.which("squeue"):
        return []
    # All of the user's jobs are asked for, since squeue fails on a number that it has forgotten.
    command = ["squeue", "--me", "--noheader", "--format=%F"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise rcp.RunError(
            f"cannot tell whether this sweep is still queued: {done.stderr.strip()}",
            f"Try again; or, if you know that it is not, empty `jobs` in {out / record.FILE}.",
        )
    return [job for job in jobs if job in done.stdout.split()]


def _arrays(trials: Sequence[Trial]) -> list[list[Trial]]:
    """An origin comes before what starts from it, so its array is submitted first."""
    alike: dict[tuple[Trial | None, str], list[Trial]] = {}
    for trial in trials:
        awaited = trial.origin if trial.origin in trials else None
        alike.setdefault((awaited, repr(trial.launch)), []).append(trial)
    return [
        group[start : start + _LARGEST_ARRAY]
        for group in alike.values()
        for start in range(0, len(group), _LARGEST_ARRAY)
    ]
