"""Many `rcp run` commands in one set of processes, which spares each the import of torch.

The processes are started as a user's own launcher would, with `RANK` and `WORLD_SIZE`.
"""

import contextlib
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import ROOT, losses, result, rows, words

STACK = ROOT / "tests" / "stack.toml"
AWKWARD = "a b 'c' \"d\" $HOME $$ ${local_rank} %j %n `e` \\f #g\nh é"
ENGINES = {
    "ddp": {},
    "fsdp": {"engine.use": "fsdp"},
    **{f"zero{n}": {"engine.use": "deepspeed", "engine.zero_stage": n} for n in (1, 2, 3)},
}


def command(recipe, out, *options, set=None):
    return words(["run", recipe, "--out", out, *options], set)


def run_together(processes, commands):
    """Returns, for each command, how often process 0 sent gradients or weights, by collective."""
    from rcp import Nodes

    host, port = Nodes().endpoint()
    shared = {"WORLD_SIZE": str(processes), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
    with tempfile.TemporaryFile("w+") as log, tempfile.NamedTemporaryFile("r") as counts:
        children = [
            subprocess.Popen(
                [sys.executable, __file__, json.dumps(commands), counts.name],
                env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            for rank in range(processes)
        ]
        try:
            statuses = [child.wait(timeout=1800) for child in children]
        finally:
            for child in children:
                child.kill()
        log.seek(0)
        assert statuses == [0] * processes, log.read()[-6000:]
        return json.load(counts)


def assert_same_run(folder, reference, tolerance=1e-4):
    import pytest

    assert result(folder)["status"] == "finished"
    assert losses(folder) == pytest.approx(losses(reference), abs=tolerance)
    for key in ("tokens", "lr"):
        assert [row[key] for row in rows(folder)] == [row[key] for row in rows(reference)]
    norms = [[row["grad_norm"] for row in rows(run)] for run in (folder, reference)]
    assert norms[0] == pytest.approx(norms[1], rel=100 * tolerance)
    scores, expected = (result(run)["metrics"]["valid"] for run in (folder, reference))
    assert scores == pytest.approx(expected, rel=100 * tolerance, abs=tolerance)
    assert scores["loss"] == pytest.approx(expected["loss"], abs=tolerance)


def processes_naming(text):
    """The command lines that hold `text`, to find what a run has left behind."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if text.encode() in (line := file.read_bytes()):
                found.append(line)
    return found


def _serve(commands, counts_file):
    import torch
    import torch.distributed as dist

    from rcp._cli import main

    # One process group serves all the commands: DeepSpeed cannot join a second.
    join, leave = dist.init_process_group, dist.destroy_process_group
    dist.init_process_group = lambda *a, **k: dist.is_initialized() or join(*a, **k)
    dist.destroy_process_group = lambda: None
    counts = []

    def counted(name, collective):
        def call(*arguments, **options):
            tensor = [*arguments, *options.values()][0]
            if tensor.dtype == torch.float32 and tensor.numel() > 1:
                counts[-1][name] += 1
            return collective(*arguments, **options)

        return call

    for name in ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single"):
        if hasattr(dist, name):
            setattr(
                dist,
                name,
                counted(name.removesuffix("_tensor").removesuffix("_single"), getattr(dist, name)),
            )
    for arguments in commands:
        print("rcp", *arguments, flush=True)
        counts.append(Counter())
        gc.freeze()  # DeepSpeed collects often, which would take most of these tests' time.
        try:
            main(arguments)
        except SystemExit as end:
            if end.code:
                raise
        if dist.is_initialized():
            dist.barrier()
    if os.environ["RANK"] == "0":
        Path(counts_file).write_text(json.dumps(counts))
    if dist.is_initialized():
        leave()


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]), sys.argv[2])
