"""The `composer` launcher."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class Composer(rcp.Nodes):
    """Start the processes with Composer's launcher. They run in rcp's own environment."""

    executable: rcp.NameOrPath = "composer"
    """The launcher. Composer pins an older torch, so it usually has an environment of its own."""

    @rcp.hookimpl
    def check_inputs(self) -> None:
        if not shutil.which(self.executable):
            raise rcp.SettingError(
                "executable",
                f"there is no program '{self.executable}'",
                "Install Composer in an environment of its own, and name its launcher:\n"
                "  python -m venv composer-env && composer-env/bin/pip install mosaicml\n"
                "  --set launch.executable=composer-env/bin/composer",
            )

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        host, port = self.endpoint()
        command = [
            *(self.executable, f"--nproc={job.processes}"),
            *(f"--world_size={job.processes * self.nodes}", f"--node_rank={self.node_rank}"),
            *(f"--master_addr={host}", f"--master_port={port}"),
            *("--command_mode", sys.executable, "-m", job.module, *job.arguments),
        ]
        return job.run(command, job.environment(self.nodes))
