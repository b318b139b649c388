"""Times each kernel beside the plain op, forward and backward, at the recipes' shapes.

    python benchmarks/kernels.py [--only NAME]

On a CPU the shapes are the laptop profiles', in fp32. On a GPU they are the papers', in bf16, and
`torch.compile` of the plain op and Liger (if it is installed) are timed as well.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcp_perf import tables
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    arguments: Sequence[Any]


def cases(device: str) -> Iterator[Case]:
    gpu = device == "cuda"
    narrow = torch.bfloat16 if gpu else torch.float32
    rows, width, heads = (16384, 1024, 16) if gpu else (2000, 256, 4)

    def new(*shape: int, dtype: torch.dtype = narrow) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    wide = partial(new, dtype=torch.float32)
    x, stream, gain, bias = new(rows, width), wide(rows, width), wide(width), wide(width)
    shape = f"{rows} x {width}"
    yield Case("dropout", shape, (x, 0.1))
    yield Case("layer_norm", shape, (stream, gain, bias, 1e-5))
    yield Case("rms_norm", shape, (stream, gain, 1e-5))
    yield Case("add_layer_norm", f"{shape}, dropout", (x, stream, gain, bias, 1e-5, 0.1))
    yield Case("add_rms_norm", shape, (x, stream, gain, 1e-5, 0.0))

    inner, shape = new(rows, 4 * width), f"{rows} x {4 * width}"
    yield Case("bias_activation", f"{shape}, ReLU, dropout", (inner, wide(4 * width), "relu", 0.1))
    yield Case("bias_activation", f"{shape}, GELU", (inner, wide(4 * width), "gelu", 0.0))
    yield Case("swiglu", shape, (inner, new(rows, 4 * width)))
    angle = torch.randn(rows, 32, device=device)
    yield Case("rotary", f"{rows} x {heads} x 64", (new(rows, heads, 64), angle.cos(), angle.sin()))

    for label, lengths, causal, rate in [
        ("10 to 20 tokens, dropout", np.random.default_rng(0).integers(10, 21, rows // 15), 0, 0.1),
        ("128 tokens, dropout", [128] * (rows // 128), 0, 0.1),
        ("128 tokens", [128] * (rows // 128), 0, 0.0),
        ("512 tokens", [512] * (rows // 512), 0, 0.0),
        ("1024 tokens, causal", [1024] * (rows // 1000), 1, 0.0),
    ]:
        packing = Packing(*(t.to(device) for t in vars(Packing.of(lengths)).values()))
        qkv = [part.requires_grad_() for part in new(packing.tokens, 3, heads, 64).data.unbind(1)]
        yield Case("attention", label, (*qkv, packing, packing, bool(causal), rate))

    for vocabulary in (33712, 151936) if gpu else (8000,):
        matrix = (wide(vocabulary, width).data / width**0.5).requires_grad_()
        targets = torch.randint(vocabulary, (rows,), device=device)
        label = f"{rows} x {width} x {vocabulary}, smoothed"
        yield Case("linear_cross_entropy", label, (x, matrix, targets, None, None, 0.1))


def stepper(function: Callable[..., Any], case: Case, device: str) -> Callable[[], None]:
    leaves = [x for x in case.arguments if isinstance(x, Tensor) and x.requires_grad]
    slopes: list[Tensor] = []

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            results = function(*case.arguments)
        results = results if isinstance(results, tuple) else (results,)
        outputs = [y for y in results if y.requires_grad]
        if not slopes:
            slopes.extend(torch.randn_like(y) for y in outputs)
        torch.autograd.grad(outputs, leaves, slopes)

    return step


def milliseconds(steps: Sequence[Callable[[], None]], device: str) -> list[float]:
    """Each step's median time. The steps take turns, so that a busy spell harms all alike."""
    repeats = 5 if device == "cuda" else 1
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(13):
        for step, taken in zip(steps, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            if device == "cuda":
                torch.cuda.synchronize()
            taken.append((time.perf_counter() - start) * 1000 / repeats)
    return [statistics.median(taken[2:]) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="time only the ops whose name contains this")
    only = parser.parse_args().only
    device = "cpu"
    table = tables.table("cpp")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; milliseconds\n")
    print("| Op | Input | Plain | rcp | Speed-up |\n|---|---|--:|--:|--:|")
    for case in cases(device):
        if only in case.op and case.op in table:
            functions = [getattr(Ops(), case.op), table[case.op]]
            plain, ours = milliseconds([stepper(f, case, device) for f in functions], device)
            print(f"| `{case.op}` | {case.label} | {plain:.2f} | {ours:.2f} | {plain / ours:.1f} |")


if __name__ == "__main__":
    main()
