"""For a plugin's own tests."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rcp._api import assignments
from rcp._checking.findings import Finding
from rcp._checking.suite import Options, check

__all__ = ["Finding", "check_plugin"]


def check_plugin(
    name: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] | None = None,
    profile: str | None = None,
    set: Mapping[str, Any] | None = None,
    processes: int = 2,
    prompts: Sequence[str] = (),
) -> list[Finding]:
    """Do what `rcp plugins check` does, and raise `AssertionError` if a contract is broken.

    `set` holds what `--set` would, such as `{"model.layers": 2}`. Returns every finding.
    """
    __tracebackhide__ = True
    path = os.fspath(recipe) if recipe else None
    options = Options(path, profile, assignments(set), processes, prompts)
    findings = list(check(os.fspath(name), options))
    if failed := [finding for finding in findings if finding.status == "failed"]:
        raise AssertionError("\n".join(f"{finding.subject}\n{finding}" for finding in failed))
    return findings
