"""Opening a stored run to use its weights."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rcp._errors import InputError
from rcp._recipe.resolved import Recipe, Stage
from rcp._run.checkpoints import MANIFEST, Checkpoint
from rcp._run.folder import RunFolder


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    recipe: Recipe
    stage: Stage
    checkpoints: list[Checkpoint]
    """The weights are their mean."""

    @classmethod
    def open(
        cls,
        path: Path,
        warn: Callable[[str], None],
        which: str | None = None,
        overrides: Sequence[str] = (),
    ) -> StoredRun:
        """`path` is a run folder, a checkpoint or an export. `which` defaults to the recipe's."""
        folder = folder_of(path)
        folder.checkpoints.glance()  # A newer format is the better explanation of a newer recipe.
        recipe = folder.read_recipe(overrides)
        if folder.path != RunFolder(path).path or _is_export(folder):
            if which:
                raise InputError(f"{path} is a checkpoint already", "Drop --checkpoint.")
            chosen = [Checkpoint.open(path)]
        elif latest := folder.checkpoints.latest(warn):
            train = recipe.stages[latest.state.stage].train
            which = which or train.final_weights
            chosen = folder.checkpoints.choose(which, latest, train.keep_checkpoints)
        else:
            raise InputError(f"{folder} has no checkpoint yet", "Train it first with `rcp run`.")
        folder.check_assets(chosen[-1].state)
        return cls(folder, recipe, recipe.stages[chosen[-1].state.stage], chosen)

    @property
    def paths(self) -> list[Path]:
        return [checkpoint.path for checkpoint in self.checkpoints]


def inherit_assets(recipe: Recipe, assets: Path) -> None:
    """A run that starts from another's weights needs that one's tokenizer too."""
    origin = recipe.stages[0].train.init_from
    if origin and (theirs := folder_of(Path(origin)).assets).is_dir():
        shutil.copytree(theirs, assets, dirs_exist_ok=True)


def folder_of(path: Path) -> RunFolder:
    """The run folder that `path` is, or whose checkpoint it is."""
    folder = RunFolder(path)
    if folder.path.parent.name == "checkpoints" and not folder.exists:
        folder = RunFolder(folder.path.parent.parent)
    if not (folder.exists or _is_export(folder)) or not path.is_dir():
        raise InputError(
            f"{path} is not a run folder", "Give a folder that `rcp run` or `rcp import` wrote."
        )
    return folder


def _is_export(folder: RunFolder) -> bool:
    """The safetensors export is a checkpoint that has the recipe and the assets inside it."""
    return folder.recipe_file.is_file() and (folder.path / MANIFEST).is_file()


def weights_name(checkpoints: Sequence[Checkpoint]) -> str:
    names = ", ".join(checkpoint.path.name for checkpoint in checkpoints)
    return names if len(checkpoints) == 1 else f"average of {names}"
