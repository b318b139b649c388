"""Stops OpenMP's idle threads from spinning while other programs want the cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
from pathlib import Path

__all__ = ["CROWDED"]

CROWDED = ctypes.c_int(0)
"""1 while other programs want the cores. A kernel in C can keep its address."""

_PAUSE_SECONDS = 0.25
# Shares of the time in which a thread could run, but had no core.
_BUSY, _QUIET = 0.2, 0.05


@functools.cache
def watch() -> None:
    """Call it in the thread that computes, with torch loaded. Off Linux, it does nothing."""
    with contextlib.suppress(OSError):
        times = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        threading.Thread(target=_govern, args=(times, openmp), daemon=True).start()


def _govern(times: Path, openmp: ctypes.CDLL) -> None:
    """Spinning is a tenth faster on a quiet machine, and several times slower on a busy one.

    GNU's OpenMP reads its policy only once, but it stops spinning whenever it has more threads than
    there are cores. So while the machine is busy, it is given a second team, which only sleeps.
    """
    with contextlib.suppress(OSError):
        while True:
            while _waiting(times, _PAUSE_SECONDS) < _BUSY:
                pass
            # The team ends with the thread that made it.
            (leader := threading.Thread(target=_crowd, args=(times, openmp), daemon=True)).start()
            CROWDED.value = 1
            leader.join()
            CROWDED.value = 0


def _crowd(times: Path, openmp: ctypes.CDLL) -> None:
    openmp.GOMP_parallel(ctypes.CDLL(None).sched_yield, None, openmp.omp_get_num_procs() + 1, 0)
    with contextlib.suppress(OSError):
        while _waiting(times, 8 * _PAUSE_SECONDS) > _QUIET:
            pass


def _waiting(times: Path, seconds: float) -> float:
    """The share of the next seconds that the thread spends waiting for a core."""
    before = int(times.read_text().split()[1])
    time.sleep(seconds)
    return (int(times.read_text().split()[1]) - before) / 1e9 / seconds
