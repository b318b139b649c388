"""`rcp plan`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import click

import rcp
from rcp import Context, Engine, tooling
from rcp.tooling import Stage, duration
from rcp_workbench import terminal

# The share of the matrix-multiply peak that training is assumed to reach.
_EFFICIENCY = 0.45


@click.command()
@tooling.takes_recipe
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(recipe: rcp.ResolvedRecipe, as_json: bool) -> None:
    """Show the size, memory, disk and time that RECIPE needs.

    No data is downloaded or prepared. The parameter count is exact. The rest are estimates for one
    process on this machine.
    """
    settings, opened = recipe.settings, tooling.stages(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        context = Context(settings["seed"], Path(scratch), terminal.say)
        precision = opened[0].train.precision
        engine = opened[0].call("engine", "build_engine", precision=precision, context=context)
        stages = [_plan_stage(stage, engine, context) for stage in opened]
    times = [stage["seconds"] for stage in stages]
    report = {
        "recipe": settings["name"],
        "profile": settings["profile"],
        "device": engine.describe()["device"],
        "precision": engine.precision,
        **{
            key: max(s[key] for s in stages) for key in ("parameters", "memory_bytes", "disk_bytes")
        },
        "seconds": None if None in times else sum(times),
        "stages": stages,
    }
    click.echo(json.dumps(report, indent=2) if as_json else _table(report))


def _plan_stage(stage: Stage, engine: Engine, context: Context) -> dict[str, Any]:
    train, (measured, estimate) = stage.train, stage.measure(engine, context)
    parameters = int(measured["parameters"])
    # In fp32: the weights, the two moments of an Adam-like optimizer, and any moving average.
    checkpoint_bytes = 4 * parameters * (3 + bool(train.ema_decay))
    steps = stage.total_steps(estimate.steps_per_epoch)
    step_seconds = (
        6 * parameters * estimate.step_tokens / (measured["flops_per_second"] * _EFFICIENCY)
    )
    ends = [steps and steps * step_seconds, train.budget_seconds, train.exit_seconds]
    return {
        "name": stage.name,
        "parameters": parameters,
        "steps": steps,
        "step_tokens": estimate.step_tokens,
        "step_seconds": step_seconds,
        "seconds": min(filter(None, ends), default=None),
        "memory_bytes": checkpoint_bytes + 4 * parameters,
        # The latest ones, the best, and the one being written.
        "disk_bytes": checkpoint_bytes * (train.keep_checkpoints + 2),
        "cache_bytes": estimate.cache_bytes,
    }


def _table(report: dict[str, Any]) -> str:
    rows = [
        ("recipe", f"{report['recipe']} ({report['profile']})"),
        ("parameters", f"{report['parameters']:,}"),
        ("device", f"{report['device']}, {report['precision']}"),
        ("memory", f"{terminal.size(report['memory_bytes'])} of weights, gradients and"
                   " optimizer state, plus the activations that train.micro_batch_tokens caps"),
        ("disk", f"up to {terminal.size(report['disk_bytes'])} of checkpoints"),
    ]  # fmt: skip
    for stage in report["stages"]:
        if len(report["stages"]) > 1:
            rows.append(("stage", stage["name"]))
        if stage["cache_bytes"]:
            rows.append(("cache", f"about {terminal.size(stage['cache_bytes'])} of prepared data"))
        count = f"{stage['steps']:,}" if stage["steps"] else "as many as the data or clock allows"
        seconds = stage["step_seconds"]
        step_time = f"{seconds:.2g} s" if seconds < 10 else duration(seconds)
        each = f"{stage['step_tokens']:,} tokens and about {step_time} each"
        rows.append(("updates", f"{count}, of {each}"))
    known = report["seconds"] is not None
    unknown = "unknown until the data is downloaded; train.max_steps would fix it"
    rows.append(
        ("time", f"about {duration(report['seconds'])} on one process" if known else unknown)
    )
    return "\n".join(f"{name:<12}{value}" for name, value in rows)
