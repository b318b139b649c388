"""Every kernel against float64, in values and gradients, on each backend."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from perf_harness import agree, kernel_mask, launched, tensor, threads
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from rcp_perf.backend import launchers
from rcp_perf.ops.inputs import DEVICES
from rcp_torch.crowding import CROWDED
from rcp_torch.ops import Ops

PLAIN = Ops()
SHAPES = [(1, 1), (3, 5), (2, 3, 67), (37, 130), (130,)]
LAYOUTS = ["contiguous", "sliced", "transposed"]
AWKWARD = [(shape, "contiguous") for shape in SHAPES] + [((9, 70), x) for x in LAYOUTS[1:]]


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(("shape", "layout"), AWKWARD)
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_residual_norms(ops, device, norm, shape, layout, rate):
    affine = [tensor(shape[-1:], device) for _ in range(2 if norm == "layer_norm" else 1)]
    mask = kernel_mask(ops, shape, rate, device)

    def reference(branch, stream, *affine):
        summed = stream + branch * mask
        return getattr(PLAIN, norm)(summed, *affine, 1e-2), summed

    inputs = [tensor(shape, device, layout), tensor(shape, device, layout), *affine]
    agree(lambda *x: getattr(ops, f"add_{norm}")(*x, 1e-2, rate), reference, inputs)


@pytest.mark.parametrize(("shape", "layout"), AWKWARD)
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_norms(ops, device, norm, shape, layout):
    affine = [tensor(shape[-1:], device) for _ in range(2 if norm == "layer_norm" else 1)]
    agree(
        lambda *x: getattr(ops, norm)(*x, 1e-2),
        lambda *x: getattr(PLAIN, norm)(*x, 1e-2),
        [tensor(shape, device, layout), *affine],
    )


def test_layer_norm_of_values_far_from_zero(ops, device):
    agree(
        lambda *x: ops.layer_norm(*x, 1e-5),
        lambda *x: PLAIN.layer_norm(*x, 1e-5),
        [tensor((4, 100), device) + 1000, tensor((100,), device), tensor((100,), device)],
        tolerance=5e-4,
    )


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_a_residual_norm_may_go_unused(ops, device, used):
    agree(
        lambda *x: ops.add_layer_norm(*x, 1e-5, 0.0)[used],
        lambda *x: PLAIN.add_layer_norm(*x, 1e-5, 0.0)[used],
        [tensor(shape, device) for shape in [(5, 9), (5, 9), (9,), (9,)]],
    )


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(("shape", "layout"), AWKWARD)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_bias_activation(ops, device, activation, shape, layout, rate):
    mask = kernel_mask(ops, shape, rate, device)
    agree(
        lambda x, bias: ops.bias_activation(x, bias, activation, rate),
        lambda x, bias: PLAIN.bias_activation(x, bias, activation, 0.0) * mask,
        [tensor(shape, device, layout), tensor(shape[-1:], device)],
    )


@pytest.mark.parametrize(("shape", "layout"), AWKWARD)
def test_swiglu(ops, device, shape, layout):
    agree(ops.swiglu, PLAIN.swiglu, [tensor(shape, device, layout) for _ in range(2)])


def test_activations_over_their_whole_range(ops, device):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, -100, 100, 1e4])]).to(device)
    x.requires_grad_()
    for run in (
        lambda ops, x: ops.bias_activation(x, torch.zeros_like(x), "gelu", 0.0),
        lambda ops, x: ops.swiglu(x, torch.ones_like(x)),
    ):
        got, wanted = run(ops, x), run(PLAIN, x.double())
        torch.testing.assert_close(got, wanted.float(), rtol=2e-6, atol=1e-6)
        slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (got, wanted)]
        torch.testing.assert_close(*slopes, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "angles"),
    [((1, 2), (1,)), ((7, 3, 10), (7, 5)), ((2, 5, 3, 64), (5, 32)), ((2, 5, 1, 70), (2, 1, 35))],
)
def test_rotary(ops, device, shape, angles, layout):
    angle = tensor(angles, device)
    agree(
        lambda x: ops.rotary(x, angle.cos(), angle.sin()),
        lambda x: PLAIN.rotary(x, angle.cos(), angle.sin()),
        [tensor(shape, device, layout)],
    )


def cross_entropy(hidden, weight, targets, bias, token_weights, smoothing, suppressed):
    """The definition, with all the logits at once."""
    logits = hidden @ weight.T + (0 if bias is None else bias)
    allowed = torch.arange(len(weight), device=hidden.device) != suppressed
    log_p = logits.masked_fill(~allowed, -math.inf).log_softmax(-1)
    nll = -log_p.gather(1, targets.view(len(hidden), -1))
    losses = ((1 - smoothing) * nll - smoothing * log_p[:, allowed].mean(1, keepdim=True)).sum(1)
    scaled = losses if token_weights is None else losses * token_weights
    return scaled.sum(), nll.view(targets.shape).detach()


@pytest.mark.parametrize(
    ("rows", "vocabulary", "k", "biased", "weighted", "smoothing", "suppressed", "layout"),
    [
        (1, 2, None, False, False, 0.0, -1, "contiguous"),
        (7, 33, None, True, False, 0.1, -1, "sliced"),
        (7, 33, 3, False, True, 0.1, 32, "transposed"),
        (21, 5, 4, True, True, 0.2, 0, "contiguous"),
        (5, 64, 1, True, False, 0.0, 16, "contiguous"),
        (3, 64, 2, False, False, 1.0, 15, "contiguous"),
        (2, 151936, 2, True, True, 0.1, 151669, "contiguous"),
    ],
)
def test_linear_cross_entropy(
    ops, device, monkeypatch, rows, vocabulary, k, biased, weighted, smoothing, suppressed, layout
):
    monkeypatch.setattr("rcp_perf.ops.cross_entropy.FEWEST_ROWS", 8)
    monkeypatch.setattr("rcp_perf.ops.cross_entropy.CHUNK_ELEMENTS", {"cpp": 1, "triton": 1})
    targets = torch.randint(vocabulary, (rows,) if k is None else (rows, k), device=device)
    targets[targets == suppressed] = 1
    weights = torch.rand(rows, device=device) if weighted else None
    hidden_id = None if suppressed < 0 else suppressed
    inputs = [tensor((rows, 6), device, layout), tensor((vocabulary, 6), device, layout)]
    agree(
        lambda h, w, b=None: ops.linear_cross_entropy(
            h, w, targets, b, weights, smoothing, hidden_id
        ),
        lambda h, w, b=None: cross_entropy(h, w, targets, b, weights, smoothing, suppressed),
        inputs + [tensor((vocabulary,), device)] * biased,
    )


def test_cross_entropy_of_huge_logits(ops, device):
    targets = torch.arange(4, device=device)
    agree(
        lambda h, w: ops.linear_cross_entropy(h, w, targets, smoothing=0.1),
        lambda h, w: cross_entropy(h, w, targets, None, None, 0.1, -1),
        [tensor((4, 8), device) * 300, tensor((50, 8), device)],
    )


def test_cross_entropy_with_a_frozen_matrix_and_without_gradients(ops, device):
    weight, targets = tensor((3000, 64), device) / 8, torch.arange(4, device=device)
    hidden = tensor((4, 64), device)
    agree(
        lambda h: ops.linear_cross_entropy(h, weight, targets),
        lambda h: cross_entropy(h, weight.double(), targets, None, None, 0.0, -1),
        [hidden],
    )
    with torch.no_grad(), launched() as kernels:
        got = ops.linear_cross_entropy(hidden, weight, targets)
    assert kernels
    torch.testing.assert_close(got, PLAIN.linear_cross_entropy(hidden, weight, targets))


@pytest.mark.parametrize("target", [-100, 9])
def test_a_target_outside_the_vocabulary_does_not_pass(ops, backend, device, target):
    inputs = tensor((2, 4), device), tensor((9, 4), device), torch.tensor([1, target]).to(device)
    if backend == "cpp":
        with pytest.raises(IndexError, match=f"Target {target} is outside"):
            ops.linear_cross_entropy(*inputs)
    else:
        assert ops.linear_cross_entropy(*inputs)[0].isnan()


def calls(device, rows=6, rate=0.0, narrow=torch.float32):
    """Each op as a function of the table and its tensors, with those tensors."""
    x, y = tensor((rows, 24), device).to(narrow), tensor((rows, 24), device)
    gain, bias, matrix = tensor((24,), device), tensor((24,), device), tensor((24, 24), device) / 4
    angle, targets = tensor((rows, 6), device), torch.arange(rows, device=device)
    return {
        "dropout": (lambda ops, x: ops.dropout(x, rate), [x]),
        "layer_norm": (lambda ops, *t: ops.layer_norm(*t, 1e-5), [x, gain, bias]),
        "rms_norm": (lambda ops, *t: ops.rms_norm(*t, 1e-5), [x, gain]),
        "add_layer_norm": (lambda ops, *t: ops.add_layer_norm(*t, 1e-5, rate), [x, y, gain, bias]),
        "add_rms_norm": (lambda ops, *t: ops.add_rms_norm(*t, 1e-5, rate), [x, y, gain]),
        "relu": (lambda ops, *t: ops.bias_activation(*t, "relu", rate), [x, bias]),
        "gelu": (lambda ops, *t: ops.bias_activation(*t, "gelu", rate), [x, bias]),
        "swiglu": (lambda ops, *t: ops.swiglu(*t), [x, y.to(narrow)]),
        "rotary": (lambda ops, x: ops.rotary(x, angle.cos(), angle.sin()), [x.view(rows, 2, 12)]),
        "loss": (
            lambda ops, h, w, b: ops.linear_cross_entropy(h, w, targets, b, smoothing=0.1),
            [y, matrix, bias],
        ),
    }


OPS = list(calls("cpu"))
RANDOM_OPS = ["dropout", "add_layer_norm", "add_rms_norm", "relu", "gelu"]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def gradients(function, inputs):
    torch.manual_seed(3)
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = as_tuple(function(*leaves))
    return [*results, *torch.autograd.grad(sum(y.square().sum() for y in results), leaves)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", OPS[1:])
def test_under_autocast(ops, backend, device, name, dtype):
    dtype = getattr(torch, dtype)
    if (backend, dtype) == ("cpp", torch.float16):
        pytest.skip("fp16 on a CPU runs the plain ops")
    run, inputs = calls(device, narrow=dtype)[name]

    def autocast(ops, *inputs):
        with torch.autocast(device, dtype):
            return as_tuple(run(ops, *inputs))

    tolerance = 2e-2 if dtype == torch.bfloat16 else 3e-3
    agree(lambda *x: autocast(ops, *x), lambda *x: run(PLAIN, *x), inputs, tolerance)
    assert [y.dtype for y in autocast(ops, *inputs)] == [y.dtype for y in autocast(PLAIN, *inputs)]


@pytest.mark.parametrize("name", OPS)
def test_empty_inputs(ops, device, name):
    run, inputs = calls(device, rows=0, rate=0.1)[name]
    got, wanted = (gradients(lambda *x, t=table: run(t, *x), inputs) for table in (ops, PLAIN))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", OPS)
def test_float64_keeps_its_precision(ops, device, name):
    run, inputs = calls(device, rate=0.1)[name]
    inputs = [x.double() for x in inputs]
    got, wanted = (gradients(lambda *x, t=table: run(t, *x), inputs) for table in (ops, PLAIN))
    torch.testing.assert_close(got, wanted, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("name", OPS)
def test_a_nan_is_not_hidden(ops, device, name):
    run, inputs = calls(device, rate=0.5)[name]
    inputs[0].view(-1)[5] = math.nan
    assert as_tuple(run(ops, *inputs))[0].isnan().any()


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_checkpointing_replays_the_dropout(ops, device, name):
    run, inputs = calls(device, rate=0.4)[name]
    direct = gradients(lambda *x: run(ops, *x), inputs)
    replayed = gradients(lambda *x: checkpoint(run, ops, *x, use_reentrant=False), inputs)
    torch.testing.assert_close(replayed, direct, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_compiles_as_one_graph(ops, device, name):
    run, inputs = calls(device, rate=0.4)[name]
    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(
        gradients(lambda *x: compiled(ops, *x), inputs), gradients(lambda *x: run(ops, *x), inputs)
    )


@pytest.mark.parametrize(("shape", "layout"), AWKWARD)
def test_dropout_uses_one_mask_in_both_passes(ops, device, shape, layout):
    mask = kernel_mask(ops, shape, 0.3, device)
    agree(lambda x: ops.dropout(x, 0.3), lambda x: x * mask, [tensor(shape, device, layout)])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_dropout_masks_are_independent_draws(cpp, rate):
    ones = torch.ones(512, 4096)
    first, second = cpp.dropout(ones, rate), cpp.dropout(ones, rate)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    a, b = (((x == 0).double() - rate) / math.sqrt(rate * (1 - rate)) for x in (first, second))
    shifted = [a.roll(by, dim) for by in (1, 2, 16, 64) for dim in (0, 1)]
    for product in [a, a * b, *(a * other for other in shifted)]:
        assert abs(product.mean()) < 5 / math.sqrt(a.numel())
    for dim in (0, 1):
        assert (a.sum(dim).square().mean() / a.shape[dim]).item() == pytest.approx(1, abs=0.25)


def test_triton_has_the_same_masks(triton, cpp, monkeypatch):
    seed = torch.tensor([(1 << 62) - 12345])
    monkeypatch.setattr("rcp_perf.ops.dropout.draw_seed", lambda rate: seed)
    ones = torch.ones(5, 1100)
    assert torch.equal(
        triton.dropout(ones.to(DEVICES["triton"]), 0.3).cpu(), cpp.dropout(ones, 0.3)
    )


def test_dropout_at_the_limits_of_its_rate(ops, device):
    x = tensor((3, 40), device)
    assert not ops.dropout(x, 1.0).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        ops.dropout(x, 1.5)


@pytest.mark.parametrize("name", OPS[:-1])
def test_rows_past_two_to_the_31_elements(ops, device, name):
    run, (x, *others) = calls(device, rows=3, rate=0.3, narrow=torch.bfloat16)[name]
    # On a CPU, only the three pages that are touched take memory.
    storage = torch.empty((1 << 31) + 64, dtype=x.dtype, device=device)
    far = storage.as_strided(x.shape, ((1 << 30) + 16, *x.stride()[1:])).copy_(x)
    got, wanted = (gradients(lambda *t: run(ops, *t), [first, *others]) for first in (far, x))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_logits_past_two_to_the_31_elements(ops, backend, device):
    logits = tensor((3, 40), device).bfloat16()
    storage = torch.empty((1 << 31) + 128, dtype=logits.dtype, device=device)
    far = storage.as_strided(logits.shape, ((1 << 30) + 32, 1)).copy_(logits)
    targets, losses = torch.tensor([[0], [7], [39]], device=device), []
    for x in (far, logits):
        nll, loss = torch.empty(3, 1, device=device), torch.empty(3, device=device)
        launchers(backend).cross_entropy(x, None, targets, 0.1, -1, True, nll, loss)
        losses.append(loss)
    torch.testing.assert_close([far, losses[0]], [logits, losses[1]], rtol=0, atol=0)


@pytest.mark.parametrize("width", [1088, 2100])
def test_rows_wider_than_a_tile(ops, device, width):
    x, y, vector = tensor((3, width), device), tensor((3, width), device), tensor((width,), device)
    mask = kernel_mask(ops, x.shape, 0.2, device)
    agree(ops.swiglu, PLAIN.swiglu, [x, y])
    agree(lambda *t: ops.rms_norm(*t, 1e-5), lambda *t: PLAIN.rms_norm(*t, 1e-5), [x, vector])
    agree(
        lambda *t: ops.bias_activation(*t, "gelu", 0.2),
        lambda *t: PLAIN.bias_activation(*t, "gelu", 0.0) * mask,
        [x, vector],
    )


@pytest.mark.parametrize("name", OPS[:-1])
@pytest.mark.parametrize("crowded", [0, 1])
def test_cpp_results_do_not_depend_on_the_threads(cpp, name, crowded, monkeypatch):
    monkeypatch.setattr(CROWDED, "value", crowded)
    run, inputs = calls("cpu", rows=1500, rate=0.1)[name]
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(gradients(lambda *x: run(cpp, *x), inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_callers_share_the_helpers_of_a_busy_machine(cpp, monkeypatch):
    monkeypatch.setattr(CROWDED, "value", 1)
    inputs = torch.randn(4, 300, 128)
    wanted = [cpp.swiglu(x, x) for x in inputs]

    def repeated(x):
        return [cpp.swiglu(x, x) for _ in range(200)]

    with threads(5), ThreadPoolExecutor(len(inputs)) as callers:
        for results, one in zip(callers.map(repeated, inputs), wanted, strict=True):
            assert all(torch.equal(result, one) for result in results)


@pytest.mark.parametrize("name", OPS)
def test_fake_tensors_get_the_shapes_and_types_of_real_ones(cpp, name):
    run, inputs = calls("cpu", rate=0.1, narrow=torch.bfloat16)[name]
    real = gradients(lambda *x: run(cpp, *x), inputs)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = gradients(lambda *x: run(cpp, *x), [mode.from_tensor(x) for x in inputs])
    assert [(x.shape, x.dtype) for x in fake] == [(x.shape, x.dtype) for x in real]
