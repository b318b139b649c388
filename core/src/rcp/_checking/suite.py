"""Which contracts are tried on what, and in which order."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rcp._checking import plans, settings
from rcp._checking.entries import inspected, listed, named
from rcp._checking.findings import Finding, NotTried, attempt
from rcp._checking.probes import Probes
from rcp._checking.runs import Runs, latest
from rcp._checking.variants import comparable, without_dropout
from rcp._errors import InputError
from rcp._hooks import SPECS
from rcp._plugins import Entry
from rcp._recipe.resolved import Recipe, Stage
from rcp._recipe.source import Source
from rcp._training.preparing import prepare
from rcp._types import Context

Used = set[tuple[str, str]]


@dataclass(frozen=True)
class Options:
    recipe: str | None = None
    profile: str | None = None
    overrides: Sequence[str] = ()
    processes: int = 2
    prompts: Sequence[str] = ()
    trackers: Sequence[str] = ()
    """The plugin's own. No other is told of a trial run."""


def check(name: str, options: Options) -> Iterator[Finding]:
    """`name` is what `named` takes, or a recipe file."""
    is_file = name.endswith(".toml") or os.path.isfile(name)
    if is_file and options.recipe:
        raise InputError(f"{name} is a recipe already", "Drop --recipe.")
    entries = [] if is_file else named(name)
    owners = {entry.distribution for entry in entries}
    recipes = [entry.name for entry in entries if entry.kind == "recipe"]
    recipes = recipes or [
        e.name for e in listed() if e.kind == "recipe" and e.distribution in owners
    ]
    if is_file or options.recipe:
        recipes = [options.recipe or name]
    if is_file or options.recipe or (recipes and (options.profile or options.overrides)):
        # A mistake on the command line is the caller's, not the plugin's.
        _smallest(Source(recipes[0], options.overrides), options.profile)

    if not (yield from _entries(name, entries)):
        return
    options = replace(options, trackers=[e.name for e in entries if e.kind == "track"])
    used: Used = set()
    for recipe in recipes:
        with tempfile.TemporaryDirectory(prefix="rcp-check-") as scratch:
            used |= yield from _recipe(recipe, options, Path(scratch))
    components = [entry for entry in entries if entry.kind in SPECS]
    unused = [entry for entry in components if (entry.kind, entry.name) not in used]
    for entry in unused:
        # A check that tried none of the components must not pass.
        yield Finding(
            f"{entry.kind} {entry.name}",
            "is tried in a recipe",
            "failed" if unused == components else "skipped",
            "no recipe that ran here uses it\nBundle one, or pass --recipe RECIPE"
            f" --set {entry.kind}.use={entry.name}",
        )


def _entries(name: str, entries: Sequence[Entry]) -> Generator[Finding, None, bool]:
    results = [inspected(entry) for entry in entries]
    for result in results:
        subject = f"{result.entry.kind} {result.entry.name}"
        if result.error:
            yield Finding(subject, "loads", "failed", str(result.error))
        elif result.entry.kind in SPECS:
            trial = partial(settings.can_be_written, result.loaded)
            yield attempt(subject, "loads, and declares its settings", trial)
        elif result.entry.kind == "command":
            yield Finding(subject, "loads", "passed")
    if modules := [result.entry for result in results if result.loaded]:
        yield attempt(name, "imports without torch", partial(settings.imports_lightly, modules))
    return not any(result.error for result in results)


def _smallest(source: Source, profile: str | None) -> Recipe:
    usual = next((name for name in ("check", "demo") if name in source.profiles), None)
    return source.resolve(profile or usual or source.head.without_gpu)


def _recipe(name: str, options: Options, scratch: Path) -> Generator[Finding, None, Used]:
    resolved: list[Recipe] = []

    def validates() -> None:
        source = Source(name, options.overrides)
        recipe = _smallest(source, options.profile)
        resolved.append(recipe)
        for profile in () if options.overrides else source.profiles:
            source.resolve(profile)
        recipe.check_inputs()
        for stage in recipe.stages:
            for component in stage.components.values():
                settings.refuses_politely(component)
        settings.reads_back(recipe, scratch)

    finding = attempt(f"recipe {name}", "settings validate", validates)
    yield finding
    for recipe in resolved if finding.status == "passed" else ():
        for number, stage in enumerate(recipe.stages):
            part = f", stage {stage.name}" if len(recipe.stages) > 1 else ""
            trying = partial(attempt, f"recipe {name} ({recipe.profile}{part})")
            yield from _stage(trying, recipe, stage, options, scratch / str(number))
    return {
        (kind, component.use)
        for stage in (stage for recipe in resolved for stage in recipe.stages)
        for kind, component in stage.components.items()
        if kind != "launch" or not stage.placement().queued
    }


def _stage(
    trying: Callable[..., Finding], recipe: Recipe, stage: Stage, options: Options, scratch: Path
) -> Iterator[Finding]:
    """Each stage is tried alone, from new weights."""
    with contextlib.ExitStack() as stack:
        ready: list[tuple[Runs, Probes]] = []

        def trains() -> None:
            runs = Runs(recipe, comparable(stage), scratch)
            runs.trains()
            ready.append((runs, _probes(runs, stack)))

        yield trying("trains", trains)
        for runs, probes in ready:
            yield from _contracts(trying, stage, runs, probes, options)


def _probes(runs: Runs, stack: contextlib.ExitStack) -> Probes:
    stage = without_dropout(runs.stage)
    context = Context(runs.recipe.seed, runs.unbroken.assets, lambda line: None)
    data, splits = prepare(stage, context)
    engine = stage["engine"].call("build_engine", precision="fp32", context=context)
    stack.callback(engine.close)
    return Probes(stage, data, splits, engine, context, latest(runs.unbroken).path)


def _contracts(
    trying: Callable[..., Finding], written: Stage, runs: Runs, probes: Probes, options: Options
) -> Iterator[Finding]:
    epoch, peak = probes.splits["train"].summary.steps_per_epoch, written["optimizer"].settings
    pure = partial(plans.is_pure, written, epoch, getattr(peak, "lr", 1.0))
    prompts = list(options.prompts)
    yield trying("the schedule is a pure function", pure)
    yield trying("builds without memory, for `rcp plan`", probes.can_be_planned)
    if "evaluate" in written.components:
        yield trying("scores repeat", partial(probes.scores_repeat, prompts))
    if "generate" in written.components:
        yield trying("texts follow their seeds", partial(probes.texts_follow_seeds, prompts))
    if "track" in written.components and written["track"].use in options.trackers:
        yield trying(
            "the tracker follows a resumed run", partial(runs.is_tracked, written["track"])
        )

    # Each of these would also fail for a breach of one before it, and blame the wrong thing.
    chain: dict[str, Callable[[], None]] = {
        "the data's plan repeats and resumes": partial(plans.plans_alike, probes.splits),
        "noise is seeded": probes.noise_is_seeded,
        "the loss is a sum": probes.loss_is_a_sum,
        "micro-batching changes nothing": probes.ignores_micro_batches,
    }
    if runs.stage["kernels"].use != "plain":
        chain["the kernels equal the plain ops"] = probes.kernels_equal_plain
    chain["resume is exact"] = runs.resumes_exactly
    chain["process count changes nothing"] = partial(runs.ignores_process_count, options.processes)
    broken = None
    for contract, trial in chain.items():
        finding = trying(contract, partial(_not_after, broken) if broken else trial)
        if finding.status == "failed":
            broken = contract
        yield finding


def _not_after(broken: str) -> None:
    raise NotTried(f"it builds on: {broken}")
