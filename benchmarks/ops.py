"""Times each kernel beside the plain op, forward and backward, at the recipes' shapes.

    python benchmarks/ops.py [--only NAME] [--precision fp32|bf16]

On a CPU the shapes are the laptop profiles'. On a GPU they are the papers', `torch.compile` of the
plain op and Liger (if it is installed) are timed as well, and losing to Liger gives status 1.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rcp_perf import tables
from rcp_perf.optimizer.adamw import AdamW
from rcp_perf.selection.timing import Step, cases, stepper
from rcp_torch.device import DTYPES, choose_device, choose_precision, device_name
from rcp_torch.ops import Ops


def liger_ops() -> dict[str, Callable[..., Any]]:
    """Liger's kernels with our signatures. Its rotary kernel takes two tensors, so it has none."""
    if not importlib.util.find_spec("liger_kernel"):
        print("Liger is not installed: pip install liger-kernel")
        return {}
    from liger_kernel.transformers import functional as liger

    def loss(hidden: Tensor, matrix: Tensor, targets: Tensor, *rest: Any) -> Any:
        settings = {"label_smoothing": rest[-1], "reduction": "sum", "accum_dtype": torch.float32}
        return liger.liger_fused_linear_cross_entropy(hidden, matrix, targets, **settings)

    return {
        "layer_norm": liger.liger_layer_norm,
        "rms_norm": liger.liger_rms_norm,
        "add_rms_norm": lambda *inputs: liger.liger_fused_add_rms_norm(*inputs[:4]),
        "swiglu": liger.liger_swiglu,
        "linear_cross_entropy": loss,
    }


def optimizer_steps(device: torch.device) -> tuple[str, dict[str, Step]]:
    """The norm, clipping, AdamW and a moving average, on 64 matrices."""
    size = 2048 if device.type == "cuda" else 384
    weights = [torch.randn(size, size, device=device, requires_grad=True) for _ in range(64)]
    averages = {weight: weight.detach().clone() for weight in weights}
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    theirs, ours = torch.optim.AdamW(weights, 1e-4, fused=True), AdamW(weights, 1e-4)

    @torch.no_grad()
    def plain() -> None:
        float(torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True))
        theirs.step()
        torch._foreach_lerp_(list(averages.values()), weights, 0.01)

    def fused() -> None:
        ours.fused_step(1 / float(ours.gradient_norm()), averages, 0.99)

    return f"{64 * size * size / 1e6:.0f}M parameters", {"Plain": plain, "rcp": fused}


def milliseconds(steps: Sequence[Step], device: str) -> list[float]:
    """Each step's median time. The steps take turns, so that a busy spell harms all alike."""
    repeats = 5 if device == "cuda" else 1
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(9):
        for step, taken in zip(steps, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            if device == "cuda":
                torch.cuda.synchronize()
            taken.append((time.perf_counter() - start) * 1000 / repeats)
    return [statistics.median(taken[2:]) for taken in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="time only the ops whose name contains this")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--json", type=Path, help="also write the times to this file, as they come")
    options, device = parser.parse_args(), choose_device("auto")
    precision, gpu = choose_precision(options.precision, device), device.type == "cuda"
    dtype, ours = DTYPES[precision], tables.table("triton" if gpu else "cpp")
    plain = {op: getattr(Ops(), op) for op in ours}
    contenders = {"Plain": plain, "rcp": ours}
    if gpu:
        # Compiling the loss would unroll its chunks, and attention is one call already.
        fusible = [op for op in plain if "attention" not in op and "entropy" not in op]
        contenders["Compiled"] = {op: torch.compile(plain[op]) for op in fusible}
        contenders["Liger"] = liger_ops()
    print(f"{device_name(device)}, {precision}, torch {torch.__version__}; milliseconds\n")
    print(f"| Op | Input | {' | '.join(contenders)} | Speed-up |")
    print(f"|---|---|{'--:|' * (len(contenders) + 1)}")
    slower, found = [], {}

    def row(op: str, label: str, steps: dict[str, Step]) -> None:
        times = dict(zip(steps, milliseconds(list(steps.values()), device.type), strict=True))
        cells = " | ".join(f"{times[name]:.2f}" if name in times else "" for name in contenders)
        print(f"| `{op}` | {label} | {cells} | {times['Plain'] / times['rcp']:.1f} |", flush=True)
        found[f"{op}, {label}"] = times
        if options.json:
            options.json.write_text(json.dumps(found))
        if times["rcp"] > times.get("Liger", times["rcp"]):
            slower.append(op)

    for case in cases(device, dtype, *(16384, 1024) if gpu else (2000, 256)):
        if options.only in case.op and case.op in ours:
            having = {name: ops[case.op] for name, ops in contenders.items() if case.op in ops}
            steps = {name: stepper(f, case, device.type, dtype) for name, f in having.items()}
            row(case.op, case.label, steps)
    if options.only in "fused_adamw":
        row("fused_adamw", *optimizer_steps(device))
    if slower:
        print(f"MISSED slower than Liger: {', '.join(slower)}")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
