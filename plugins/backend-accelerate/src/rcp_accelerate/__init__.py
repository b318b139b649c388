"""The `accelerate` launcher."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import rcp
from rcp_accelerate.config import Config


@dataclass(frozen=True)
class Accelerate:
    """Start the processes with `accelerate launch`. The settings here win over its config file."""

    config_file: rcp.Location | None = None
    """As `accelerate config` writes it. By default, the one that accelerate itself would use."""
    nodes: int | None = None
    """How many machines each run this command. They share the run folder."""
    node_rank: int | None = None
    """This machine's number. Machine 0 sets the run folder up."""
    address: str | None = None
    """Machine 0's `HOST` or `HOST:PORT`, by which the others reach it."""

    @rcp.hookimpl
    def placement(self) -> rcp.Placement:
        return self._place(Config.read(self.config_file)).placement()

    @rcp.hookimpl
    def check_inputs(self) -> None:
        if not find_spec("accelerate"):
            raise rcp.SettingError(
                "use", "accelerate is not installed", "Install it: pip install accelerate"
            )
        config = Config.read(self.config_file)
        config.implied_settings()
        self._place(config)

    @rcp.hookimpl
    def implied_settings(self) -> Mapping[str, Any]:
        return Config.read(self.config_file).implied_settings()

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        config = Config.read(self.config_file)
        place = self._place(config)
        job = config.sized(job, place.nodes)
        total, (host, port) = job.processes * place.nodes, place.endpoint()
        environment = job.environment(place.nodes)
        if threads := config.get("num_cpu_threads_per_process", int):
            environment["OMP_NUM_THREADS"] = str(threads)
        command = [
            *(sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"),
            *([f"--config_file={config.path}"] if config.path else []),
            # Also on a CPU: without it, accelerate starts one process however many it is asked for.
            *(["--multi_gpu"] if total > 1 else []),
            *(f"--num_processes={total}", f"--num_machines={place.nodes}"),
            *(f"--machine_rank={place.node_rank}", "--same_network", "--rdzv_backend=static"),
            *(f"--main_process_ip={host}", f"--main_process_port={port}"),
            # The engine does both, as the file asks through `implied_settings`.
            *("--mixed_precision=no", "--dynamo_backend=no"),
            f"--num_cpu_threads_per_process={environment['OMP_NUM_THREADS']}",
            *("--module", job.module, *job.arguments),
        ]
        return job.run(command, environment)

    def _place(self, config: Config) -> rcp.Nodes:
        def either(own: int | None, key: str, default: int) -> int:
            return own if own is not None else config.get(key, int) or default

        nodes = either(self.nodes, "num_machines", 1)
        host, port = config.get("main_process_ip", str), config.get("main_process_port", int)
        address = self.address
        if not address and (port or nodes > 1) and (host or nodes == 1):
            address = f"{host or '127.0.0.1'}:{port or 29500}"
        rank = either(self.node_rank, "machine_rank", 0)
        return rcp.Nodes(nodes=nodes, node_rank=rank, address=address)
