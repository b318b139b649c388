"""The `slurm` launcher. It submits `rcp run`, which comes back here inside the job."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import rcp
from rcp_slurm import queue

_MARK = "RCP_SLURM_JOB"
_DIRECTIVE = re.compile(r"-{1,2}([A-Za-z][\w-]*)([= ].*)?")
_OURS = {
    **dict.fromkeys(("nodes", "N"), "launch.nodes"),
    **dict.fromkeys(("ntasks", "n", "ntasks-per-node"), "-n"),
    **dict.fromkeys(("time", "t"), "launch.time"),
    **dict.fromkeys(("cpus-per-task", "c"), "launch.cpus_per_task"),
    **dict.fromkeys(("array", "a"), "rcp sweep"),
    **dict.fromkeys(("output", "o", "error", "e", "chdir", "D", "open-mode"), "--out"),
    **dict.fromkeys(("wait", "W"), "launch.wait"),
    **dict.fromkeys(("requeue", "no-requeue"), "launch.requeue"),
    "signal": "launch.warning_seconds",
}
_SLURM_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,6})(?::(\d\d))?(?::(\d\d))?")


@dataclass(frozen=True)
class Slurm:
    """Submit the run with sbatch. Before the time limit it saves, and goes back into the queue."""

    partition: str | None = None
    """The queue."""
    account: str | None = None
    """The account to charge."""
    nodes: int = 1
    """How many machines. They share the run folder."""
    gpus: int = 0
    """GPUs on each node, and so processes on each, unless `-n` says otherwise."""
    gpu_type: str | None = None
    """Such as `"a100"`."""
    cpus_per_task: int | None = None
    """Cores for each process."""
    memory: str | None = None
    """Memory on each node, such as `"200G"`."""
    time: rcp.Seconds | str | None = None
    """The limit of one job: `"24h"`, or SLURM's `"1-00:00:00"`. A bare number is seconds."""
    warning_seconds: rcp.Seconds = 300.0
    """How long before the limit to save. It must cover an update, a validation and a save."""
    requeue: bool = True
    """Go on in the same job after the time limit or pre-emption."""
    directives: tuple[str, ...] = ()
    """Further options for sbatch, such as `"--constraint=ib"`."""
    setup: tuple[str, ...] = ()
    """Lines of bash to run first, such as `"module load cuda"`. If one fails, so does the job."""
    wait: bool = False
    """Show the job's output until it ends, and exit with its status."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "nodes", "cpus_per_task", at_least=1)
        rcp.require_range(self, "gpus", at_least=0)
        rcp.require_range(self, "warning_seconds", at_least=1, at_most=65535)
        for key in ("partition", "account", "gpu_type", "memory"):
            if not re.fullmatch(r"[\w.,:@+-]*", getattr(self, key) or ""):
                raise rcp.SettingError(key, "is not a name that SLURM takes", "Correct it.")
        if self.gpu_type and not self.gpus:
            raise rcp.SettingError("gpu_type", "no GPU is asked for", "Set launch.gpus.")
        for directive in self.directives:
            if not (match := _DIRECTIVE.fullmatch(directive)) or not directive.isprintable():
                raise rcp.SettingError(
                    "directives", f"cannot read {directive!r}", 'Write it like "--qos=high".'
                )
            name = match[1] if directive.startswith("--") else match[1][0]
            if name in _OURS:
                raise rcp.SettingError(
                    "directives",
                    f"rcp sets {directive.split('=')[0]} itself",
                    f"Use {_OURS[name]}.",
                )
        if (limit := self._limit_seconds()) is not None and limit <= self.warning_seconds:
            raise rcp.SettingError(
                "time",
                f"a limit of {limit:g} seconds is within the warning of {self.warning_seconds:g}",
                'Give a time such as "24h", or lower launch.warning_seconds.',
            )

    @rcp.hookimpl
    def placement(self) -> rcp.Placement:
        is_own_job = os.environ.get(_MARK, "") == os.environ.get("SLURM_JOB_ID")
        return rcp.Placement(queued=not is_own_job, gpus=self.gpus)

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        if not job.processes_given:
            job = replace(job, processes=self.gpus or 1)
        if 0 < self.gpus < job.processes:
            raise rcp.SettingError(
                "gpus", f"-n {job.processes} needs as many GPUs on each node", "Drop -n."
            )
        return self._submit(job) if self.placement().queued else self._work(job)

    def script(self, job: rcp.Job) -> str:
        limit = self._limit_seconds()
        options = {
            "job-name": "rcp-" + re.sub(r"[^\w.-]+", "_", job.folder.name, flags=re.ASCII)[:60],
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks-per-node": job.processes,
            "gres": self.gpus and ":".join(filter(None, ("gpu", self.gpu_type, str(self.gpus)))),
            "cpus-per-task": self.cpus_per_task,
            "mem": self.memory,
            "time": limit and "{}:{:02}:00".format(*divmod(math.ceil(limit / 60), 60)),
            "signal": f"B:USR1@{math.ceil(self.warning_seconds)}",
            "output": queue.OUTPUT,
            "open-mode": "append",
        }
        directives = [f"--{name}={value}" for name, value in options.items() if value]
        directives += ["--requeue" if self.requeue else "--no-requeue", *self.directives]
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {_quoted(directive)}" for directive in directives),
            "set -e",
            f"cd {shlex.quote(os.getcwd())}",
            *self.setup,
            f"export {_MARK}=$SLURM_JOB_ID",
            f"exec {shlex.join(job.command())}",
        ]
        return "\n".join(lines) + "\n"

    def _submit(self, job: rcp.Job) -> int:
        if job.dry_run:
            print(self.script(job), end="")
            return 0
        if (earlier := queue.Submission.find(job.folder)) and (state := earlier.state()).is_active:
            raise rcp.InputError(
                f"{job.folder} is already job {earlier.id}, which is {state.name.lower()}",
                f"Wait for it, or: rcp slurm cancel {shlex.quote(str(job.folder))}",
            )
        submission = queue.Submission.submit(job.folder, self.script(job))
        _say(f"Submitted job {submission.id}.")
        if self.wait:
            return submission.follow()
        name = shlex.quote(os.path.relpath(job.folder))
        _say("\n".join(f"  rcp slurm {verb} {name}" for verb in ("follow", "status", "cancel")))
        return 0

    def _work(self, job: rcp.Job) -> int:
        job_id = os.environ["SLURM_JOB_ID"]
        environment = job.environment(self.nodes)
        # Since SLURM 22.05, srun does not inherit the number of cores.
        cores = os.environ.get("SLURM_CPUS_PER_TASK")
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or cores or "1"
        command = [
            *("srun", "--kill-on-bad-exit=1", "--export=ALL", f"--nodes={self.nodes}"),
            *(f"--ntasks={job.processes * self.nodes}", f"--ntasks-per-node={job.processes}"),
            *([f"--cpus-per-task={cores}"] if cores else []),
            *(sys.executable, "-m", job.module, *job.arguments),
        ]
        status = job.run(command, environment)
        # SIGINT is `rcp slurm cancel`. After scancel or a pre-emption the job is no longer
        # running: requeueing would then undo the one, and repeat what SLURM does for the other.
        cause = None if status else _interrupting_signal(job.folder)
        running = cause and queue.State.of(job_id).name == "RUNNING"
        if self.requeue and running and cause != "SIGINT":
            _say(f"Requeueing job {job_id}.")
            queue.call("scontrol", "requeue", job_id)
        return status

    def _limit_seconds(self) -> float | None:
        if not isinstance(self.time, str):
            return self.time
        if not (match := _SLURM_TIME.fullmatch(self.time)):
            raise rcp.SettingError(
                "time", f"cannot read '{self.time}'", 'Write it like "24h" or "1-00:00:00".'
            )
        days, first, second, third = (int(part or 0) for part in match.groups())
        if match[1] is None and match[4] is None:
            return first * 60 + second
        return ((days * 24 + first) * 60 + second) * 60 + third


def _quoted(directive: str) -> str:
    """sbatch splits a directive at spaces and ends it at `#`, except within quotes."""
    name, value = re.fullmatch(r"([^= ]+[= ]?)(.*)", directive).groups()  # type: ignore[union-attr]
    if re.fullmatch(r"[^\s#'\"\\]*|\"[^\"]*\"|'[^']*'", value):
        return directive
    return name + '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _interrupting_signal(folder: Path) -> str | None:
    try:
        return json.loads((folder / "result.json").read_bytes()).get("signal")
    except FileNotFoundError:
        return None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
