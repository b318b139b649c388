"""Measuring contenders side by side: each in a fresh process, in turns, by the median."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    peak_bytes: float
    """The largest resident size of the process, libraries included."""


def options(description: str | None, steps: int = 50) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many counts")
    parser.add_argument("--warmup", type=int, default=5, help="updates before the clock starts")
    parser.add_argument("--steps", type=int, default=steps, help="timed updates")
    return parser


def rcp_command(recipe: str, settings: Mapping[str, object], profile: str, out: Path) -> list[str]:
    """An `rcp run` that logs every update, and scores nothing."""
    settings = {"data.valid": "none", "data.test": "none", "train.log_every": 1, **settings}
    command = [sys.executable, "-m", "rcp", "run", recipe, f"--profile={profile}", f"--out={out}"]
    return command + [f"--set={key}={value}" for key, value in settings.items()]


def rcp_training(
    recipe: str,
    settings: Mapping[str, object],
    warmup: int,
    steps: int,
    profile: str = "laptop",
    processes: int = 1,
    keep: Path | None = None,
) -> Measurement:
    """`rcp run`, timed by its own `metrics.jsonl`, which counts waiting for data.

    The run folder is thrown away unless it is named in `keep`.
    """
    with tempfile.TemporaryDirectory() as scratch:
        out = keep or Path(scratch, "run")
        command = rcp_command(recipe, settings, profile, out)
        command += [f"-n{processes}", f"--stop-after={warmup + steps}"]
        child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert child.stderr
        messages = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            sys.exit(messages)
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        by_step = {row["step"]: row for row in rows if row["split"] == "train"}
    first, last = by_step[warmup], by_step[warmup + steps]
    speed = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
    return Measurement(speed, _bytes(usage))


def isolated(function: Callable[..., float], *arguments: Any) -> Measurement:
    """Call a top-level function that returns tokens per second, in a fresh process.

    Import torch inside such functions only: a child's peak starts at its parent's size.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def trainer_speed(
    model: Any,
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    count_tokens: Callable[[Any], int],
    precision: str,
    warmup: int,
    steps: int,
    loss: Callable[..., Any] | None = None,
    **arguments: Any,
) -> float:
    """The Hugging Face Trainer's tokens per second, with fused AdamW and no logging or saving.

    `count_tokens` sees each collated batch. `arguments` go to `TrainingArguments`.
    """
    import torch
    import transformers

    tokens = 0
    marks: dict[int, tuple[int, float]] = {}

    class Counting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            nonlocal tokens
            tokens += count_tokens(inputs)
            return super().training_step(model, inputs, *rest, **named)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if torch.cuda.is_available() and state.global_step in (warmup, warmup + steps):
                torch.cuda.synchronize()
            marks[state.global_step] = tokens, time.perf_counter()

    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "max_steps": warmup + steps,
            "optim": "adamw_torch_fused",
            "max_grad_norm": 0,
            "bf16": precision == "bf16",
            "use_cpu": not torch.cuda.is_available(),
            "dataloader_pin_memory": torch.cuda.is_available(),
            "remove_unused_columns": False,
            "logging_strategy": "no",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer = Counting(
            model,
            transformers.TrainingArguments(scratch, **settings | arguments),
            collate,
            dataset,
            compute_loss_func=loss,
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    first, last = marks[warmup], marks[warmup + steps]
    return (last[0] - first[0]) / (last[1] - first[1])


def compare(
    contenders: Mapping[str, Callable[[], Measurement]], rounds: int
) -> dict[str, Measurement]:
    """Run the contenders in turns, and print their medians as ratios to the first one's."""
    runs: dict[str, list[Measurement]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            runs[name].append(run())
    medians = {
        name: Measurement(
            statistics.median(m.tokens_per_second for m in found),
            statistics.median(m.peak_bytes for m in found),
        )
        for name, found in runs.items()
    }
    peer = next(iter(medians.values()))
    print(f"{'':<28}{'tokens/s':>10}{'ratio':>7}{'peak MB':>9}{'ratio':>7}  each round")
    for name, m in medians.items():
        print(
            f"{name:<28}{m.tokens_per_second:>10,.0f}"
            f"{m.tokens_per_second / peer.tokens_per_second:>7.2f}"
            f"{m.peak_bytes / 1e6:>9,.0f}{m.peak_bytes / peer.peak_bytes:>7.2f}  "
            + " ".join(f"{run.tokens_per_second:,.0f}" for run in runs[name])
        )
    return medians


def target(name: str, ratio: float, at_least: float = 0, at_most: float = float("inf")) -> bool:
    """Print whether a ratio meets its target. A benchmark exits with 1 if any does not."""
    met = at_least <= ratio <= at_most
    wanted = f"at least {at_least:g}" if at_least > 0 else f"at most {at_most:g}"
    print(f"{'met' if met else 'MISSED':<7}{name}: {ratio:.2f} (target: {wanted})")
    return met


def _measured(function: Callable[..., float], *arguments: Any) -> Measurement:
    return Measurement(function(*arguments), _bytes(resource.getrusage(resource.RUSAGE_SELF)))


def _bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
