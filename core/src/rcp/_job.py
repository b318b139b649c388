"""What a launcher is given, and the launcher that needs no plugin."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rcp import _plugins, _signals
from rcp._errors import InputError
from rcp._hooks import hookimpl

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Job:
    """Processes to start, each running `python -m <module> <arguments>`.

    They learn their place from `RANK`, `LOCAL_RANK`, `WORLD_SIZE` and `MASTER_*`.
    """

    folder: Path
    """The run folder."""
    arguments: tuple[str, ...]
    processes: int
    """Processes on each node."""
    dry_run: bool = False
    """Show what would be done, and do nothing."""
    module: str = "rcp._worker"

    def environment(self, nodes: int = 1) -> dict[str, str]:
        """Variables for the workers, with which each checks that the launcher kept its word."""
        return {"RCP_PROCESSES": str(self.processes * nodes)}

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run a launcher's command to its end, or print it for a dry run.

        A signal makes the workers save and stop. If rcp is killed, they end with it.
        """
        if self.dry_run:
            assignments = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
            print(*assignments, shlex.join(command))
            return 0
        # In its own session the launcher misses the terminal's Ctrl-C, on which it would kill
        # workers that are still saving.
        child = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
        try:
            with _signals.noted(lambda name: _signals.request_stop(self.folder, name)):
                status = child.wait()
        finally:
            if child.poll() is None:
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
                child.kill()
        return status if status >= 0 else 128 - status


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass(frozen=True)
class Automatic:
    """One process runs inside the command itself; several start through torchrun."""

    @hookimpl
    def launch(self, job: Job) -> int:
        if job.processes > 1:
            if not any(entry.name == "torchrun" for entry in _plugins.of_kind("launch")):
                raise InputError(
                    f"{job.processes} processes need a launcher",
                    "Install rcp-backend-torchrun from plugins/backend-torchrun, or pass -n 1.",
                )
            launcher = _plugins.component_class("launch", "torchrun")()
            return int(_plugins.hooks_of("launch", launcher).launch(job=job))
        if job.dry_run:
            return job.run([sys.executable, "-m", job.module, *job.arguments], {})
        from rcp._worker import work

        return work(job.arguments)
