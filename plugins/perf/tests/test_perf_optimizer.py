"""The fused optimizer against torch's in float64: the CPU build, and the CUDA source."""

import copy
import ctypes
import math
import re
import subprocess
from pathlib import Path

import pytest
import torch

import rcp
from rcp_perf.cpp.build import SOURCES
from rcp_perf.optimizer import FusedAdamW, cuda, slots
from rcp_perf.optimizer.adamw import AdamW

SHAPES = [(1,), (0,), (slots.CHUNK,), (3, 7), (2 * slots.CHUNK + 1,), (130, 129)]
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(scope="module")
def cuda_on_cpu(tmp_path_factory):
    library = tmp_path_factory.mktemp("cuda") / "kernels.so"
    source = Path(__file__).with_name("perf_cuda_on_cpu.cpp")
    flags = ["-O1", "-fopenmp", "-shared", "-fPIC", f"-I{SOURCES}"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture(params=["cpu", "cuda source on cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def place(request, monkeypatch):
    if request.param != "cuda source on cpu":
        return request.param
    library = request.getfixturevalue("cuda_on_cpu")
    monkeypatch.setattr(
        slots,
        "launch",
        lambda name, _, chunks, values: library[f"run_{name}"](chunks, cuda.THREADS, *values),
    )
    return "cpu"


def groups(parameters):
    return [
        {"params": parameters[:3], "weight_decay": 0.1},
        {"params": parameters[3:], "weight_decay": 0.0, "betas": (0.5, 0.9)},
    ]


def test_steps_equal_clipping_then_adamw_then_averaging(place):
    ours = [torch.randn(shape, device=place, requires_grad=True) for shape in SHAPES]
    theirs = [x.detach().double().requires_grad_() for x in ours]
    averages = {x: torch.randn_like(x) for x in ours[1:]}
    expected = [x.double() for x in averages.values()]
    fused = AdamW(groups(ours), 0.0, eps=1e-3)
    plain = torch.optim.AdamW(groups(theirs), 0.0, eps=1e-3)
    for step, (lr, decay) in enumerate([(0.0, 0.0), (0.1, 0.5), (0.03, 0.9), (0.2, 0.999)]):
        for number, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            # One parameter misses a step, and so keeps a count of its own.
            y.grad = None if (step, number) == (1, 3) else torch.randn_like(x).double()
            x.grad = None if y.grad is None else (y.grad.float() * 1024).t().contiguous().t()
        for group in (*fused.param_groups, *plain.param_groups):
            group["lr"] = lr
        norm = fused.gradient_norm().item() / 1024
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, 2.0).item(), rel=1e-6)
        fused.fused_step(2.0 / norm / 1024, averages, decay)
        plain.step()
        expected = [a.lerp(y, 1 - decay) for a, y in zip(expected, theirs[1:], strict=True)]
        got = [x.double() for x in (*ours, *averages.values())]
        torch.testing.assert_close(got, theirs + expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_one_bad_element_shows_in_the_norm(place, value):
    x = torch.zeros(3 * slots.CHUNK + 5, device=place, requires_grad=True)
    x.grad = torch.ones_like(x)
    x.grad[-1] = value
    assert not AdamW([x], 0.1).gradient_norm().isfinite()


@pytest.mark.parametrize("ours_first", [True, False])
def test_state_passes_to_and_from_torchs_adamw(ours_first):
    def train(kinds):
        x = torch.linspace(-1, 1, 50).requires_grad_()
        state = None
        for number, kind in enumerate(kinds, 1):
            optimizer = kind([x], 0.1, weight_decay=0.1)
            if state:
                optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            x.grad = (number * x.detach()).sin()
            optimizer.step()
            state = copy.deepcopy(optimizer.state_dict()["state"])
        return x

    mixed = [AdamW, torch.optim.AdamW][:: 1 if ours_first else -1] * 2
    torch.testing.assert_close(train(mixed), train([torch.optim.AdamW] * 4))


def test_state_of_the_wrong_shape_is_refused():
    x = torch.ones(100, requires_grad=True)
    x.grad = torch.ones(100)
    with pytest.raises(ValueError, match="must all have that shape"):
        AdamW([x], 0.1).fused_step(1.0, {x: torch.ones(3)})


def test_the_component_refuses_parameters_that_are_not_fp32():
    with pytest.raises(rcp.InputError, match="whole fp32 parameters"):
        FusedAdamW(lr=0.1).build_optimizer({"w": torch.ones(2, dtype=torch.bfloat16)})


def test_the_component_tries_its_kernels_first(place, monkeypatch):
    parameters = {"w": torch.ones(2, 2, device=place, requires_grad=True)}
    assert isinstance(FusedAdamW(lr=0.1).build_optimizer(parameters), AdamW)
    monkeypatch.setattr(slots, "CHUNK", 2 * slots.CHUNK)
    with pytest.raises(rcp.RunError, match="disagrees with torch"):
        FusedAdamW(lr=0.1).build_optimizer(parameters)


@pytest.mark.parametrize("architecture", [80, 90])
def test_nvrtc_compiles_it_without_spills(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin, messages = cuda.compile_cubin(architecture, "--ptxas-options=-v")
    assert cubin.startswith(b"\x7fELF")
    usage = re.findall(
        r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill", messages
    )
    assert sorted(usage) == [("adamw_step", "0", "0"), ("gradient_squares", "0", "0")]
