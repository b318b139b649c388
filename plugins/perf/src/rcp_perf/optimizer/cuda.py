"""Compiles `csrc/adamw.cu` with NVRTC and launches it. Torch's CUDA build brings all it needs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from rcp import RunError
from rcp_perf.cpp.build import SOURCES

THREADS = 256
REMEDY = 'Set `[optimizer] use = "adamw"`, which gives the same results.'


def compile_cubin(architecture: int, *options: str) -> tuple[bytes, str]:
    """The machine code for `sm_<architecture>`, and the compiler's messages."""
    from cuda.bindings import nvrtc

    source, header = ((SOURCES / name).read_bytes() for name in ("adamw.cu", "adamw.h"))
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"adamw.cu", 1, [header], [b"adamw.h"]))
    try:
        flags = [f.encode() for f in (f"-arch=sm_{architecture}", "-std=c++17", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        messages = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RunError(f"NVRTC could not compile the optimizer: {messages}", REMEDY)
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, messages
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def launch(kernel: str, device: torch.device, blocks: int, values: Sequence[Any]) -> None:
    """Queue `kernel(*values)` on torch's current stream. The values are ctypes instances."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RunError("The fused optimizer needs the package cuda-bindings.", REMEDY) from error

    with torch.cuda.device(device):
        function = _checked(driver.cuModuleGetFunction(_module(device), kernel.encode()))
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (blocks, 1, 1, THREADS, 1, 1)
        _checked(driver.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(addresses), 0))


@functools.cache
def _module(device: torch.device) -> Any:
    from cuda.bindings import driver

    major, minor = torch.cuda.get_device_capability(device)
    cubin, _ = compile_cubin(10 * major + minor)
    # A call through the runtime makes torch's context current on this thread.
    torch.cuda.synchronize(device)
    return _checked(driver.cuModuleLoadData(cubin))


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any value."""
    status, *values = result
    if status:
        raise RunError(f"The fused optimizer failed with {status.name}.", REMEDY)
    return values[0] if values else None
