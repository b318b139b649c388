"""Each backend's functions, by their names in the ops table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rcp_perf.cpp.attention import attention
from rcp_perf.cpp.build import library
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


def fused_table(backend: str) -> Table:
    return {name: partial(function, backend) for name, function in _FUSED.items()}


def cpp_table() -> Table:
    """Compiles the library if need be. Raises `RunError` if that fails."""
    library()
    table = {**fused_table("cpp"), "attention": attention}
    # With nothing to fuse, torch's own kernel is as fast and costs less to call.
    del table["layer_norm"]
    return table
