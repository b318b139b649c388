"""The `slurm` launcher. It submits `rcp run`, which comes back here inside the job."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import rcp
from rcp_slurm import queue

_MARK = "_RCP_SLURM_JOB"
_DIRECTIVE = re.compile(r"(--[A-Za-z][\w-]*(?=[= ]|$)|-[A-Za-z])[= ]?(.*)")
_GPU_REQUEST = re.compile(r"-G|--gpus(-per-\w+)?=|--gres=(.*,)?(gres[:/])?gpu\b")
_OURS = {
    **dict.fromkeys(("partition", "p"), "launch.partition"),
    **dict.fromkeys(("account", "A"), "launch.account"),
    **dict.fromkeys(("clusters", "cluster", "M"), "that cluster's login node"),
    **dict.fromkeys(("nodes", "N"), "launch.nodes"),
    **dict.fromkeys(("ntasks", "n", "ntasks-per-node"), "-n"),
    **dict.fromkeys(("time", "t"), "launch.time"),
    **dict.fromkeys(("cpus-per-task", "c"), "launch.cpus_per_task"),
    **dict.fromkeys(("array", "a"), "rcp sweep"),
    **dict.fromkeys(("output", "o", "error", "e", "chdir", "D", "open-mode"), "--out"),
    **dict.fromkeys(("wait", "W"), "launch.wait"),
    **dict.fromkeys(("requeue", "no-requeue"), "launch.requeue"),
    "signal": "launch.warning_seconds",
    "mem": "launch.memory",
}
_CORES_PER_GPU, _CORES_TO_PREPARE = 4, 8
_SECONDS = {"s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86400}
_TIME = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(_SECONDS)})")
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
    """Cores for each process. Unset, a process with a GPU gets 4."""
    memory: str | None = None
    """Memory on each node, such as `"200G"`."""
    time: str | None = None
    """The limit of one job, with a unit as in `"24h"`, or as SLURM's `"1-00:00:00"`."""
    warning_seconds: rcp.Seconds = 300.0
    """How long before the limit to save. It must cover a save, and an update or a validation."""
    requeue: bool = True
    """Go on in the same job after the time limit or pre-emption."""
    directives: tuple[str, ...] = ()
    """Further options for sbatch, such as `"--constraint=ib"`."""
    setup: tuple[str, ...] = ()
    """Lines of bash to run first, such as `"module load cuda"`. If one fails, so does the job."""
    prepare: tuple[str, ...] = ()
    """Options for sbatch, such as `["--time=5:00:00", "--partition=cpu"]`. With any, `rcp data`
    first runs as a job without GPUs, which the training job waits for."""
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
        for directive in self.prepare:
            _read(directive, "prepare")
        for directive in self.directives:
            name = _read(directive)[0]
            if name in _OURS:
                raise rcp.SettingError(
                    "directives", f"rcp decides {directive.split('=')[0]}", f"Use {_OURS[name]}."
                )
            if name == "gres" and self.gpus:
                raise rcp.SettingError(
                    "directives",
                    f"{directive} would replace the request of launch.gpus",
                    "Name the GPUs in it too, and give -n in place of launch.gpus.",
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
        gpus = None if self._gpu_directive() else self.gpus
        return rcp.Placement(queued=not is_own_job, gpus=gpus)

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        job = replace(job, processes=self._processes(job.processes if job.processes_given else 0))
        return self._submit(job) if self.placement().queued else self._work(job)

    def sbatch_options(self, name: str, processes: int | None) -> list[str]:
        """What these settings ask of sbatch, a word each. `processes` is `-n`, if it was given."""
        count, limit = self._processes(processes), self._limit_seconds()
        named = {
            "job-name": "rcp-" + re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:60],
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks-per-node": count,
            "gres": self.gpus and ":".join(filter(None, ("gpu", self.gpu_type, str(self.gpus)))),
            "cpus-per-task": self.cpus_per_task or _CORES_PER_GPU * bool(self.gpus),
            "mem": self.memory,
            "time": limit and "{}:{:02}:00".format(*divmod(math.ceil(limit / 60), 60)),
            "signal": f"B:USR1@{math.ceil(self.warning_seconds)}",
            "open-mode": "append",
        }
        return [
            *(f"--{option}={value}" for option, value in named.items() if value),
            "--requeue" if self.requeue else "--no-requeue",
            *(_read(directive)[1] for directive in self.directives),
        ]

    def submit_array(
        self, file: Path, commands: Sequence[Sequence[str]], options: Sequence[str]
    ) -> str:
        """For `rcp sweep`. The script is kept as `file`. Returns the array's number."""
        return queue.sbatch(file.parent, file.name, self._script(commands), options, "%A_%a.log")

    def _script(self, commands: Sequence[Sequence[str]], options: Sequence[str] = ()) -> str:
        """A job that runs one `rcp run`; for `rcp sweep`, an array with an element for each."""
        runs = [f"exec {shlex.join(command)}" for command in commands]
        if runs[1:]:
            cases = (f"  {number}) {run} ;;" for number, run in enumerate(runs))
            runs = ["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"]
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {_quoted(word)}" for word in options),
            "set -e",
            # Inherited from `srun --pty`, these would make each task think that it is alone.
            "unset ${!SLURM_PTY_@} ${!SLURM_STEP_@}",
            f"cd {shlex.quote(os.getcwd())}",
            *self.setup,
            f"export {_MARK}=$SLURM_JOB_ID",
            *runs,
        ]
        return "\n".join(lines) + "\n"

    def _submit(self, job: rcp.Job) -> int:
        options = self.sbatch_options(job.folder.name, job.processes)
        directives = [f"--output={queue.OUTPUT}", *options]
        if job.dry_run:
            print(self._script([job.command()], directives), end="")
            return 0
        if (earlier := queue.Submission.find(job.folder)) and (state := earlier.state()).is_active:
            raise rcp.InputError(
                f"{job.folder} is already job {earlier.id}, which is {state.name.lower()}",
                f"Wait for it, or: rcp slurm cancel {shlex.quote(str(job.folder))}",
            )
        script = self._script([job.command()], directives)
        if self.prepare:
            options += [f"--dependency=afterok:{self._prepare(job)}", "--kill-on-invalid-dep=yes"]
        submission = queue.Submission.submit(job.folder, script, options)
        _say(f"Submitted job {submission.id}.")
        if self.wait:
            return submission.follow()
        name = shlex.quote(os.path.relpath(job.folder))
        _say("\n".join(f"  rcp slurm {verb} {name}" for verb in ("follow", "status", "cancel")))
        return 0

    def _prepare(self, job: rcp.Job) -> str:
        """Returns the number of its job."""
        run = job.command()
        verb = run.index("run", 1)
        script = self._script([[*run[:verb], "data", run[verb + 1], "--examples=0"]])
        named = {"partition": self.partition, "account": self.account, "mem": self.memory}
        options = [f"--{option}={value}" for option, value in named.items() if value]
        options += [
            "--job-name=rcp-data",
            f"--cpus-per-task={_CORES_TO_PREPARE}",
            "--open-mode=append",
        ]
        options += (_read(directive)[1] for directive in self.prepare)
        number = queue.sbatch(job.folder, "data.sbatch", script, options)
        _say(f"Submitted job {number}, which prepares the data.")
        return number

    def _work(self, job: rcp.Job) -> int:
        # One element of an array has the number of the whole.
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
        job_id = "_".join(element) if all(element) else os.environ["SLURM_JOB_ID"]
        environment = job.environment(self.nodes)
        # Since SLURM 22.05, srun does not inherit the number of cores.
        cores = os.environ.get("SLURM_CPUS_PER_TASK")
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or cores or "1"
        command = [
            *("srun", "--kill-on-bad-exit=1", "--export=ALL", f"--nodes={self.nodes}"),
            *(f"--ntasks={job.processes * self.nodes}", f"--ntasks-per-node={job.processes}"),
            *([f"--cpus-per-task={cores}"] if cores else []),
            # A task that is confined to its own GPU cannot reach the others', as NCCL must.
            *(["--gpu-bind=none"] if "SLURM_GPUS_PER_TASK" in os.environ else []),
            *(sys.executable, "-m", job.module, *job.arguments),
        ]
        status = job.run(command, environment)
        # SIGINT is `rcp slurm cancel`. After scancel or a pre-emption the job is no longer
        # running: requeueing would then undo the one, and repeat what SLURM does for the other.
        cause = None if status else _interrupting_signal(job.folder)
        cause = "an outage" if status == rcp.OutageError.exit_status else cause
        running = cause and queue.State.of(job_id).name == "RUNNING"
        if self.requeue and running and cause != "SIGINT":
            _say(f"Requeueing job {job_id}.")
            queue.call("scontrol", "requeue", job_id)
        return status

    def _processes(self, asked: int | None) -> int:
        if not asked and (directive := self._gpu_directive()):
            raise rcp.SettingError(
                "directives",
                f"rcp cannot tell from {directive} how many processes to start",
                "Use launch.gpus, or give -n.",
            )
        if asked and 0 < self.gpus < asked:
            raise rcp.SettingError(
                "gpus", f"-n {asked} needs as many GPUs on each node", "Drop -n."
            )
        return asked or self.gpus or 1

    def _gpu_directive(self) -> str | None:
        words = (_read(directive)[1] for directive in self.directives)
        return next(filter(_GPU_REQUEST.match, words), None)

    def _limit_seconds(self) -> float | None:
        if self.time is None:
            return None
        if match := _TIME.fullmatch(self.time):
            return float(match[1]) * _SECONDS[match[2]]
        # A bare number is minutes to SLURM, and seconds everywhere else in a recipe.
        if self.time.isdecimal() or not (match := _SLURM_TIME.fullmatch(self.time)):
            raise rcp.SettingError(
                "time",
                f"cannot read '{self.time}'",
                'Give it a unit, as in "90min" or "24h", or write it like "1-00:00:00".',
            )
        days, first, second, third = (int(part or 0) for part in match.groups())
        if match[1] is None and match[4] is None:
            return first * 60 + second
        return ((days * 24 + first) * 60 + second) * 60 + third


def _read(directive: str, key: str = "directives") -> tuple[str, str]:
    """The option's name, and the directive as one word of a command line."""
    if not (match := _DIRECTIVE.fullmatch(directive)) or not directive.isprintable():
        raise rcp.SettingError(key, f"cannot read {directive!r}", 'Write it like "--qos=high".')
    option, value = match[1], match[2].strip()
    value = value[1:-1] if re.fullmatch(r"\"[^\"]*\"|'[^']*'", value) else value
    gap = "=" if directive != option and option.startswith("--") else ""
    return option.lstrip("-"), option + gap + value


def _quoted(word: str) -> str:
    """sbatch splits a directive at spaces and ends it at `#`, except within quotes."""
    if re.fullmatch(r"[^\s#'\"\\]*", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _interrupting_signal(folder: Path) -> str | None:
    try:
        return json.loads((folder / "result.json").read_bytes()).get("signal")
    except FileNotFoundError:
        return None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
