"""Compiles the CPU library once for each source, compiler and processor."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from rcp import RunError, cache_folder

SOURCES = Path(__file__).parent.parent / "csrc"
# No -ffast-math: a NaN must reach the loss, and sums must keep their order.
_FLAGS = ["-std=c++17", "-O3", "-fno-math-errno", "-ffp-contract=fast"]
# On Arm, older compilers cannot tell the processor, and all have the vectors that are used.
_FLAGS += ["-march=native"] if platform.machine() == "x86_64" else []
_LINKING = ["-shared", "-fPIC", "-pthread"]
_REMEDY = "Install g++ or clang, or name a C++ compiler in $CXX."


@functools.cache
def library() -> ctypes.CDLL:
    """The loaded library. Raises `RunError` if it cannot be had."""
    import torch

    from rcp_torch.crowding import CROWDED

    try:
        loaded = ctypes.CDLL(str(library_file()))
        # A library's symbols include those of the libraries that it loads.
        parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
        loaded.use_threads(parallel, ctypes.byref(CROWDED))
        return loaded
    except OSError as error:
        raise RunError(
            f"The C++ kernels could not be built or loaded: {error}",
            "Set $RCP_CACHE to a folder in which programs may be written and run.",
        ) from error


@functools.cache
def library_file() -> Path:
    """The library's file in the cache, compiled now if it is not there."""
    command = [*_compiler(), *_FLAGS]
    # The predefined macros name the compiler's version and all that -march=native turned on.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    digest = hashlib.sha256(b"".join(sorted(macros.splitlines())))
    digest.update(shlex.join(command).encode())
    for source in sorted([SOURCES / "cpu.cpp", *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    target = cache_folder() / "kernels" / f"cpu-{digest.hexdigest()[:20]}.so"
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    # The lock saves the other processes the work. The rename is what keeps the file whole.
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as aside:
                made = Path(aside) / target.name
                _run([*command, *_LINKING, str(SOURCES / "cpu.cpp"), "-o", str(made)])
                with made.open("rb") as file:
                    os.fsync(file.fileno())
                made.replace(target)
    return target


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise RunError(f"There is no C++ compiler '{chosen[0]}', which $CXX names.", _REMEDY)
        return chosen
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise RunError("There is no C++ compiler.", _REMEDY)


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines() or ["no message"]
        first = next((line for line in lines if "error" in line), lines[0])
        raise RunError(f"{command[0]} could not compile the C++ kernels: {first}", _REMEDY)
    return done.stdout
