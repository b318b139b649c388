"""`rcp bench`. It drives `rcp run`, so it measures any recipe just as that would train it."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import click

import rcp

_COUNTED_STEPS = 2
_ONLY_TRAINING = (
    *("train.log_every=1", "train.eval_every=0", "train.save_every=0", "train.stop_when=[]"),
    "track.use=none",
)


class Timing(TypedDict):
    tokens_per_second: float
    peak_bytes: float
    share_of_peak: float


class Timings(TypedDict):
    plain: Timing
    kernels: Timing


class Report(TypedDict):
    """What `--json` prints."""

    recipe: str
    profile: str
    device: str
    precision: str
    steps: int
    flops_per_token: float
    peak_flops_per_second: float
    kernels: dict[str, str]
    runs: Timings


@click.command()
@click.argument("recipe")
@click.option("--profile", metavar="NAME", help="A size: usually paper, laptop or demo.")
@click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a setting; repeatable."
)
@click.option("--steps", type=click.IntRange(1), default=20, help="Timed updates. Default: 20.")
@click.option(
    "--warmup-steps", type=click.IntRange(1), default=3, help="Updates first. Default: 3."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench(
    recipe: str,
    profile: str | None,
    overrides: tuple[str, ...],
    steps: int,
    warmup_steps: int,
    as_json: bool,
) -> None:
    """Measure RECIPE's training on one device, with and without the kernels.

    Shows target tokens per second, peak memory, and the share of the device's measured
    matrix-multiply peak that the model's own products amount to. No run folder is kept.
    """
    arguments = [recipe, *[f"--profile={profile}"] * bool(profile)]
    arguments += [f"--set={override}" for override in overrides]
    plain = [*arguments, "--set=kernels.use=plain"]
    # This run also prepares the data, which must not count towards the others' memory.
    counted = _run("Counting operations", "count", plain, _COUNTED_STEPS)
    runs = [
        _run(f"Timing {what}", "time", words, warmup_steps + steps)
        for what, words in (("the plain ops", plain), ("the kernels", arguments))
    ]
    token_flops = counted.figures["flops"] / max(1, counted.rows[-1]["tokens"])
    peak, result = max(run.figures["flops_per_second"] for run in runs), runs[1].result

    def timing(run: _Run) -> Timing:
        first, last = run.rows[warmup_steps - 1], run.rows[-1]
        speed = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
        return {
            "tokens_per_second": speed,
            "peak_bytes": run.figures["peak_bytes"],
            "share_of_peak": speed * token_flops / peak,
        }

    report: Report = {
        "recipe": result["recipe"],
        "profile": result["profile"],
        "device": result["environment"]["device"],
        "precision": result["choices"]["precision"],
        "steps": steps,
        "flops_per_token": token_flops,
        "peak_flops_per_second": peak,
        "kernels": result["choices"]["kernels"],
        "runs": {"plain": timing(runs[0]), "kernels": timing(runs[1])},
    }
    click.echo(json.dumps(report, indent=2) if as_json else _table(report))


@dataclass(frozen=True)
class _Run:
    rows: list[dict[str, Any]]
    result: dict[str, Any]
    figures: dict[str, float]


def _run(title: str, mode: str, arguments: list[str], steps: int) -> _Run:
    click.echo(f"{title}: {steps} updates ...", err=True)
    with tempfile.TemporaryDirectory(prefix="rcp-bench-") as scratch:
        out, figures = Path(scratch, "run"), Path(scratch, "figures.json")
        command = [sys.executable, "-P", "-m", "rcp_perf.bench.worker", mode, str(figures), "run"]
        command += [*arguments, f"--out={out}", "--launcher=auto", "-n1", f"--stop-after={steps}"]
        command += [f"--set={setting}" for setting in _ONLY_TRAINING]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            click.echo(done.stderr, err=True, nl=False)
            sys.exit(done.returncode if done.returncode > 0 else 1)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_bytes().splitlines()]
        result = json.loads((out / "result.json").read_bytes())
        if result["status"] != "stopped" or [row["split"] for row in rows] != ["train"] * steps:
            raise rcp.InputError(
                f"the recipe's first stage does not go on past the {steps} updates to be measured",
                "Lower --steps, or raise the limit with --set, such as train.max_steps.",
            )
        return _Run(rows, result, json.loads(figures.read_bytes()))


def _table(report: Report) -> str:
    lines = [
        f"{report['recipe']} ({report['profile']}) on {report['device']}, {report['precision']};"
        f" matrix-multiply peak {report['peak_flops_per_second'] / 1e9:,.0f} GFLOP/s",
        f"{'':<10}{'tokens/s':>12}{'speed-up':>10}{'peak memory':>14}{'share of peak':>15}",
    ]
    plain = report["runs"]["plain"]
    for name, run in (("plain", plain), ("kernels", report["runs"]["kernels"])):
        speed, size, share = run["tokens_per_second"], run["peak_bytes"], run["share_of_peak"]
        gain = speed / plain["tokens_per_second"]
        lines.append(f"{name:<10}{speed:>12,.0f}{gain:>10.2f}{size / 1e6:>11,.0f} MB{share:>15.0%}")
    if set(report["kernels"].values()) == {"plain"}:
        lines.append("No kernel ran, so both rows time the plain ops. `rcp run` logs the reason.")
    return "\n".join(lines)
