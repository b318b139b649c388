"""A run's job, through SLURM's own commands. None of them needs the accounting database."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import rcp

OUTPUT = "slurm.log"
_SCRIPT = "job.sbatch"
_RECORD = "slurm.json"
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", "FORGOTTEN"),
)
_OF_A_JOB = re.compile(r"SLURM_(?!CONF|JWT|CLUSTERS)")
# A controller serves everyone, and should not be asked every second for days.
_LONGEST_PAUSE_SECONDS = 30


def call(*command: str, cwd: Path | None = None) -> str:
    # A job that is submitted from inside another would inherit that one's shape.
    environment = {name: value for name, value in os.environ.items() if not _OF_A_JOB.match(name)}
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True}
    try:
        done = subprocess.run(command, cwd=cwd, env=environment, errors="replace", **streams)
    except FileNotFoundError:
        raise rcp.InputError(
            f"there is no {command[0]} on this machine",
            "Run this on the cluster's login node, or install SLURM's commands (apt-get install"
            " slurm-client). With --dry-run, rcp prints the script instead.",
        ) from None
    if done.returncode:
        raise rcp.RunError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def sbatch(
    folder: Path, name: str, script: str, options: Sequence[str], output: str = OUTPUT
) -> str:
    """Keep the script in `folder`, beside its output, submit it, and return the job's number."""
    # A directive could not hold a line break, so the whole path goes among the arguments.
    path = os.path.realpath(folder)
    pattern = f"{path.replace('%', '%%')}/{output}"
    if "\\" in path:  # SLURM's versions differ on how to escape that.
        file = output.replace("%A_%a", "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}")
        redirection = f"\nexec >>{shlex.quote(path)}/{file} 2>&1\nset -e\n"
        pattern, script = os.devnull, script.replace("\nset -e\n", redirection, 1)
    rcp.write_whole(folder / name, os.fsencode(script))
    try:
        answer = call("sbatch", "--parsable", f"--output={pattern}", *options, name, cwd=folder)
    except rcp.RunError as error:
        remedy = f"Check the [launch] settings against {folder / name}."
        raise rcp.InputError(error.cause, remedy) from None
    if not (numbers := re.findall(r"(?<!\S)(\d+)(?:;\S*)?\s*$", answer, re.MULTILINE)):
        raise rcp.RunError(
            "sbatch did not answer with a job's number",
            "See with `squeue --me` whether it was submitted, before you try again.",
        )
    return numbers[-1]


@dataclass(frozen=True)
class State:
    name: str
    """SLURM's, or `FORGOTTEN` once it has dropped the job from memory."""
    reason: str = ""
    requeues: int = 0
    exit_status: int = 0

    @classmethod
    def of(cls, job_id: str, submitted_in: Path | None = None) -> State:
        try:
            answer = call("scontrol", "show", "job", job_id)
        except rcp.RunError as error:
            if "Invalid job id" in error.cause:
                return cls("FORGOTTEN")
            raise
        # A copied folder, or a number that SLURM has given out again, leads to another run's job.
        if submitted_in and f"WorkDir={os.path.realpath(submitted_in)}\n" not in answer:
            return cls("FORGOTTEN")
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", answer)))
        code, signal = map(int, fields["ExitCode"].split(":"))
        reason = fields["Reason"].replace("None", "")
        status = code or (128 + signal if signal else 0)
        return cls(fields["JobState"], reason, int(fields["Restarts"]), status)

    @property
    def is_active(self) -> bool:
        return self.name not in _ENDED


@dataclass(frozen=True)
class Submission:
    folder: Path
    id: str
    output_start: int = 0
    """Where this job's output begins, after that of earlier ones."""
    stopped_at_requeue: int | None = None
    """How often the job had been requeued when it was asked to save and end."""

    @classmethod
    def submit(cls, folder: Path, script: str, options: Sequence[str]) -> Submission:
        """The script's `options` are repeated as arguments, which alone beat `SBATCH_*`."""
        with (folder / OUTPUT).open("ab") as output:
            start = output.tell()
        submission = cls(folder, sbatch(folder, _SCRIPT, script, options), start)
        submission._record()
        return submission

    @classmethod
    def find(cls, folder: Path) -> Submission | None:
        record = _read(folder / _RECORD)
        if not str(record.get("id")).isdecimal():
            return None
        start = record.get("output_start", 0)
        return cls(folder, str(record["id"]), start, record.get("stopped_at_requeue"))

    def stop(self, state: State) -> bool:
        """Ask the job to save and end, but only once: a second SIGINT would end it unsaved."""
        if self.stopped_at_requeue == state.requeues:
            return False
        call("scancel", "--batch", "--signal=INT", self.id)
        replace(self, stopped_at_requeue=state.requeues)._record()
        return True

    def _record(self) -> None:
        record = {key: value for key, value in vars(self).items() if key != "folder"}
        rcp.write_whole(self.folder / _RECORD, json.dumps(record) + "\n")

    def result(self) -> dict[str, Any]:
        return _read(self.folder / "result.json")

    def state(self) -> State:
        return State.of(self.id, self.folder)

    def exit_status(self, state: State) -> int:
        """0 while all is well, or if the run has ended well."""
        if state.name == "FORGOTTEN":
            return 0 if self.result().get("status") in ("finished", "stopped") else 1
        return 0 if state.is_active or state.name == "COMPLETED" else state.exit_status or 1

    def follow(self) -> int:
        """Show the job's output until it has ended for good. Returns its exit status."""
        position, pause, due = self.output_start, 1.0, 0.0
        shown: State | None = None
        while True:
            state = shown
            if time.monotonic() >= due:
                with contextlib.suppress(rcp.RunError):  # The controller may be restarting.
                    state = self.state()
                pause = min(1.1 * pause, _LONGEST_PAUSE_SECONDS)
                due = time.monotonic() + pause
            with contextlib.suppress(FileNotFoundError), (self.folder / OUTPUT).open("rb") as file:
                file.seek(position)
                sys.stderr.write(file.read().decode(errors="replace"))
                position = file.tell()
            if state and state.name != (shown and shown.name) and state.name != "COMPLETING":
                print(self.describe(state), file=sys.stderr, flush=True)
            if (shown := state) and not shown.is_active:
                return self.exit_status(shown)
            time.sleep(0.25)

    def describe(self, state: State) -> str:
        if state.name == "FORGOTTEN":
            return f"Job {self.id}: no longer known to SLURM"
        notes = [
            state.reason if state.name == "PENDING" else "",
            f"exit status {state.exit_status}" if state.name == "FAILED" else "",
            f"requeued {state.requeues} time(s)" if state.requeues else "",
        ]
        return ", ".join(filter(None, [f"Job {self.id}: {state.name.lower()}", *notes]))


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
