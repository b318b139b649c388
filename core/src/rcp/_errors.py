"""Errors that are shown as a short message, without a traceback."""

import difflib
import math
from collections.abc import Iterable


class ExpectedError(Exception):
    """A cause, with its file and place, and what to do about it."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class InputError(ExpectedError):
    """The command, the recipe or an input file is wrong. The exit status is 2."""

    exit_status = 2


class RunError(ExpectedError):
    """A valid run could not go on, as on a full disk or after diverging. The exit status is 1."""


class OutageError(RunError):
    """A service is down, and the same command may work later. The exit status is 75."""

    exit_status = 75


class SettingError(InputError):
    """One of a component's own settings is wrong.

    Raised from `__post_init__` or `check_inputs`, it gains the file and line that set `key`.
    """

    def __init__(self, key: str, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.args = (key, cause, remedy)
        self.key = key

    def __str__(self) -> str:
        return f"{self.key}: {super().__str__()}"


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A remedy for a name that is not among the `valid` ones: the nearest, or else a list."""
    names = sorted(valid)
    if near := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean '{near[0]}'?"
    listed = ", ".join(names[:40]) + (", ..." if names[40:] else ".")
    return f"Choose from: {listed}" if names else "There is none to choose from."


def require_range(
    settings: object,
    *keys: str,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> None:
    """Raise `SettingError` unless each of these settings is unset or within the bounds.

    For a setting that is a list, every item is checked.
    """
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    wanted = " and ".join(
        f"{word} {bound:,}" for word, bound in bounds.items() if math.isfinite(bound)
    )
    for key in keys:
        value = getattr(settings, key)
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, int | float) and not (
                above < item < below and at_least <= item <= at_most
            ):
                raise SettingError(key, f"{item} is out of range", f"Give a number {wanted}.")
