"""Each backend's functions, by their names in the ops table."""

from __future__ import annotations

import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rcp import RunError
from rcp_perf import mixed, varlen
from rcp_perf.cpp.attention import attention, span_attention
from rcp_perf.cpp.build import library, library_file
from rcp_perf.cpp.decoding import gathered_attention, top_log_softmax
from rcp_perf.cpp.linear import linear
from rcp_perf.cpp.product import is_faster
from rcp_perf.ops import activation, cross_entropy, dropout, norm, rotary, swiglu

Table = dict[str, Callable[..., Any]]

_FUSED: Table = {
    "dropout": dropout.dropout,
    "layer_norm": norm.layer_norm,
    "rms_norm": norm.rms_norm,
    "add_layer_norm": norm.add_layer_norm,
    "add_rms_norm": norm.add_rms_norm,
    "bias_activation": activation.bias_activation,
    "swiglu": swiglu.swiglu,
    "rotary": rotary.rotary,
    "linear_cross_entropy": cross_entropy.linear_cross_entropy,
}
DECODING: Table = {f.__name__: f for f in (gathered_attention, top_log_softmax)}
CPP_ONLY: Table = {f.__name__: f for f in (linear, attention, span_attention)} | DECODING


def fused_table(backend: str) -> Table:
    functions: Table = {name: partial(function, backend) for name, function in _FUSED.items()}
    for name, function in functions.items():
        if name.endswith("_norm"):
            vars(function)["takes_dtype"] = True
    return functions


def table(backend: str) -> Table:
    """The functions that are worth using."""
    functions = fused_table(backend)
    if backend == "cpp":
        functions |= CPP_ONLY
        # With nothing to fuse, torch's own kernel is as fast and costs less to call.
        del functions["layer_norm"]
        if not is_faster():
            del functions["linear"]
        return functions
    # Importing flex attention brings in the compiler, which a run on a CPU need not wait for.
    from rcp_perf import flex

    attentions: Table = {"attention": varlen.attention, "span_attention": flex.span_attention}
    return {**functions, **attentions, "linear": mixed.linear}


def toolchain(backend: str) -> str:
    """Names the compiler and hardware behind the backend. Raises `RunError` if it cannot run."""
    if backend == "cpp":
        library()
        return f"{platform.machine()} {library_file().name}"
    remedy = "Install the build of torch for CUDA, which brings Triton with it."
    try:
        import triton
    except ImportError as error:
        raise RunError(f"Triton cannot be imported: {error}.", remedy) from error
    if not torch.cuda.is_available():
        raise RunError("No CUDA GPU is visible.", remedy)
    if torch.version.hip:
        raise RunError("The Triton kernels are for NVIDIA's GPUs.", "Nothing needs to be done.")
    _require_c_compiler()
    return f"{torch.cuda.get_device_name()} triton {triton.__version__}"


def _require_c_compiler() -> None:
    """Triton builds a Python extension to launch each kernel. This looks where it does."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise RunError(
            f"Triton needs a C compiler, and there is no {' or '.join(compilers)}.",
            "Install one (apt-get install gcc), or name it in $CC.",
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme)]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        raise RunError(
            f"Triton needs Python's headers, and there is no Python.h in {folders[0]}.",
            "Install them (apt-get install python3-dev).",
        )
