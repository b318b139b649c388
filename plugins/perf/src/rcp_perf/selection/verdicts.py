"""Finds each kernel's fault on this device, and remembers the answers in the cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import rcp_perf
import rcp_torch.ops
from rcp import RunError, cache_folder, write_whole
from rcp_perf.ops.inputs import PLAIN
from rcp_perf.tables import toolchain

MARK = "verdict: "
SLOWER = "it is slower than the plain op"
SLOWER_IF_LONG = "it is slower than the plain op on long rows"
"""With these two faults alone, a kernel may still run."""
_PATIENCE_SECONDS = 600


def faults(
    backend: str, device: str, precision: str, ops: Sequence[str], log: Callable[[str], None]
) -> dict[str, str]:
    """What is wrong with each of `ops` that fails. Raises `RunError` if none can run."""
    record = _record(backend, precision)
    known = _read(record)
    if all(op in known for op in ops):
        return {op: known[op] for op in ops if known[op]}
    # Errors are not remembered, since their cause may pass: a full GPU, for one.
    errors: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        # Without a cache to write to, the trials are run every time.
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(record.with_suffix(".lock")))
        known = _read(record)
        if waiting := [op for op in ops if op not in known]:
            log(f"Checking the {backend} kernels against the plain ops, once for this device.")
        while waiting:
            answers, error = _probe(backend, device, precision, waiting)
            known |= answers
            waiting = [op for op in waiting if op not in answers]
            if waiting:
                errors[waiting.pop(0)] = error
        with contextlib.suppress(OSError, RunError):
            write_whole(record, json.dumps(known, indent=1))
    return {op: fault for op in ops if (fault := errors.get(op) or known[op])}


def tried_at_first_use(
    op: str,
    kernel: Callable[..., Any],
    trial: Callable[[list[str]], dict[str, str]],
    log: Callable[[str], None],
) -> Callable[..., Any]:
    """`kernel` if it passes `trial`, which waits until it is called. Else the plain op."""
    chosen: list[Callable[..., Any]] = []

    @torch.compiler.disable
    def choose() -> None:
        with torch.enable_grad(), torch.autocast("cuda", enabled=False):
            if fault := trial([op]).get(op):
                log(f"The kernel for {op} fails: {fault}. Running the plain op in its place.")
        chosen.append(getattr(PLAIN, op) if fault else kernel)

    def run(*inputs: Any, **named: Any) -> Any:
        if not chosen:
            choose()
        return chosen[0](*inputs, **named)

    return run


def _record(backend: str, precision: str) -> Path:
    digest = hashlib.sha256(f"{toolchain(backend)} {torch.__version__}".encode())
    for package in (rcp_perf, rcp_torch.ops):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return cache_folder() / "kernels" / f"{backend}-{precision}-{digest.hexdigest()[:20]}.json"


def _read(record: Path) -> dict[str, str]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _probe(backend: str, device: str, precision: str, ops: list[str]) -> tuple[dict[str, str], str]:
    """The verdicts that one process reached, and why it got no further."""
    if device == "cuda":
        device = f"cuda:{torch.cuda.current_device()}"
    command = [sys.executable, "-P", "-m", "rcp_perf.selection.probe", backend, device, precision]
    try:
        done = subprocess.run(
            [*command, *ops],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
        output, error = done.stdout, _cause(done.returncode, done.stderr.decode(errors="replace"))
    except subprocess.TimeoutExpired as expired:
        output, error = expired.stdout or b"", f"it did not finish in {_PATIENCE_SECONDS} seconds"
    if "busy or unavailable" in error:  # A card in exclusive mode admits no second process.
        from rcp_perf.selection.trials import verdicts

        with torch.random.fork_rng([device] if device != "cpu" else []):
            return dict(verdicts(backend, device, precision, ops)), ""
    answers: dict[str, str] = {}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(MARK):
            answers |= json.loads(line.removeprefix(MARK))
    return answers, error


def _cause(status: int, messages: str) -> str:
    if status < 0:
        return f"it crashed ({signal.strsignal(-status)})"
    raised = re.findall(r"^[\w.]*(?:Error|Exception|Resources)\b.*", messages, re.MULTILINE)
    return f"it raised {raised[-1]}" if raised else f"its check ended with status {status}"
