"""Runs an rcp command and measures it: `python -m ... count|time FILE ARGUMENT...`."""

from __future__ import annotations

import json
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch

from rcp_perf.cpp.product import multiply
from rcp_torch.device import DTYPES, matmul_flops


def main(mode: str, file: str, *arguments: str) -> None:
    sys.argv = ["rcp", *arguments]
    figures = _count() if mode == "count" else _time(Path(file).with_name("run"))
    Path(file).write_text(json.dumps(figures))


def _rcp() -> None:
    try:
        runpy.run_module("rcp", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def _count() -> dict[str, float]:
    from torch.utils.flop_counter import FlopCounterMode

    def product(_: Any, left: torch.Size, right: torch.Size, *rest: Any, **named: Any) -> int:
        return 2 * left.numel() * right[1]

    def attention(query: torch.Size, key: torch.Size, *rest: Any, **named: Any) -> int:
        return 4 * query.numel() * key[-2]

    # Torch's counter does not know these. Attention's backward pass has twice the products.
    aten = torch.ops.aten
    formulas = {
        aten.addmm_: product,
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda _, *shapes, **named: 2 * attention(*shapes)
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        _rcp()
    return {"flops": counter.get_total_flops()}


def _time(run: Path) -> dict[str, float]:
    _rcp()
    choices = json.loads((run / "result.json").read_bytes())["choices"]
    if choices["device"] == "cuda":
        size = torch.cuda.max_memory_allocated()
    else:
        size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        size *= 1 if sys.platform == "darwin" else 1024
    peak = matmul_flops(torch.device(choices["device"]), choices["precision"])
    if choices["kernels"].get("linear") == "cpp":
        peak = max(peak, _own_flops(DTYPES[choices["precision"]]))
    return {"peak_bytes": size, "flops_per_second": peak}


def _own_flops(dtype: torch.dtype, size: int = 1024) -> float:
    matrix, out = torch.ones(2, size, size, dtype=dtype)
    times = []
    for _ in range(10):
        began = time.perf_counter()
        multiply(matrix, matrix, out, dtype)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


if __name__ == "__main__":
    main(*sys.argv[1:])
