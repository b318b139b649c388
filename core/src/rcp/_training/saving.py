"""Saving a checkpoint from all processes together."""

from __future__ import annotations

import contextlib
import copy
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from rcp._engine import Engine
from rcp._run.disk import writing
from rcp._run.folder import RunFolder
from rcp._run.state import State

BACKGROUND_BYTES = 1 << 26


class Saver:
    """Training waits only until a large checkpoint is in the system's file cache.

    The slow rest (checksums, the flush to disk, deleting the old one) overlaps with training, and
    needs no copy of the model in this process.
    """

    def __init__(self, engine: Engine, folder: RunFolder, keep: int) -> None:
        self._engine, self._folder, self._keep = engine, folder, keep
        self._pending: Future[None] | None = None

    def save(self, state: State, wait: bool) -> None:
        self._finish()
        aside = self._folder.checkpoints.aside(state.step)
        with self._attempt(state.step):
            aside.mkdir(parents=True, exist_ok=True)
            self._engine.save(aside)
            self._engine.gather(None)
        if self._engine.rank == 0:
            if wait or sum(file.stat().st_size for file in aside.iterdir()) < BACKGROUND_BYTES:
                self._publish(state)
            else:
                pool = ThreadPoolExecutor(1, thread_name_prefix="rcp-save")
                self._pending = pool.submit(self._publish, copy.deepcopy(state))
                pool.shutdown(wait=False)
        self._engine.gather(None)

    def check(self) -> None:
        """Raise the error of a save that has failed in the background."""
        if self._pending and self._pending.done():
            self._finish()

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not KeyboardInterrupt:
            self._finish()

    def _finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _publish(self, state: State) -> None:
        with self._attempt(state.step):
            if self._folder.metrics.path.exists():
                self._folder.metrics.sync()
            self._folder.checkpoints.publish(state)
            self._folder.checkpoints.rotate(self._keep, state.best_step)

    @contextlib.contextmanager
    def _attempt(self, step: int) -> Iterator[None]:
        try:
            with writing(self._folder.checkpoints.path(step)):
                yield
        except BaseException:
            shutil.rmtree(self._folder.checkpoints.aside(step), ignore_errors=True)
            raise


def save(engine: Engine, folder: RunFolder, state: State, keep: int) -> None:
    Saver(engine, folder, keep).save(state, wait=True)
