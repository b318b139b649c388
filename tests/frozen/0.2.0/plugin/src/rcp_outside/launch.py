"""The launcher. It only starts processes: rcp does the rest."""

import shutil
import sys
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideLauncher:
    """Start the processes on this machine through torchrun, at a low priority."""

    niceness: int = 10
    """From 0, the usual priority, to 19, the lowest."""

    def __post_init__(self):
        rcp.require_range(self, "niceness", at_least=0, at_most=19)

    @rcp.hookimpl
    def check_inputs(self):
        if not shutil.which("nice"):
            raise rcp.SettingError("niceness", "needs the command `nice`", "Use another launcher.")

    @rcp.hookimpl
    def launch(self, job):
        command = ["nice", "-n", str(self.niceness), sys.executable, "-m"]
        if job.processes > 1:
            command += ["torch.distributed.run", f"--nproc-per-node={job.processes}"]
            command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            command += ["--local-addr=127.0.0.1", "--module"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        # `job.run` sees to --dry-run, and turns a signal into a save and a stop.
        return job.run([*command, job.module, *job.arguments], job.environment() | loopback)
