"""`rcp data`."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import click

from rcp._cli import options
from rcp._console import Console, printable
from rcp._recipe.source import Source
from rcp._run.disk import to_json
from rcp._run.stored import inherit_assets
from rcp._training.preparing import describe_split, prepare
from rcp._training.sharing import derive_seed
from rcp._types import Context, Split, Step

# Lengths come from at most so many examples, since a stream has no end.
_MEASURED = 100_000
_QUANTILES = {"shortest": 0, "median": 0.5, "p99": 0.99, "longest": 1}
_SHOWN_CHARACTERS = 1200


@click.command()
@options.recipe
@options.profile
@options.overrides
@click.option(
    "--examples", type=click.IntRange(0), default=3, metavar="N", help="Show so many of each split."
)
@options.as_json
def data(
    recipe: str, profile: str | None, overrides: tuple[str, ...], examples: int, as_json: bool
) -> None:
    """Prepare RECIPE's data into the cache, where `rcp run` will find it, and describe it.

    In the examples, the text that carries loss is between ⟦ and ⟧.
    """
    console = Console()
    resolved = options.choose(Source(recipe, overrides), recipe, profile, running=False)
    for notice in resolved.notices:
        console.say(notice)
    resolved.check_inputs()
    reports = []
    with tempfile.TemporaryDirectory() as scratch:
        context = Context(resolved.seed, Path(scratch), console.say)
        inherit_assets(resolved, context.assets)
        for stage in resolved.stages:
            splits = prepare(stage, context)[1]
            overlaps = _overlaps(splits)
            for name, split in splits.items():
                report = {"stage": stage.name, "split": name, **vars(split.summary)}
                report |= {"lengths": _lengths(split), "overlap": overlaps.get(name)}
                reports.append(report | {"shown": _spelt(split, examples, resolved.seed)})
                if not as_json:
                    title = f"stage {stage.name}, {name}" if len(resolved.stages) > 1 else name
                    lines = [f"{title}: {describe_split(split)}", *_lines(reports[-1]), ""]
                    click.echo(printable("\n".join(lines)))
    if as_json:
        click.echo(to_json(reports, 2), nl=False)


def _first_epoch(split: Split) -> Iterator[Step]:
    for step in split.plan(None):
        yield step
        if step.epochs >= 1:
            return


def _lengths(split: Split) -> dict[str, int]:
    sizes: Counter[int] = Counter()
    tokens = 0
    for step in _first_epoch(split):
        sizes.update(map(int, step.sizes))
        tokens += sum(step.sizes)
        if sizes.total() >= _MEASURED or tokens >= 100 * _MEASURED:
            break
    ordered = sorted(sizes)
    ends = list(zip(ordered, accumulate(sizes[size] for size in ordered), strict=True))
    return {"measured": sizes.total()} | {
        name: next((size for size, end in ends if end >= share * sizes.total()), 0)
        for name, share in _QUANTILES.items()
    }


def _inputs(split: Split) -> Iterable[bytes] | None:
    return split.inputs() if hasattr(split, "inputs") else None


def _overlaps(splits: Mapping[str, Split]) -> dict[str, int]:
    """How many inputs of each evaluation split are also trained on."""
    if (trained := _inputs(splits["train"])) is None:
        return {}
    held_out = {
        name: Counter(map(hash, inputs))
        for name, split in splits.items()
        if name != "train" and (inputs := _inputs(split)) is not None
    }
    seen = set().union(*held_out.values()).intersection(map(hash, trained)) if held_out else ()
    return {name: sum(counts[key] for key in seen) for name, counts in held_out.items()}


def _spelt(split: Split, count: int, seed: int) -> list[list[tuple[str, bool]]] | None:
    if not hasattr(split, "spell"):
        return None
    # One from each step first: the examples of one step are often much alike.
    steps = list(islice(_first_epoch(split), count))
    chosen = [step.examples[n] for n in range(count) for step in steps if n < len(step.examples)]
    return [split.spell(one, derive_seed(seed, "shown", n)) for n, one in enumerate(chosen[:count])]


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    lengths = report["lengths"]
    spread = ", ".join(f"{name} {lengths[name]:,}" for name in _QUANTILES)
    yield f"  tokens in each of {lengths['measured']:,} examples: {spread}"
    if report["split"] != "train":
        overlap = report["overlap"]
        found = "not checked for this kind of data" if overlap is None else f"{overlap:,} inputs"
        yield f"  also in the training data: {found}"
    if report["shown"] is None:
        yield "  This kind of data cannot show its examples."
    for spans in report["shown"] or ():
        text = "".join(f"⟦{text}⟧" if has_loss else text for text, has_loss in spans)
        text = text.replace("⟧⟦", "").replace("\n", "\\n")
        half = _SHOWN_CHARACTERS // 2
        yield f"  > {text if len(text) <= 2 * half else f'{text[:half]} [...] {text[-half:]}'}"
