"""Times an op, forward and backward, at the recipes' shapes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcp_perf.ops.inputs import PLAIN
from rcp_torch.device import to_device
from rcp_torch.packing import Packing

Step = Callable[[], None]

_ROUNDS = 7
# Timing cannot tell closer ones apart, and a choice should not change from one check to the next.
_MARGIN = 1.1


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    arguments: Sequence[Any]


def cases(device: torch.device, narrow: torch.dtype, rows: int, width: int) -> Iterator[Case]:
    heads = width // 64

    def new(*shape: int, dtype: torch.dtype = narrow) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    wide = partial(new, dtype=torch.float32)
    x, stream, gain, bias = new(rows, width), wide(rows, width), wide(width), wide(width)
    shape = f"{rows} x {width}"
    yield Case("linear", f"{shape} x {4 * width}", (stream, wide(4 * width, width)))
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

    sentences = np.random.default_rng(0).integers(10, 21, rows // 15).tolist()
    for label, lengths, causal, rate in [
        ("10 to 20 tokens, dropout", sentences, 0, 0.1),
        ("128 tokens, dropout", [128] * (rows // 128), 0, 0.1),
        ("128 tokens", [128] * (rows // 128), 0, 0.0),
        ("512 tokens", [512] * (rows // 512), 0, 0.0),
        ("1024 tokens, causal", [1024] * (rows // 1000), 1, 0.0),
    ]:
        packing = to_device(Packing.of(lengths), device)
        qkv = [part.requires_grad_() for part in new(packing.tokens, 3, heads, 64).data.unbind(1)]
        yield Case("attention", label, (*qkv, packing, packing, bool(causal), rate))

    packing = to_device(Packing.of([512] * (rows // 500)), device)
    ends = (packing.positions // 8 * 8 + 8).clamp(min=256)
    spans = torch.stack([torch.zeros_like(ends), ends], 1).unsqueeze(1).int()
    qkv = [new(packing.tokens, count, 128) for count in (heads, heads // 2, heads // 2)]
    yield Case("span_attention", "512 tokens, blocks of 8", (*qkv, packing, packing, spans))

    for vocabulary in (33712, 151936) if device.type == "cuda" else (4 * rows,):
        matrix = (wide(vocabulary, width).data / width**0.5).requires_grad_()
        targets = torch.randint(vocabulary, (rows,), device=device)
        label = f"{rows} x {width} x {vocabulary}, smoothed"
        yield Case("linear_cross_entropy", label, (x, matrix, targets, None, None, 0.1))


def stepper(function: Callable[..., Any], case: Case, device: str, dtype: torch.dtype) -> Step:
    leaves = [x for x in case.arguments if isinstance(x, Tensor) and x.requires_grad]
    slopes: list[Tensor] = []

    def step() -> None:
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            results = function(*case.arguments)
        results = results if isinstance(results, tuple) else (results,)
        outputs = [y for y in results if y.requires_grad]
        if not slopes:
            slopes.extend(torch.randn_like(y) for y in outputs)
        torch.autograd.grad(outputs, leaves, slopes)

    return step


def is_slower(op: str, kernel: Callable[..., Any], dtype: torch.dtype) -> bool:
    """Whether it clearly loses to the plain op on some input, on this CPU.

    The clock is one thread's CPU time, which other programs disturb least.
    """

    def seconds(step: Step) -> float:
        began = time.thread_time()
        step()
        return time.thread_time() - began

    def loses(case: Case) -> bool:
        steps = [stepper(f, case, "cpu", dtype) for f in (kernel, getattr(PLAIN, op))]
        rounds = ([*map(seconds, steps)] for _ in range(1 + _ROUNDS))
        next(rounds)
        return all(ours > _MARGIN * plain for ours, plain in rounds)

    return any(loses(case) for case in _cpu_cases(dtype) if case.op == op)


@cache
def _cpu_cases(dtype: torch.dtype) -> list[Case]:
    return list(cases(torch.device("cpu"), dtype, 1024, 128))
