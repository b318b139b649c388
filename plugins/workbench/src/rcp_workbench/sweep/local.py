"""Running trials on this machine, each in a process of its own."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import rcp
from rcp_workbench import terminal
from rcp_workbench.sweep.trials import Trial

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
_LAST_LINES = 8


@dataclass(frozen=True)
class _Running:
    trial: Trial
    process: subprocess.Popen[bytes]
    output: IO[bytes] | None
    """Trials that run side by side are heard from only if they fail."""


def run_here(trials: Sequence[Trial], jobs: int, options: Sequence[str]) -> int:
    """A failure does not stop the others. On a signal, running trials save and no more start."""
    shares = slot_environments(min(jobs, len(trials)), rcp.visible_gpus())
    waiting, running = list(trials), dict[int, _Running]()
    failures: list[int] = []
    with _stopping(running) as signals:
        while running or (waiting and not signals):
            for slot, job in list(running.items()):
                if (status := job.process.poll()) is not None:
                    del running[slot]
                    _report(job, status, bool(signals))
                    failures += [status] if status else []
            unsettled = [*waiting, *(job.trial for job in running.values())]
            trial = next((trial for trial in waiting if trial.origin not in unsettled), None)
            free = [slot for slot in range(len(shares)) if slot not in running]
            if signals or not trial or not free:
                time.sleep(0.05)
                continue
            waiting.remove(trial)
            count = f"[{len(trials) - len(waiting)}/{len(trials)}]"
            if trial.origin and trial.origin.state != "finished":
                terminal.say(f"{count} {trial.name} must wait until {trial.origin.name} finishes.")
                continue
            terminal.say(f"{count} {trial.name}")
            running[free[0]] = _start(trial, options, shares[free[0]], len(shares) > 1)
            if signals:  # It came while the process was starting.
                running[free[0]].process.terminate()
    if signals:
        return 128 + signals[0]
    return 0 if not failures else 2 if set(failures) == {2} else 1


def slot_environments(jobs: int, gpus: int) -> list[dict[str, str]]:
    """Deal the GPUs and cores out to the trials that run at once. More jobs than GPUs share."""
    if jobs <= 1:
        return [{}]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (cores or 1) // jobs))
    shares = [{"OMP_NUM_THREADS": threads} for _ in range(jobs)]
    if gpus:
        named = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = named.split(",") if named else [str(number) for number in range(gpus)]
        each = max(1, gpus // jobs)
        for slot, share in enumerate(shares):
            share["CUDA_VISIBLE_DEVICES"] = ",".join(devices[slot * each % gpus :][:each])
    return shares


def _start(trial: Trial, options: Sequence[str], share: dict[str, str], quiet: bool) -> _Running:
    output = tempfile.TemporaryFile() if quiet else None  # noqa: SIM115
    process = subprocess.Popen(
        trial.command(options),
        env={**os.environ, **share},
        stdin=subprocess.DEVNULL,
        stdout=output or 2,
        stderr=output,
    )
    return _Running(trial, process, output)


def _report(job: _Running, status: int, stopping: bool) -> None:
    last_words: list[str] = []
    if job.output:
        with job.output:
            job.output.seek(0)
            last_words = job.output.read().decode(errors="replace").splitlines()[-_LAST_LINES:]
    if status and not stopping:
        lines = [f"{job.trial.name} failed with status {status}.", *last_words]
        terminal.say("\n  ".join(lines))
    elif job.output:
        terminal.say(f"{job.trial.name}: {job.trial.state}")
    else:
        terminal.say("")


@contextlib.contextmanager
def _stopping(running: dict[int, _Running]) -> Iterator[list[int]]:
    """Gives the stop signals received. However the sweep ends, its trials end first."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        # Not SIGINT: a trial has had the terminal's Ctrl-C, and a second one means "do not save".
        for job in list(running.values()):
            job.process.terminate()

    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    # One that is ignored, as SIGHUP is under nohup, stays so.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield received
    finally:
        for job in running.values():
            job.process.terminate()
        for job in running.values():
            job.process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
