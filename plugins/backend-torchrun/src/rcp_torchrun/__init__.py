"""The `torchrun` launcher."""

from __future__ import annotations

import socket
import sys
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class Torchrun(rcp.Nodes):
    """Start the processes with torchrun: on one node, or by the same command on several."""

    max_restarts: int = 0
    """How often to start again from the last checkpoint after a process has failed."""
    min_nodes: int | None = None
    """Train on as few nodes as this, and take up to `nodes` as they come and go."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "max_restarts", at_least=0)
        rcp.require_range(self, "min_nodes", at_least=1, at_most=self.nodes)
        if self.min_nodes and not self.max_restarts:
            raise rcp.SettingError(
                "min_nodes", "losing a node takes a restart", "Set launch.max_restarts too."
            )

    @rcp.hookimpl
    def launch(self, job: rcp.Job) -> int:
        fewest = self.min_nodes or self.nodes
        command = [
            *(sys.executable, "-m", "rcp_torchrun"),
            f"--nnodes={self.nodes}" if fewest == self.nodes else f"--nnodes={fewest}:{self.nodes}",
            f"--nproc-per-node={job.processes}",
            f"--max-restarts={self.max_restarts}",
            *self._rendezvous(),
            *("--module", job.module, *job.arguments),
        ]
        environment = job.environment(self.nodes if fewest == self.nodes else None)
        return job.run(command, environment, restarts=self.max_restarts > 0)

    def _rendezvous(self) -> list[str]:
        if self.address is None:
            return ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        host, port = self.endpoint()
        if not self.max_restarts:
            return [
                f"--node-rank={self.node_rank}",
                f"--master-addr={host}",
                f"--master-port={port}",
            ]
        # Only this kind of rendezvous tells a node that another has started again.
        return [
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={host}:{port}"),
            f"--rdzv-conf=is_host={int(not self.node_rank)},read_timeout=600",
            f"--local-addr={_address_towards(host) if self.node_rank else host}",
        ]


def _address_towards(host: str) -> str:
    """This node's address as node 0 sees it. Its name need not resolve there."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # This only looks up the route.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise rcp.SettingError(
            "address", f"there is no way to {host}: {error.strerror}", "Give node 0's IP address."
        ) from None
