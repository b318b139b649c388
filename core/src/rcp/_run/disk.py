"""Writes that survive a kill or a power cut."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rcp._errors import RunError


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or read-only disk into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}",
            "Free some space or mend the permissions, then run the same command to go on.",
        ) from error


def replace_text(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            aside.write_text(text, encoding="utf-8")
            sync(aside)
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent, ensure_ascii=False) + "\n"
