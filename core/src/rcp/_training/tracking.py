"""Feeding the `[track]` component, in a thread, so that it cannot stop or stall the training."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rcp._recipe.resolved import Recipe
from rcp._run.disk import to_json
from rcp._run.folder import RunFolder
from rcp._run.metrics import Metrics
from rcp._secrets import redacted

_PATIENCE_SECONDS = 60


@contextlib.contextmanager
def tracking(
    recipe: Recipe, folder: RunFolder, say: Callable[[str], None], rank: int
) -> Iterator[None]:
    """Inside, what is written to `folder.metrics` also reaches the recipe's tracker, if any."""
    if rank > 0 or "track" not in recipe.stages[0].components:
        yield
        return
    folder.metrics = tracked = _TrackedMetrics(recipe, folder, say)
    try:
        yield
    except KeyboardInterrupt:
        tracked.close(0)
        raise
    except BaseException:
        tracked.close(_PATIENCE_SECONDS)
        raise
    tracked.close(_PATIENCE_SECONDS)


class _TrackedMetrics(Metrics):
    def __init__(self, recipe: Recipe, folder: RunFolder, say: Callable[[str], None]) -> None:
        super().__init__(folder.metrics.path)
        self._recipe, self._folder, self._say = recipe, folder, say
        self._tracker = recipe.stages[0]["track"]
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._ready = threading.Event()
        self._thread: threading.Thread | None = None

    def rewind(self, step: int, validated: bool) -> None:
        """The run begins here, so one that is refused never reaches the tracker."""
        super().rewind(step, validated)
        for row in self.rows():
            self._lines.put(to_json(row))
        self._thread = threading.Thread(target=self._track, args=[step], daemon=True)
        self._thread.start()
        # Two threads that import the same library at once may see it half made.
        self._ready.wait(_PATIENCE_SECONDS)

    def append(self, row: dict[str, Any]) -> None:
        super().append(row)
        if self._thread and self._thread.is_alive():
            self._lines.put(to_json(row))

    def close(self, patience_seconds: float) -> None:
        if self._thread:
            self._lines.put(None)
            self._thread.join(patience_seconds)
            if self._thread.is_alive():
                self._warn("has not finished, and is left behind")

    def _track(self, step: int) -> None:
        try:
            self._tracker.call(
                "track",
                folder=self._folder.path,
                settings=json.loads(redacted(to_json(self._recipe.document()))),
                step=step,
                rows=self._rows(),
            )
        except (Exception, SystemExit) as error:
            self._warn(f"failed ({type(error).__name__}: {error})")
        finally:
            self._ready.set()

    def _rows(self) -> Iterator[dict[str, Any]]:
        self._ready.set()
        while (line := self._lines.get()) is not None:
            yield json.loads(line)

    def _warn(self, fault: str) -> None:
        self._say(
            f"warning: the tracker '{self._tracker.use}' {fault}."
            " The run is unharmed, and metrics.jsonl has every row."
        )
