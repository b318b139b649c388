"""The process that runs the trials: `python -m ... BACKEND DEVICE PRECISION OP...`.

A faulty kernel can crash its process or spoil its CUDA context, so the run's own must not try it.
"""

from __future__ import annotations

import json
import sys

import torch

from rcp_perf.cpp.attention import short_attention
from rcp_perf.selection.timing import is_slower
from rcp_perf.selection.trials import verdicts
from rcp_perf.selection.verdicts import MARK, SLOWER, SLOWER_IF_LONG
from rcp_perf.tables import table
from rcp_torch.device import DTYPES, cpu_has


def slowness(op: str, dtype: torch.dtype) -> str:
    if not is_slower(op, table("cpp")[op], dtype):
        return ""
    is_faster_if_short = op == "attention" and not is_slower(op, short_attention, dtype)
    return SLOWER_IF_LONG if is_faster_if_short else SLOWER


def main(backend: str, device: str, precision: str, *ops: str) -> None:
    """An exception ends the process."""
    threads = torch.get_num_threads()
    for op, fault in verdicts(backend, device, precision, ops):
        # Emulated bf16 would take minutes, and nobody runs it for speed.
        if not fault and device == "cpu" and cpu_has(precision):
            torch.set_num_threads(1)
            fault = slowness(op, DTYPES[precision])
            torch.set_num_threads(threads)
        print(f"\n{MARK}{json.dumps({op: fault})}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
