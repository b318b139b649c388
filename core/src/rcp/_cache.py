"""Where rcp keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$RCP_CACHE`, or `rcp` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("RCP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rcp"
