"""Python values as the arguments of the library's functions. The structures mirror `csrc/`."""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_float, c_int64, c_uint32, c_void_p

import torch
from torch import Tensor

from rcp_perf.cpp.build import library
from rcp_perf.noise import Noise


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("is_bf16", c_int64))


class Dropout(ctypes.Structure):
    _fields_ = (("seed", c_void_p), ("threshold", c_uint32), ("scale", c_float))


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("sequences", "heads", "key_heads", "width")),
        *((name, c_int64) for name in ("longest_keys", "causal", "runs")),
        *((name, c_void_p) for name in ("query_offsets", "key_offsets", "spans")),
        *((name, Matrix) for name in ("query", "key", "value")),
        ("drop", Dropout),
    )


class Product(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "columns", "depth")),
        *((name, Matrix) for name in ("left", "right", "bias", "out")),
        *((name, c_int64) for name in ("left_by_depth", "right_by_depth", "accumulate")),
    )


def matrix(tensor: Tensor | None) -> Matrix:
    if tensor is None:
        return Matrix()
    return Matrix(tensor.data_ptr(), tensor.stride(0), tensor.dtype == torch.bfloat16)


def dropout(noise: Noise) -> Dropout:
    seed = None if noise.seed is None else noise.seed.data_ptr()
    return Dropout(seed, noise.threshold, noise.scale)


def address(tensor: Tensor) -> c_void_p:
    """For a parameter that is a plain pointer. The tensor must be contiguous."""
    return c_void_p(tensor.data_ptr())


def call(function: str, *arguments: object) -> None:
    """Call `function(threads, *arguments)`. A tensor or None is passed as a `Matrix`."""
    if getattr(library(), function)(*map(_convert, (torch.get_num_threads(), *arguments))):
        raise MemoryError(f"The C++ kernel '{function}' could not allocate its working memory.")


def _convert(value: object) -> object:
    if value is None or isinstance(value, Tensor):
        return matrix(value)
    if isinstance(value, Noise):
        return dropout(value)
    if isinstance(value, int):
        return c_int64(value)
    return c_double(value) if isinstance(value, float) else value
