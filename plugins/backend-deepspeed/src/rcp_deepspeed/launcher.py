"""The `deepspeed` launcher."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import rcp
from rcp_deepspeed import require_deepspeed

_HOST = re.compile(r"(\w[\w.-]*)\s+slots=([1-9]\d{0,5})\s*(#.*)?")


@dataclass(frozen=True)
class DeepSpeed:
    """Start the processes with DeepSpeed's launcher: here, or with pdsh on a hostfile's nodes."""

    hostfile: rcp.Location | None = None
    """Lines such as `node01 slots=8`. The nodes share the run folder and this Python's path."""
    port: int | None = None
    """With a hostfile, the port on its first node at which the processes meet. Default: 29500."""
    ssh_port: int | None = None
    """The port of the nodes' ssh servers, if it is not the usual one."""
    node_rank: int | None = None
    """Do without ssh: run the command on every node, with its line's number, counted from 0."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "port", "ssh_port", above=0, below=1 << 16)
        rcp.require_range(self, "node_rank", at_least=0)
        if self.node_rank is not None and not self.hostfile:
            raise rcp.SettingError("node_rank", "needs a hostfile", "Set launch.hostfile.")

    @rcp.hookimpl
    def placement(self) -> rcp.Placement:
        if self.node_rank is None:
            return rcp.Placement()
        return rcp.Placement(nodes=len(self._hosts()), node_rank=self.node_rank)

    @rcp.hookimpl
    def check_inputs(self) -> None:
        require_deepspeed()
        hosts = self._hosts()
        if hosts:
            rcp.require_range(self, "node_rank", below=len(hosts))
        elif self.port:
            raise rcp.SettingError("port", "needs a hostfile", "Drop it: a free port is chosen.")
        if self.ssh_port and not self._uses_ssh(hosts):
            raise rcp.SettingError("ssh_port", "this launch does not use ssh", "Drop it.")
        if self._uses_ssh(hosts) and not shutil.which("pdsh"):
            raise rcp.SettingError(
                "hostfile",
                "DeepSpeed reaches other nodes with pdsh, which is not installed",
                "Install it (apt-get install pdsh), or set launch.node_rank on each node.",
            )

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        command = [sys.executable, "-m", "deepspeed.launcher.runner", "--quiet"]
        hosts = self._hosts()
        if not hosts:
            return self._launch_here(job, command)
        if job.processes_given:
            if job.processes > min(hosts.values()):
                raise rcp.InputError(
                    f"-n {job.processes} is more than a node in {self.hostfile} has slots",
                    "Drop -n.",
                )
            hosts = dict.fromkeys(hosts, job.processes)
            command.append(f"--num_accelerators={job.processes}")
        if len(set(hosts.values())) > 1:
            raise rcp.SettingError(
                "hostfile",
                "its nodes differ in slots, and DeepSpeed would then give two processes one GPU",
                f"Pass -n {min(hosts.values())}.",
            )
        first, slots = next(iter(hosts.items()))
        job = replace(job, processes=slots)
        environment = job.environment(len(hosts))
        command += [f"--hostfile={self.hostfile}", "--no_ssh_check"]
        command += [f"--master_addr={first}", f"--master_port={self.port or 29500}"]
        if not self._uses_ssh(hosts):
            command += ["--no_ssh", f"--node_rank={self.node_rank or 0}"]
            return job.run([*command, *_worker(job)], environment)
        command += ["--force_multi", *([f"--ssh_port={self.ssh_port}"] if self.ssh_port else [])]
        # DeepSpeed tells each node to `cd` here, without quotes. The job's paths are all absolute.
        here = os.getcwd()
        with contextlib.chdir(here if shlex.quote(here) == here and "%" not in here else "/"):
            return job.run([*command, *_worker(job.carrying(environment))], environment)

    def _launch_here(self, job: rcp.Job, command: list[str]) -> int:
        host, port = rcp.Nodes().endpoint()
        # Named, or DeepSpeed would look for one in /job.
        command += [f"--hostfile={os.devnull}", f"--master_addr={host}", f"--master_port={port}"]
        environment = job.environment()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if job.processes <= min(rcp.visible_gpus(), len(visible)) and visible[0]:
            # Given a count, DeepSpeed would take the first GPUs, whichever the user has chosen.
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[: job.processes])
        else:
            command.append(f"--num_accelerators={job.processes}")
        if not rcp.visible_gpus():
            environment["DS_ACCELERATOR"] = "cpu"
        return job.run([*command, *_worker(job)], environment)

    def _uses_ssh(self, hosts: dict[str, int]) -> bool:
        return self.node_rank is None and list(hosts) not in ([], ["localhost"])

    def _hosts(self) -> dict[str, int]:
        """DeepSpeed would take a missing hostfile to mean this machine alone."""
        if not self.hostfile:
            return {}
        try:
            lines = Path(self.hostfile).read_text("utf-8", "replace").split("\n")
        except OSError as error:
            raise rcp.SettingError(
                "hostfile", f"cannot read {self.hostfile}: {error.strerror}", "Correct the path."
            ) from None
        hosts: dict[str, int] = {}
        remedy = (
            "Give each node one line like `node01 slots=8`, in UTF-8 without a byte order mark."
        )
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith("#"):
                if not (match := _HOST.fullmatch(line)) or match[1] in hosts:
                    fault = "repeats a node" if match else "cannot be read"
                    raise rcp.SettingError("hostfile", f"{self.hostfile}:{number} {fault}", remedy)
                hosts[match[1]] = int(match[2])
        if not hosts:
            raise rcp.SettingError("hostfile", f"{self.hostfile} names no node", remedy)
        return hosts


def _worker(job: rcp.Job) -> list[str]:
    return ["--no_local_rank", "--module", job.module, *job.arguments]
