"""A recipe's stages, opened outside training."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from rcp._api import ResolvedRecipe
from rcp._cli import options
from rcp._console import Console
from rcp._engine import Engine
from rcp._hooks import SPECS
from rcp._launch.choosing import choose
from rcp._recipe.head import Head
from rcp._recipe.resolved import Recipe
from rcp._recipe.source import OPTIONAL_TABLES, Source
from rcp._recipe.train import Train
from rcp._run.stored import inherit_assets
from rcp._training import limits, preparing
from rcp._training.building import Builder
from rcp._training.task import Task
from rcp._types import Context, DataSource, Estimate, Split


class Stage:
    """One stage of a recipe. `stages` gives them."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        self._recipe, self._stage = recipe, recipe.stages[number]
        self.name: str = self._stage.name
        self.tables: Mapping[str, Mapping[str, Any]] = self._stage.tables()
        """Every setting as TOML data. With the recipe's top keys, it is a recipe of one stage."""
        self.train: Train = self._stage.train
        self.components: Mapping[str, Any] = {
            component.key: component.settings for component in self._stage.every_component()
        }

    def call(self, table: str, hook: str, **arguments: Any) -> Any:
        """Call a component's hook with all of the hook's arguments. None if it has no such hook."""
        return self._stage[table].call(hook, **arguments)

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        return limits.total_steps(self.train, steps_per_epoch)

    def prepare(self, context: Context) -> tuple[DataSource, dict[str, Split]]:
        """The data and its splits by name, downloaded and cached as a run would."""
        inherit_assets(self._recipe, context.assets)
        return preparing.prepare(self._stage, context)

    def measure(self, engine: Engine, context: Context) -> tuple[Mapping[str, float], Estimate]:
        """`Engine.measure` of the model, and the data's estimate. Nothing is downloaded."""
        data = self.call("data", "build_data", context=context)
        place = {"device": "meta", "precision": engine.precision, "recorded": None}
        ops = self.call("kernels", "build_ops", context=context, is_deterministic=False, **place)
        builder = Builder(self._stage, data, ops, engine, context)
        return engine.measure(lambda: builder.adapted(builder.plain())), data.estimate()

    def build(self, data: DataSource, engine: Engine, context: Context) -> Task:
        """Put the model and its loss on the engine, ready for `engine.set_weights`.

        The result has `evaluate(name, split)` and `generate(model, prompts, numbers)`, where a
        prompt's number decides its seed.
        """
        return Task(self._stage, data, engine, context)


def stages(recipe: ResolvedRecipe) -> list[Stage]:
    return [Stage(recipe._recipe, number) for number in range(len(recipe._recipe.stages))]


def tables() -> dict[str, type | bool]:
    """The parts of a recipe: the dataclass of the top keys (`""`) and of `"train"`, and for each
    table that selects a component, whether it may be left out."""
    return {"": Head, "train": Train, **{kind: kind in OPTIONAL_TABLES for kind in SPECS}}


def smallest_profile(recipe: str) -> str | None:
    """`check` or `demo` if the recipe has one, else the one that it names for no GPU."""
    source = Source(recipe)
    return next((p for p in ("check", "demo") if p in source.profiles), source.head.without_gpu)


def takes_recipe(command: Callable[..., None]) -> Callable[..., None]:
    """Give a click command RECIPE, `--profile` and `--set`, as one `rcp.ResolvedRecipe`.

    The profile is chosen as `rcp check` does, its notices are shown, and its inputs are checked.
    """

    @options.recipe
    @options.profile
    @options.overrides
    @options.trust_code
    @functools.wraps(command)
    def resolved(recipe: str, profile: str | None, overrides: list[str], **others: Any) -> None:
        source = Source(recipe, overrides)
        chosen = choose(source, recipe, profile, running=False)
        for notice in chosen.notices:
            Console().say(notice)
        chosen.check_inputs()
        command(ResolvedRecipe(source, chosen.profile), **others)

    return resolved
