"""Submitting trials as SLURM job arrays, one node for each trial."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import rcp
from rcp_workbench import terminal
from rcp_workbench.files import write_text
from rcp_workbench.sweep.trials import Trial

# SLURM's default MaxArraySize allows indices up to 1000.
_LARGEST_ARRAY = 1000
_SCRIPT = """\
#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

case $SLURM_ARRAY_TASK_ID in
{trials}
esac

# Near the time limit the trial saves and exits with 138 (128 + SIGUSR1), and is queued again.
"$@" &
trial=$!
trap 'kill -USR1 $trial' USR1
trap 'kill -TERM $trial' TERM
# A signal ends `wait` early, and the trial may still be saving.
while kill -0 $trial 2>/dev/null; do wait $trial; done
wait $trial
status=$?
if [ $status = 138 ]; then
  scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
fi
exit $status
"""


def submit(
    trials: Sequence[Trial], jobs: int | None, options: Sequence[str], sbatch: Sequence[str]
) -> None:
    """Trials that start from another's weights get an array of their own, which waits for it."""
    if not shutil.which("sbatch"):
        raise rcp.InputError("sbatch is not on PATH", "Run this on the cluster, or drop --slurm.")
    out = trials[0].out.absolute()
    logs = str(out / "slurm").replace("%", "%%")
    elements: dict[Trial | None, str] = {}
    submitted: list[str] = []
    for array in _arrays(trials):
        script = out / "slurm" / f"array-{len(submitted) + 1}.sh"
        write_text(script, script_of(array, options))
        arguments = [
            f"--job-name={out.name}",
            f"--output={logs}/%A_%a.log",
            *sbatch,
            f"--array=0-{len(array) - 1}{f'%{jobs}' if jobs else ''}",
        ]
        if awaited := elements.get(array[0].origin):
            arguments += [f"--dependency=afterok:{awaited}", "--kill-on-invalid-dep=yes"]
        done = _call("sbatch", "--parsable", *arguments, str(script))
        if done.returncode or not done.stdout.strip():
            raise rcp.InputError(
                f"sbatch submitted nothing for {script}: {done.stderr.strip()}",
                "Give what your cluster needs, such as --sbatch=--partition=gpu.",
            )
        job = done.stdout.strip().splitlines()[-1].partition(";")[0]
        submitted.append(job)
        write_text(out / "slurm" / "jobs", "\n".join(submitted) + "\n")
        elements |= {trial: f"{job}_{index}" for index, trial in enumerate(array)}
        terminal.say(f"Submitted {len(array)} trial(s) as job array {job}.")


def script_of(array: Sequence[Trial], options: Sequence[str]) -> str:
    lines = (f"  {n}) set -- {shlex.join(t.command(options))} ;;" for n, t in enumerate(array))
    return _SCRIPT.format(trials="\n".join(lines))


def active_jobs(out: Path) -> list[str]:
    """The sweep's arrays that are still queued or running."""
    file = out / "slurm" / "jobs"
    if not file.is_file() or not shutil.which("squeue"):
        return []
    # All of the user's jobs are asked for, since squeue fails on a number that it has forgotten.
    done = _call("squeue", "--me", "--noheader", "--format=%F")
    if done.returncode:
        raise rcp.RunError(
            f"cannot tell whether this sweep is still queued: {done.stderr.strip()}",
            f"Try again; or, if you know that it is not, remove {file}.",
        )
    return [job for job in file.read_text().split() if job in done.stdout.split()]


def _arrays(trials: Sequence[Trial]) -> list[list[Trial]]:
    """An origin comes before what starts from it, so its array is submitted first."""
    by_origin: dict[Trial | None, list[Trial]] = {}
    for trial in trials:
        by_origin.setdefault(trial.origin if trial.origin in trials else None, []).append(trial)
    return [
        group[start : start + _LARGEST_ARRAY]
        for group in by_origin.values()
        for start in range(0, len(group), _LARGEST_ARRAY)
    ]


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
