"""PyTorch's profiler, for `rcp run --trace`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch.profiler import ProfilerActivity, profile


@contextlib.contextmanager
def tracing(file: Path, device: str) -> Iterator[None]:
    """Record what runs inside, and write it in Chrome's trace format if it ends without error."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device == "cuda")]
    with profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
        yield
    profiler.export_chrome_trace(str(file))
