"""The processes of a run, and the small messages between them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The first process prepares the data before it joins, which for a large corpus takes hours.
_PREPARATION = timedelta(days=7)


class Group:
    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        self.device = device
        self.rank, self.processes = 0, 1
        if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return
        timeout = timedelta(seconds=timeout_seconds)
        store, self.rank, self.processes = next(dist.rendezvous("env://", timeout=_PREPARATION))
        # torchrun keeps its store over a restart, with the dead processes' addresses in it.
        store = dist.PrefixStore(f"rcp-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if self.rank == 0:
            store.set("prepared", "yes")
        store.wait(["prepared"], _PREPARATION)
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.processes,
            timeout=timeout,
            device_id=device if on_gpu else None,
        )
        # Counts and decisions travel between hosts, so that they never wait for a GPU's queue.
        self._hosts = dist.new_group(backend="gloo", timeout=timeout) if on_gpu else None

    def add(self, values: Sequence[float]) -> list[float]:
        if self.processes == 1:
            return [float(value) for value in values]
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self._hosts)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.processes
        if self.processes > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def close(self) -> None:
        if self.processes > 1:
            self.gather(None)
            dist.destroy_process_group()
