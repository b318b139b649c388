"""OpenMP gets more threads than there are cores while others want them, and only then."""

import ctypes
import os
import sys
import threading
import time

import pytest
import torch

from rcp_torch import crowding


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_second_team_comes_and_goes_with_the_load(monkeypatch, tmp_path):
    assert torch.backends.openmp.is_available()
    share, real, own = [0.0], crowding._waiting, tmp_path / "absent"

    def waiting(times, seconds):
        if times is not own:
            return real(times, seconds)
        time.sleep(0.01)
        return share[0]

    def threads_become(condition):
        deadline = time.monotonic() + 60
        while not condition(set(os.listdir("/proc/self/task"))):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(crowding, "_waiting", waiting)
    openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    threading.Thread(target=crowding._govern, args=(own, openmp), daemon=True).start()
    before, share[0] = set(os.listdir("/proc/self/task")), 0.5
    threads_become(lambda now: len(now - before) > openmp.omp_get_num_procs())
    threads_become(lambda now: crowding.CROWDED.value)
    team, share[0] = set(os.listdir("/proc/self/task")) - before, 0.0
    threads_become(lambda now: len(team - now) > openmp.omp_get_num_procs())
    threads_become(lambda now: not crowding.CROWDED.value)
