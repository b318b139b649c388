"""The C++ matmul, and the linear layer on it, against float64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from perf_harness import agree, launched, tensor, threads
from torch import nn

from rcp_perf.cpp.product import multiply
from rcp_torch.linear import route_linears
from rcp_torch.packing import Packing

# Rows, depth and columns on either side of a tile, a block of rows, a block of words and a slab.
SIZES = [(1, 1, 1), (5, 33, 17), (6, 32, 64), (97, 513, 65), (200, 1025, 3), (7, 31, 2100)]
TYPES = [torch.float32, torch.bfloat16]


def whole_numbers(shape, layout="contiguous", dtype=torch.float32):
    """Exact in bf16, with sums that are exact in fp32, so that results must be equal."""
    return tensor(shape, "cpu", layout).to(dtype).mul_(3).round_()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_products_are_exact_in_every_layout_and_type(rows, depth, columns, dtype):
    forms = list(itertools.product(["sliced", "transposed"], TYPES))
    for left_form, right_form, out_type in itertools.product(forms, forms, TYPES):
        left = whole_numbers((rows, depth), *left_form)
        right = whole_numbers((depth, columns), *right_form)
        bias = whole_numbers((columns,))
        frame = whole_numbers((rows + 1, columns + 2), dtype=out_type)
        wanted = frame.double()
        wanted[:-1, 1:-1] += left.double() @ right.double() + bias
        multiply(left, right, frame[:-1, 1:-1], dtype, bias, accumulate=True)
        assert torch.equal(frame, wanted.to(out_type))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rows", [20, 300])
def test_a_row_depends_on_neither_threads_nor_other_rows(rows, dtype):
    left, right = torch.randn(rows, 700), torch.randn(700, 300)
    wanted = multiply(left, right, torch.empty(rows, 300), dtype)
    for count in (2, 5):
        with threads(count):
            assert torch.equal(multiply(left, right, torch.empty(rows, 300), dtype), wanted)
    assert torch.equal(multiply(left[7:9], right, torch.empty(2, 300), dtype), wanted[7:9])


def test_factors_past_two_to_the_31_elements():
    near = whole_numbers((3, 40), dtype=torch.bfloat16)
    storage = torch.empty((1 << 31) + 128, dtype=near.dtype)
    far = storage.as_strided(near.shape, ((1 << 30) + 32, 1)).copy_(near)
    for left, right in ((far, far.T), (far.T, far)):
        out = torch.empty(len(left), len(left))
        assert torch.equal(multiply(left, right, out, near.dtype), left.float() @ right.float())


@pytest.mark.parametrize("layout", ["contiguous", "sliced", "transposed"])
@pytest.mark.parametrize("shape", [(16, 1), (3, 11, 67), (130, 600)])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(cpp, shape, layout, biased):
    inputs = [tensor(shape, "cpu", layout), tensor((70, shape[-1]), "cpu", layout)]
    agree(cpp.linear, F.linear, inputs + [tensor((70,), "cpu")] * biased)


@pytest.mark.parametrize("frozen", [0, 1])
def test_linear_with_a_frozen_input(cpp, frozen):
    inputs = [tensor((20, 9), "cpu"), tensor((5, 9), "cpu")]
    fixed = inputs.pop(frozen)
    order = 1 if frozen else -1
    agree(
        lambda x: cpp.linear(*[x, fixed][::order]),
        lambda x: F.linear(*[x, fixed.double()][::order]),
        inputs,
    )


def test_routed_layers_keep_their_weights_and_use_the_kernel(cpp):
    plain = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3, bias=False))
    routed, x = copy.deepcopy(route_linears(copy.deepcopy(plain), cpp)), torch.randn(40, 8)
    with launched() as kernels, torch.no_grad():
        torch.testing.assert_close(routed(x), plain(x))
    assert len(kernels) == 2
    torch.testing.assert_close(routed.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_linear_and_attention_compile_as_one_graph_under_autocast(cpp):
    packing = Packing.of([9, 20, 4])

    def layer(x, weight, bias):
        qkv = cpp.linear(x, weight, bias).unflatten(1, (3, 2, -1)).unbind(1)
        return cpp.attention(*qkv, packing, packing, True, 0.2)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(33, 8), (48, 8), (48,)]]
    results = []
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            out = run(*inputs)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results)
