"""What the `export` hooks of models share."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import rcp
from rcp_text.pretrained import quiet_transformers

__all__ = ["chosen_format", "save_model"]


def chosen_format(format: str | None, *own: str) -> str:
    """`format`, which must be one of a model's `own`. The first is the default."""
    if format is not None and format not in own:
        raise rcp.InputError(
            f"this model has no format '{format}'", rcp.suggest(format, [*own, "safetensors"])
        )
    return format or own[0]


def save_model(model: Any, folder: Path) -> None:
    """`save_pretrained`, with nothing on the terminal."""
    quiet_transformers()
    # Saving imports DeepSpeed if it is installed, which then remarks on the hardware.
    logger = logging.getLogger("DeepSpeed")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        model.save_pretrained(folder)
    finally:
        logger.disabled = was_disabled
    for file in folder.glob("*.safetensors"):
        # safetensors ignores the user's umask.
        file.chmod((folder / "config.json").stat().st_mode)
