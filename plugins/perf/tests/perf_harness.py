"""Inputs for the kernel tests, and the comparison with a float64 reference."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from rcp_perf.ops.registered import Registered

SEED = 7


def tensor(shape, device, layout="contiguous"):
    if layout == "sliced":
        return torch.randn(*shape[:-1], shape[-1] + 3, device=device)[..., 1:-2]
    if layout == "transposed":
        return torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape))))
    return torch.randn(shape, device=device)


def kernel_mask(ops, shape, rate, device):
    """The factors that any kernel's dropout applies inside `agree`."""
    torch.manual_seed(SEED)
    return ops.dropout(torch.ones(shape, device=device), rate).double()


@contextmanager
def launched():
    """Collects the kernel ops that run inside it."""
    ops, call = [], Registered.__call__
    with patch.object(Registered, "__call__", lambda op, *x: ops.append(op) or call(op, *x)):
        yield ops


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def agree(kernel, reference, inputs, tolerance=1e-5):
    """Results and gradients must be within `tolerance` of the reference's largest element."""
    narrow = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    before = [x.clone() for x in inputs]
    torch.manual_seed(SEED)
    with launched() as kernels:
        got = kernel(*narrow)
    assert kernels, "the plain op ran in the kernel's place"
    wanted = reference(*wide)
    got, wanted = (list(y) if isinstance(y, tuple) else [y] for y in (got, wanted))
    assert [y.requires_grad for y in got] == [y.requires_grad for y in wanted]
    slopes = [tensor(y.shape, y.device, "sliced" if y.dim() else "").to(y.dtype) for y in got]
    for results, leaves in ((got, narrow), (wanted, wide)):
        pairs = [
            (y, s.to(y.dtype)) for y, s in zip(results, slopes, strict=True) if y.requires_grad
        ]
        outputs, grads = zip(*pairs, strict=True)
        results += torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
    for actual, expected in zip(got, wanted, strict=True):
        limit = tolerance * max(1.0, expected.abs().max().item())
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=limit)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)
