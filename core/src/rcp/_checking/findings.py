"""The outcome of trying one contract."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from rcp._errors import ExpectedError


@dataclass(frozen=True)
class Finding:
    """One contract, tried on one component or recipe."""

    subject: str
    """Such as `"loss focal"` or `"recipe digits (demo)"`."""
    contract: str
    status: Literal["passed", "failed", "skipped", "advice"]
    message: str = ""
    """What was seen, and what to do about it."""

    def __str__(self) -> str:
        details = "".join(f"\n{'':11}{line}" for line in self.message.splitlines())
        return f"  {self.status:<9}{self.contract}{details}"


class Breach(ExpectedError):
    """The plugin breaks the contract."""


class Advice(ExpectedError):
    """The plugin works, but could serve its users better."""


class NotTried(ExpectedError):
    """The contract cannot be tried here."""


def attempt(subject: str, contract: str, trial: Callable[[], object]) -> Finding:
    try:
        trial()
    except NotTried as error:
        return Finding(subject, contract, "skipped", str(error))
    except Advice as error:
        return Finding(subject, contract, "advice", str(error))
    except ExpectedError as error:
        return Finding(subject, contract, "failed", str(error))
    except Exception:
        return Finding(subject, contract, "failed", traceback.format_exc(-4).rstrip())
    return Finding(subject, contract, "passed")


def close(a: float | None, b: float | None, tolerance: float) -> bool:
    """Equal within rounding. A figure that is undefined (0 / 0) equals only another such."""
    if a is None or b is None or math.isnan(a) or math.isnan(b):
        return str(a) == str(b)
    return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance / 100)


def difference(a: Mapping[str, float], b: Mapping[str, float], tolerance: float) -> str | None:
    """The first figure on which the two disagree, in words."""
    for name in {**a, **b}:
        if not close(a.get(name), b.get(name), tolerance):
            digits = 6 if tolerance else 17
            old, new = (
                f"{x[name]:.{digits}g}" if x.get(name) is not None else "none" for x in (a, b)
            )
            return f"{name} goes from {old} to {new}"
    return None
