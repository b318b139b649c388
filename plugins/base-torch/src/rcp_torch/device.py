"""Choosing and tuning the device and its precision, and moving batches to it."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import functools
import os
import platform
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import rcp
from rcp_torch import crowding

__all__ = ["DTYPES", "choose_device", "cpu_has", "matmul_flops", "to_device"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def choose_device(wanted: str, deterministic: bool = False) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        if wanted == "auto" and rcp.visible_gpus():
            raise rcp.InputError(
                f"there is a GPU, but torch {torch.__version__} cannot use it",
                "Install a build of torch for your driver. To try a small size meanwhile, pass"
                " --profile demo --set engine.device=cpu.",
            )
        tune_cpu()
        return torch.device("cpu")
    if wanted == "mps":
        if not torch.backends.mps.is_available() or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise rcp.InputError("mps needs an Apple GPU, and one process", "Unset engine.device.")
        return torch.device("mps")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise rcp.InputError(
            f"this node needs at least {index + 1} GPU(s), and torch sees {count}",
            "Lower -n, or pass --set engine.device=cpu.",
        )
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if not torch.version.hip:
        require_kernels_for(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list())
    # cuDNN's attention makes a new plan for each shape, and batches seldom repeat one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_kernels_for(capability: tuple[int, int], built_for: list[str]) -> None:
    """A binary serves later cards of its generation, and PTX (`compute_`) all later cards."""
    card = 10 * capability[0] + capability[1]
    builds = [(name.startswith("sm_"), int(re.sub(r"\D", "", name))) for name in built_for]
    if builds and not any(n <= card and (not sm or n // 10 == card // 10) for sm, n in builds):
        raise rcp.InputError(
            f"torch {torch.__version__} has no kernels for this GPU, which is sm_{card}",
            f"It has {', '.join(built_for)}. Install a build of torch that supports the card.",
        )


def tune_cpu() -> None:
    # Tiny probabilities become denormal numbers, which make a matmul many times slower.
    torch.set_flush_denormal(True)
    if torch.get_num_threads() > 1:
        crowding.watch()
    if platform.libc_ver()[0] == "glibc":
        # By default every large tensor's pages go back to the system, to be faulted in and zeroed
        # again in the next update.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 16 << 20)


def choose_precision(wanted: str, device: torch.device) -> str:
    if device.type == "cpu":
        return wanted if wanted != "auto" else "bf16" if cpu_has("bf16") else "fp32"
    if device.type == "mps":
        return "fp32" if wanted == "auto" else wanted
    native = torch.cuda.get_device_capability(device) >= (8, 0)
    if wanted == "bf16" and not native:
        raise rcp.InputError(f"{device_name(device)} has no bf16", "Set train.precision to fp16.")
    return wanted if wanted != "auto" else "bf16" if native else "fp16"


def cpu_has(precision: str) -> bool:
    """Whether it multiplies matrices in that precision itself, rather than emulating it."""
    return precision == "fp32" or bool(re.search(rf"\b(amx|avx512)_{precision}\b", _cpu_info()))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (untested)"
    model = re.search(r"model name\s*: (.*)", _cpu_info())
    threads = torch.get_num_threads()
    return f"{model[1] if model else platform.machine()} ({threads} thread{'s' * (threads > 1)})"


def matmul_flops(device: torch.device, precision: str) -> float:
    """The measured operations per second of a large matmul."""
    size = 8192 if device.type == "cuda" else 256 if precision == "fp16" else 1024
    matrix = torch.full((size, size), 1 / size, device=device, dtype=DTYPES[precision])
    times = []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return float(2 * size**3 / min(times))


def to_device(batch: Any, device: torch.device) -> Any:
    """Copy the tensors in nested dataclasses, tuples, lists and dicts, without waiting."""
    if isinstance(batch, torch.Tensor):
        if batch.device == device:
            return batch
        pinned = batch.contiguous().pin_memory() if device.type == "cuda" else batch
        return pinned.to(device, non_blocking=True)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(moved, field.name, to_device(getattr(batch, field.name), device))
        return moved
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    return batch


@functools.cache
def _cpu_info() -> str:
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""
