"""Reading the original's files: a trainer's checkpoint, or a folder in the Hub's layout."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rcp
from rcp_torch.foreign import load_foreign

CONFIG_FILE = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# A trainer also pickles clocks, metrics and generators. Their classes are never imported.
_BOOKKEEPING = ("composer.", "datetime.", "numpy.", "omegaconf.", "src.", "torchmetrics.")
_WRAPPERS = re.compile(r"^(module\.|model\.)+")


def read_tensors(path: Path, context: rcp.Context) -> dict[str, Tensor]:
    """The weights for evaluation, without the prefixes that wrappers add to their names."""
    if path.is_dir():
        files = [path / name for name in WEIGHT_FILES if (path / name).is_file()]
        if not files:
            raise rcp.InputError(
                f"{path} has neither {' nor '.join(WEIGHT_FILES)}", "Name the checkpoint's file."
            )
        path = files[0]
    classes: list[str] = []
    with contextlib.suppress(Exception):  # Loading says what is wrong with the file.
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    inert = [name for name in classes if name.startswith(_BOOKKEEPING)]
    content = load_foreign(path, [*inert, "torch.torch_version.TorchVersion"])
    try:
        if "state" in content:
            content = _averaged(content["state"], context)
        return {
            _WRAPPERS.sub("", name.replace("_orig_mod.", "")): tensor
            for name, tensor in content.items()
            if isinstance(tensor, Tensor) and not name.endswith("static_attention_mask")
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise rcp.InputError(
            f"{path} holds no weights by name", "Give the trainer's checkpoint, or a Hub export."
        ) from None


def read_config(path: Path) -> Mapping[str, Any]:
    """The configuration in the folder `path` or beside the file; empty if there is none."""
    file = (path if path.is_dir() else path.parent) / CONFIG_FILE
    try:
        config = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise rcp.InputError(f"cannot read {file}: {error}", "Mend or remove it.") from None
    if not isinstance(config, dict):
        raise rcp.InputError(f"{file} is not a JSON object", "Mend or remove it.")
    return config


def _averaged(state: Mapping[str, Any], context: rcp.Context) -> Any:
    average = dict(state.get("algorithms") or {}).get("EMA") or {}
    if not average.get("ema_model"):
        context.log("The checkpoint has no moving average: taking its plain weights.")
        return state["model"]
    context.log("Taking the checkpoint's moving average.")
    # In a periodic save the two sets have changed places.
    swapped = average.get("ema_weights_active")
    return state["model"] if swapped else average["ema_model"]["named_parameters_dict"]
