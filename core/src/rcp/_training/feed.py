"""Planning and loading this process's part of each step, ahead of the loop."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from rcp._engine import Engine
from rcp._recipe.resolved import Component
from rcp._training.sharing import micro_batches, share
from rcp._types import Split, Step

_AHEAD = 2


@dataclass(frozen=True)
class Share:
    step: Step
    batches: list[Any]
    counted: bool
    """False if the step had nothing for this process, whose one batch then has no weight."""
    count: float
    tokens: float


@dataclass(frozen=True)
class Loader:
    split: Split
    loss: Component
    engine: Engine
    limit: int

    def load(self, step: Step, seed_at: Callable[[int], int]) -> Share:
        mine = share(step.sizes, self.engine.rank, self.engine.processes)
        shortest = min(range(len(step.sizes)), key=step.sizes.__getitem__)
        batches = [
            self.split.load([step.examples[p] for p in part], [seed_at(p) for p in part])
            for part in micro_batches(mine or [shortest], step.sizes, self.limit)
        ]
        if not mine:
            return Share(step, batches, False, 0, 0)
        count = tokens = self._total("loss_count", batches)
        if self.loss.implements("target_tokens"):
            tokens = self._total("target_tokens", batches)
        return Share(step, batches, True, count, tokens)

    def _total(self, hook: str, batches: list[Any]) -> float:
        return sum(float(self.loss.call(hook, batch=batch)) for batch in batches)


@contextlib.contextmanager
def prefetched(shares: Iterator[Share]) -> Iterator[Iterator[Share]]:
    """Run `shares` in a thread. An error there is raised when its step's turn comes."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="rcp-prefetch")

    def ahead() -> Iterator[Share]:
        waiting = deque(pool.submit(next, shares, None) for _ in range(_AHEAD))
        while (ready := waiting.popleft().result()) is not None:
            waiting.append(pool.submit(next, shares, None))
            yield ready

    try:
        yield ahead()
    finally:
        pool.shutdown(cancel_futures=True)
