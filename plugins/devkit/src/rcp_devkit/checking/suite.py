"""Which contracts are tried on what, and in which order."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import rcp
from rcp import tooling
from rcp.testing import Finding
from rcp.tooling import Entry, Stage
from rcp_devkit.checking import plans, settings
from rcp_devkit.checking.findings import NotTried, attempt
from rcp_devkit.checking.probes import Probes
from rcp_devkit.checking.runs import Runs
from rcp_devkit.checking.variants import Variant, comparable, is_queued
from rcp_devkit.names import COMPONENTS, named

Used = set[tuple[str, str]]


@dataclass(frozen=True)
class Options:
    profile: str | None
    overrides: Mapping[str, Any]
    processes: int
    prompts: Sequence[str]
    trackers: Sequence[str]
    """The plugin's own. No other is told of a trial run."""

    def read(self, recipe: str) -> rcp.ResolvedRecipe:
        profile = self.profile or tooling.smallest_profile(recipe)
        return rcp.read_recipe(recipe, profile=profile, set=self.overrides)


def check(
    name: str,
    recipe: str | None,
    profile: str | None,
    overrides: Mapping[str, Any],
    processes: int,
    prompts: Sequence[str],
) -> Iterator[Finding]:
    """`name` is what `named` takes, or a recipe file."""
    is_file = name.endswith(".toml") or os.path.isfile(name)
    if is_file and recipe:
        raise rcp.InputError(f"{name} is a recipe already", "Drop --recipe.")
    entries = [] if is_file else named(name)
    trackers = [entry.name for entry in entries if entry.kind == "track"]
    options = Options(profile, overrides, processes, prompts, trackers)
    owners = {entry.distribution for entry in entries}
    recipes = [entry.name for entry in entries if entry.kind == "recipe"]
    recipes = recipes or [
        e.name for e in tooling.entries() if e.kind == "recipe" and e.distribution in owners
    ]
    if is_file or recipe:
        recipes = [recipe or name]
    if is_file or recipe or (recipes and (profile or overrides)):
        # A mistake on the command line is the caller's, not the plugin's.
        options.read(recipes[0])

    if not (yield from _entries(name, entries)):
        return
    used: Used = set()
    for recipe in recipes:
        with tempfile.TemporaryDirectory(prefix="rcp-check-") as scratch:
            used |= yield from _recipe(recipe, options, Path(scratch))
    components = [entry for entry in entries if entry.kind in COMPONENTS]
    unused = [entry for entry in components if (entry.kind, entry.name) not in used]
    for entry in unused:
        # A check that tried none of the components must not pass.
        yield Finding(
            f"{entry.kind} {entry.name}",
            "is tried in a recipe",
            "failed" if unused == components else "skipped",
            "no recipe that ran here uses it\nBundle one, or pass --recipe RECIPE"
            f" --set {f'addons.{entry.name}' if entry.kind == 'addon' else entry.kind}"
            f".use={entry.name}",
        )


def _entries(name: str, entries: Sequence[Entry]) -> Generator[Finding, None, bool]:
    results = [tooling.inspect_entry(entry) for entry in entries]
    for result in results:
        subject = f"{result.entry.kind} {result.entry.name}"
        if result.error:
            yield Finding(subject, "loads", "failed", str(result.error))
        elif result.entry.kind in COMPONENTS:
            trial = partial(settings.can_be_written, result.loaded)
            yield attempt(subject, "loads, and declares its settings", trial)
        elif result.entry.kind == "command":
            yield Finding(subject, "loads", "passed")
    if modules := [result.entry for result in results if result.loaded]:
        yield attempt(name, "imports without torch", partial(settings.imports_lightly, modules))
    return not any(result.error for result in results)


def _recipe(name: str, options: Options, scratch: Path) -> Generator[Finding, None, Used]:
    resolved: list[rcp.ResolvedRecipe] = []

    def validates() -> None:
        resolved.append(recipe := options.read(name))
        for profile in () if options.overrides else recipe.profiles:
            rcp.read_recipe(name, profile=profile)
        recipe.check_inputs()
        for stage in tooling.stages(recipe):
            for table, component in stage.components.items():
                settings.refuses_politely(table, component)
        settings.reads_back(recipe, scratch)

    finding = attempt(f"recipe {name}", "settings validate", validates)
    yield finding
    for recipe in resolved if finding.status == "passed" else ():
        stages = tooling.stages(recipe)
        for number, stage in enumerate(stages):
            part = f", stage {stage.name}" if len(stages) > 1 else ""
            trying = partial(attempt, f"recipe {name} ({recipe.settings['profile']}{part})")
            yield from _stage(trying, Variant.of(recipe, stage, scratch / str(number)), options)
    return {
        (kind, table["use"])
        for stage in (stage for recipe in resolved for stage in tooling.stages(recipe))
        for kind, table in [
            *stage.tables.items(),
            *(("addon", addon) for addon in stage.tables.get("addons", {}).values()),
        ]
        if "use" in table and (kind != "launch" or not is_queued(stage))
    }


def _stage(trying: Callable[..., Finding], written: Variant, options: Options) -> Iterator[Finding]:
    """Each stage is tried alone, from new weights."""
    with contextlib.ExitStack() as stack:
        ready: list[tuple[Runs, Probes]] = []

        def trains() -> None:
            runs = Runs(comparable(written))
            ready.append((runs, _probes(runs.variant, runs.trains(), stack)))

        yield trying("trains", trains)
        for runs, probes in ready:
            yield from _contracts(trying, written.stage, runs, probes, options)


def _probes(variant: Variant, run: rcp.TrainedRun, stack: contextlib.ExitStack) -> Probes:
    context = rcp.Context(variant.document["seed"], run.assets, lambda line: None)
    data, splits = variant.stage.prepare(context)
    engine = variant.stage.call("engine", "build_engine", precision="fp32", context=context)
    stack.callback(engine.close)
    return Probes(variant, data, splits, engine, context, run)


def _contracts(
    trying: Callable[..., Finding], written: Stage, runs: Runs, probes: Probes, options: Options
) -> Iterator[Finding]:
    epoch, peak = probes.splits["train"].summary.steps_per_epoch, written.components["optimizer"]
    pure = partial(plans.is_pure, written, epoch, getattr(peak, "lr", 1.0))
    prompts = list(options.prompts)
    yield trying("the schedule is a pure function", pure)
    yield trying("builds without memory, for `rcp plan`", probes.can_be_planned)
    if "evaluate" in written.components:
        yield trying("scores repeat", partial(probes.scores_repeat, prompts))
    if "generate" in written.components:
        yield trying("generation is seeded per prompt", partial(probes.texts_follow_seeds, prompts))
    if "cached decoding" in getattr(written.components["model"], "provides", ()):
        yield trying("decoding equals the full pass", probes.decodes_as_it_trains)
    if "addons" in written.tables:
        yield trying("every parameter gets a gradient", probes.trains_every_parameter)
    if (track := written.tables.get("track")) and track["use"] in options.trackers:
        yield trying("the tracker follows a resumed run", partial(runs.is_tracked, track))

    # Each of these would also fail for a breach of one before it, and blame the wrong thing.
    chain: dict[str, Callable[[], None]] = {
        "the data's plan repeats and resumes": partial(plans.plans_alike, probes.splits),
        "noise is seeded": probes.noise_is_seeded,
        "the loss is a sum": probes.loss_is_a_sum,
        "micro-batching changes nothing": probes.ignores_micro_batches,
    }
    if runs.variant.use("kernels") != "plain":
        chain["the kernels equal the plain ops"] = probes.kernels_equal_plain
    chain["resume is exact"] = partial(runs.resumes_exactly, probes.run)
    chain["process count changes nothing"] = partial(
        runs.ignores_process_count, options.processes, probes.has_dropout
    )
    broken = None
    for contract, trial in chain.items():
        finding = trying(contract, partial(_not_after, broken) if broken else trial)
        if finding.status == "failed":
            broken = contract
        yield finding


def _not_after(broken: str) -> None:
    raise NotTried(f"it builds on: {broken}")
