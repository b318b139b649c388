"""DeepSpeed's launcher and its ZeRO engine. Each works without the other."""

from importlib.util import find_spec

import rcp


def require_deepspeed() -> None:
    if not find_spec("deepspeed"):
        raise rcp.SettingError(
            "use", "DeepSpeed is not installed", "Install it: pip install 'deepspeed>=0.20,<0.21'"
        )
