"""A run's records, read from its files alone: no checkpoint or recipe plugin is needed."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import rcp
from rcp_workbench.files import read_toml
from rcp_workbench.settings import dotted, experiment

SEED_SUFFIX = re.compile(r"(^|[,/])seed=\d+$")
"""How the folder of a sweep's trial ends."""
_DEEPEST = 4
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recipe = read_toml(folder / "recipe.toml")
        self.result = read_json(folder / "result.json")
        self.settings = experiment(self.recipe, folder)
        self.seed = self.settings.get("seed")

    @property
    def status(self) -> str:
        """A run has no result while it trains, nor after it was killed."""
        return str(self.result.get("status", "unfinished"))

    @property
    def scores(self) -> dict[str, float]:
        """The final ones, such as `"test.bleu"`. Stored JSON has null where one was not finite."""
        metrics = self.result.get("metrics") if self.status == "finished" else None
        flat = dotted(metrics or {})
        return {name: math.nan if value is None else value for name, value in flat.items()}

    @property
    def best_rule(self) -> str:
        """The last stage's `train.best`, such as `"max valid.bleu"`."""
        last = self.settings.get("stages", [""])[-1]
        usual = self.settings.get("train.best", "min valid.loss")
        return str(self.settings.get(f"stages.{last}.train.best", usual))

    @property
    def changes(self) -> list[dict[str, Any]]:
        """What was changed when resuming, and after which step."""
        return list(read_json(self.folder / "run.json").get("changes", []))

    def fingerprint(self, split: str) -> str | None:
        return self.result.get("data", {}).get(split, {}).get("fingerprint")

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        file, rows = self.folder / "metrics.jsonl", []
        lines = _read(file).split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                if not isinstance(row["step"], int) or not isinstance(row["split"], str):
                    raise TypeError
                rows.append(row)
            except (ValueError, KeyError, TypeError):
                # The last line may be one that is still being written.
                if line.strip() and number < len(lines):
                    raise rcp.InputError(
                        f"{file}:{number}: not a row of metrics", "Mend or remove that line."
                    ) from None
        return rows


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file() and (folder / "recipe.toml").is_file()


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Each path's run, or all the runs below it. A run named twice is read once."""
    folders: dict[Path, Path] = {}
    for path in paths:
        if not (found := list(_below(path, _DEEPEST))):
            fault = "holds no run" if path.exists() else "does not exist"
            raise rcp.InputError(
                f"{path} {fault}", "Give folders that `rcp run` or `rcp sweep` wrote."
            )
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    return [Run(folder) for folder in folders.values()]


def _below(path: Path, depth: int) -> Iterator[Path]:
    if not os.access(path, os.R_OK | os.X_OK) or not path.is_dir():
        return
    if is_run(path):
        yield path
    elif depth:
        for child in sorted(path.iterdir(), key=_numbers_in_order):
            if not child.name.startswith("."):
                yield from _below(child, depth - 1)


def _numbers_in_order(path: Path) -> list[Any]:
    return [float(part) if n % 2 else part for n, part in enumerate(_NUMBER.split(path.name))]


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise rcp.InputError(f"cannot read {file}: {error.strerror}", "Mend that.") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read(file) or b"{}")
    except ValueError as error:
        content = error
    if not isinstance(content, dict):
        cause = content if isinstance(content, ValueError) else "it is not a JSON object"
        raise rcp.InputError(f"{file} is damaged: {cause}", "Restore it, or leave that run out.")
    return content
