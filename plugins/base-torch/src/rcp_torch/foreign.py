"""Reading other projects' checkpoints without running the code that a pickle can name."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import rcp

__all__ = ["Inert", "load_foreign"]


class Inert:
    """Stands in for an object of a class that is never imported. It only keeps its state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_foreign(path: Path, inert: Sequence[str] = ()) -> Any:
    """The content of a safetensors file, or of a torch pickle of tensors and plain data.

    Objects of the classes whose full names are in `inert` come back as `Inert`. Any other class
    but `argparse.Namespace` is refused.
    """
    stand_ins = [(type(name.rpartition(".")[2], (Inert,), {}), name) for name in inert]
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise rcp.InputError(
            f"cannot read {path}: {error.strerror or error}", "Correct the path."
        ) from None
    except Exception as error:  # A damaged pickle can fail in almost any way.
        if name := str(error).partition("GLOBAL ")[2].partition(" ")[0]:
            raise rcp.InputError(
                f"{path} needs {name} unpickled, which could run code",
                "If you trust the file, load it in its own project and save its tensors alone.",
            ) from None
        raise rcp.InputError(
            f"{path} is not a readable checkpoint ({type(error).__name__})",
            "Is it the right file, and was it copied whole?",
        ) from None
