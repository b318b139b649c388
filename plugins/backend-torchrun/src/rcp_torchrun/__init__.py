"""The `torchrun` launcher."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class Torchrun:
    """Start the processes with torchrun, on a port that the system picks."""

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        command = [
            *(sys.executable, "-m", "rcp_torchrun"),
            *("--nnodes=1", f"--nproc-per-node={job.processes}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *("--module", job.module, *job.arguments),
        ]
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        defaults = {
            "OMP_NUM_THREADS": str(max(1, cores // job.processes)),
            # The host's name may not resolve, and nothing needs to leave this machine.
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        return job.run(command, {**unset, **job.environment()})
