"""Train the translation demo on a quiet machine, and beside a busy process for each core.

When quiet, the peer is OpenMP's own default, whose threads spin. When busy, it is one thread.
"""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import harness

_TURNS, _TURN_SECONDS = 100, 0.15


@contextmanager
def paused(settings: dict[str, str], warmup: int, **variables: str) -> Iterator[tuple[int, Path]]:
    """The process id and the log of a run that is stopped after its warm-up."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "run", "metrics.jsonl")
        endless = {**settings, "train.max_epochs": 1000}
        command = harness.rcp_command("wmt_big", endless, "demo", log.parent)
        with subprocess.Popen(
            command, env=os.environ | variables, stderr=subprocess.DEVNULL
        ) as run:
            try:
                while not log.exists() or log.read_text().count("\n") < warmup:
                    if run.poll() is not None:
                        sys.exit(f"This failed: {' '.join(command)}")
                    time.sleep(0.02)
                run.send_signal(signal.SIGSTOP)
                yield run.pid, log
            finally:
                run.kill()


def tokens(log: Path) -> int:
    return int(json.loads(log.read_text().split("\n")[-2])["tokens"])


def quiet_ratio(settings: dict[str, str], warmup: int) -> float:
    """A machine's speed drifts by far more than 3% in a minute, so the two take short turns."""
    with (
        paused(settings, warmup, GOMP_SPINCOUNT="300000") as peer,
        paused(settings, warmup) as ours,
    ):
        before = tokens(peer[1]), tokens(ours[1])
        for process, _ in (peer, ours) * _TURNS:
            os.kill(process, signal.SIGCONT)
            time.sleep(_TURN_SECONDS)
            os.kill(process, signal.SIGSTOP)
        return (tokens(ours[1]) - before[1]) / (tokens(peer[1]) - before[0])


def main() -> int:
    options = harness.options(__doc__, steps=100).parse_args()
    os.environ.pop("OMP_WAIT_POLICY", None)
    settings = {"train.precision": options.precision}
    rounds = [quiet_ratio(settings, options.warmup) for _ in range(options.rounds)]
    print("quiet, each round:", *(f"{ratio:.3f}" for ratio in rounds))

    def rcp(**variables: str) -> harness.Measurement:
        with mock.patch.dict(os.environ, variables):
            return harness.rcp_training("wmt_big", settings, options.warmup, options.steps, "demo")

    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        contenders = {"one thread": partial(rcp, OMP_NUM_THREADS="1"), "rcp": rcp}
        peer, ours = harness.compare(contenders, options.rounds).values()
    finally:
        for other in others:
            other.kill()
    met = [
        harness.target("quiet", statistics.median(rounds), 0.97),
        harness.target("busy", ours.tokens_per_second / peer.tokens_per_second, 1),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
