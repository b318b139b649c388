"""Building the C++ kernels, and what `[kernels]` does when they work and when they do not."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import rcp
from rcp_perf import tables
from rcp_perf.cpp import build, product
from rcp_perf.kernels import Cpp, Triton
from rcp_perf.selection import verdicts
from rcp_perf.selection.timing import is_slower
from rcp_perf.selection.trials import Trial, WrongResultError
from rcp_torch._kernels import Auto
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing

CPP = dict.fromkeys(tables.table("cpp"), "cpp")


@pytest.fixture
def log():
    return []


@pytest.fixture
def context(log, tmp_path):
    return rcp.Context(1, tmp_path, log.append)


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """An empty cache, and no library loaded."""

    def forget():
        product.is_faster.cache_clear()
        build.library.cache_clear()
        build.library_file.cache_clear()

    monkeypatch.setenv("RCP_CACHE", str(tmp_path / "cache"))
    forget()
    yield
    forget()


def test_auto_takes_the_kernels_and_remembers_that_they_passed(context, log, monkeypatch):
    state = torch.get_rng_state()
    assert Auto().build_ops("cpu", "fp32", None, True, context).replaced == CPP
    assert torch.equal(torch.get_rng_state(), state)
    log.clear()
    monkeypatch.setattr(verdicts, "_probe", None)
    assert Auto().build_ops("cpu", "fp32", None, True, context).replaced == CPP
    assert Cpp().build_ops("cpu", "fp32", context).replaced == CPP
    assert log == []


@pytest.mark.parametrize("kept", [[], ["dropout", "swiglu"]])
def test_a_resumed_run_keeps_its_choices(context, kept):
    recorded = Ops().choices | dict.fromkeys(kept, "cpp")
    assert Auto().build_ops("cpu", "fp32", recorded, True, context).choices == recorded


def test_a_slower_kernel_runs_only_where_the_choice_is_fixed(context, log, monkeypatch):
    monkeypatch.setattr(verdicts, "faults", lambda *_, **__: {"attention": verdicts.SLOWER})
    choices = Auto().build_ops("cpu", "fp32", None, False, context).choices
    assert choices == Ops().choices | CPP | {"attention": "plain"}
    assert Auto().build_ops("cpu", "fp32", None, True, context).replaced == CPP
    assert Auto().build_ops("cpu", "fp32", Ops().choices | CPP, False, context).replaced == CPP
    assert Cpp().build_ops("cpu", "fp32", context).replaced == CPP
    assert log == []


def test_attention_that_is_slower_on_long_rows_keeps_the_short_ones(context, monkeypatch):
    monkeypatch.setattr(verdicts, "faults", lambda *_, **__: {"attention": verdicts.SLOWER_IF_LONG})
    ops = Auto().build_ops("cpu", "fp32", None, False, context)
    assert ops.replaced == CPP | {"attention": "cpp on short rows"}
    for lengths, is_ours in (([9, 70], True), ([70, 70], False)):
        packing, x = Packing.of(lengths), torch.randn(sum(lengths), 2, 8, requires_grad=True)
        out = ops.attention(x, x, x, packing, packing)
        assert ("packed_attention" in out.grad_fn.name()) == is_ours
        torch.testing.assert_close(out, Ops().attention(x, x, x, packing, packing))
    monkeypatch.setattr(verdicts, "faults", lambda *_, **__: {})
    resumed = Auto().build_ops("cpu", "fp32", ops.choices, False, context)
    assert (resumed.choices, resumed.attention) == (ops.choices, ops.attention)


def test_timing_tells_a_kernel_that_does_more_work_from_one_that_does_less():
    def wasteful(gate, up):
        return sum(Ops().swiglu(gate, up) for _ in range(8))

    assert is_slower("swiglu", wasteful, torch.float32)
    assert not is_slower("swiglu", lambda gate, up: gate[:1] * up[:1], torch.float32)


@pytest.mark.parametrize(("device", "precision"), [("meta", "fp32"), ("cpu", "fp16")])
def test_auto_is_plain_where_there_are_no_kernels(context, log, device, precision):
    assert Auto().build_ops(device, precision, None, True, context) == Ops()
    assert log == []


def test_kernels_for_another_device_are_an_error_by_name(context):
    with pytest.raises(rcp.InputError, match="on cuda, and this run is in fp32 on cpu"):
        Triton().build_ops("cpu", "fp32", context)
    assert Triton().build_ops("meta", "bf16", context) == Ops()


@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "There is no C++ compiler."),
        ("CXX", "absent-compiler", "no C++ compiler 'absent-compiler'"),
        ("CXX", "g++ -fno-such-option", "could not compile the C++ kernels"),
        ("RCP_CACHE", os.devnull, "could not be built or loaded"),
    ],
)
def test_without_a_build(context, log, monkeypatch, variable, value, message):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    assert Auto().build_ops("cpu", "fp32", None, True, context) == Ops()
    (line,) = log
    assert message in line
    assert "Running the plain ops" in line

    assert Auto().build_ops("cpu", "fp32", Ops().choices | CPP, True, context) == Ops()
    assert "differ from an unbroken run" in log[-1]
    with pytest.raises(rcp.RunError) as raised:
        Cpp().build_ops("cpu", "fp32", context)
    assert message in raised.value.cause


@pytest.mark.parametrize(("compiler", "lack"), [("absent-cc", "C compiler"), ("sh", "Python.h")])
def test_no_triton_kernel_is_tried_if_none_can_be_built(context, log, monkeypatch, compiler, lack):
    pytest.importorskip("triton")
    monkeypatch.setattr(tables, "table", tables.fused_table)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(verdicts, "_probe", None)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(context.assets))
    monkeypatch.setenv("CC", compiler)
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    assert Triton().offer_ops(Ops(), "cuda", "bf16", None, True, context) == Ops()
    (line,) = log
    assert lack in line


def test_a_plugin_that_fails_to_load_does_not_stop_auto(context, log, monkeypatch):
    points = list(importlib.metadata.entry_points(group="rcp.kernels"))
    points.append(importlib.metadata.EntryPoint("broken", "absent_module:Kernels", "rcp.kernels"))
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: points)
    assert Auto().build_ops("cpu", "fp32", None, True, context).replaced == CPP
    assert "The broken kernels are left out: ModuleNotFoundError" in log[0]


@pytest.mark.slow
@pytest.mark.usefixtures("new_machine")
def test_kernels_that_crash_or_are_wrong_are_replaced(context, log, monkeypatch):
    # Only attention uses `memset`, and only the log-softmaxes take a logarithm.
    faulty = "-D'__builtin_logf(x)=(x)' -include cstring -include stdlib.h -include {}"
    header = context.assets / "crash.h"
    header.write_text("#define memset(...) _Exit(9)\n")
    monkeypatch.setenv("CXX", f"g++ {faulty.format(header)}")
    failing = {"attention", "span_attention", "linear_cross_entropy", "top_log_softmax"}
    assert set(Auto().build_ops("cpu", "fp32", None, True, context).replaced) == set(CPP) - failing
    assert "for attention fails: its check ended with status 9" in "".join(log)
    assert "linear_cross_entropy fails: it differs from the plain op" in "".join(log)
    with pytest.raises(rcp.RunError, match="linear_cross_entropy fails"):
        Cpp().build_ops("cpu", "fp32", context)


@pytest.mark.slow
@pytest.mark.usefixtures("new_machine")
def test_processes_that_start_together_compile_once(tmp_path, monkeypatch):
    compiler, calls = tmp_path / "counting-g++", tmp_path / "calls"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {calls}\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    code = "import ctypes, rcp_perf.cpp.build as b; ctypes.CDLL(str(b.library_file())).dropout"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert calls.read_text().count("-shared") == 1


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize(
    "compiler", ["g++ -mno-avx512bf16", "g++ -mno-avx512f", "g++ -mno-avx", "clang++"]
)
def test_the_kernels_are_right_in_other_builds(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    files = [
        Path(__file__).with_name(f"test_perf_{n}.py")
        for n in ("kernels", "attention", "linear", "top")
    ]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-m", "not slow", "-k", "not triton"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_trials_pass_sound_kernels(cpp, precision):
    for op in Ops().choices:
        Trial(cpp, "cpu", precision).run(op)


@pytest.mark.slow
@pytest.mark.parametrize("op", tables.fused_table("triton"))
def test_the_trials_pass_the_triton_kernels(triton, op):
    Trial(triton, "cuda" if torch.cuda.is_available() else "cpu", "fp16").run(op)


@pytest.mark.parametrize("op", [op for op in Ops().choices if op not in tables.DECODING])
def test_the_trials_catch_a_wrong_gradient(cpp, op):
    def faulty(x, *others, **settings):
        return getattr(cpp, op)(x + (x - x.detach()) / 8, *others, **settings)

    with pytest.raises(WrongResultError):
        Trial(replace(cpp, **{op: faulty}), "cpu", "bf16").run(op)


def test_the_trials_catch_attention_that_ignores_its_dropout(cpp):
    ops = replace(cpp, attention=lambda *arguments: cpp.attention(*arguments[:6]))
    with pytest.raises(WrongResultError, match="dropout"):
        Trial(ops, "cpu", "fp32").run("attention")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_gpu_kernel_passes_its_trial(context, precision):
    ops = Triton().build_ops("cuda", precision, context)
    assert set(ops.replaced) == set(Ops().choices) - set(tables.DECODING)
