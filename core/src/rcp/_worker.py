"""The module that launchers start: one process of a run."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from rcp import _hardware, _signals
from rcp._console import Console
from rcp._errors import ExpectedError, RunError
from rcp._recipe.resolved import Recipe
from rcp._recipe.source import Source
from rcp._run.folder import RunFolder
from rcp._run.request import Request
from rcp._run.summary import summarize
from rcp._training.stages import Run


def work(arguments: Sequence[str], recipe: Recipe | None = None) -> int:
    """Take part in the run, and return this process's exit status."""
    request = Request.parse(arguments)
    folder = RunFolder(request.folder)
    rank, processes = _hardware.launched_as() or (0, 1)
    run = None
    try:
        with folder.lock("training") if rank == 0 else contextlib.nullcontext():
            recipe = recipe or Source(folder.launch_file).resolve()
            run = Run(recipe, request, Console(folder.log_file, silent=rank > 0))
            return exit_status(_train(run, rank, processes))
    except Exception as error:
        expected = error if isinstance(error, ExpectedError) else None
        message = str(expected or traceback.format_exc().rstrip())
        status = expected.exit_status if expected else 1
        console, who = Console(folder.log_file), f" in process {rank}" if processes > 1 else ""
        if not _is_first_failure(folder, status):
            console.record(f"error{who}: {message}")
            return status
        console.say(f"error{who}: {message}")
        # A refused change leaves the folder as it was, result included.
        if run and (run.begun or not folder.result()):
            folder.write_failure(run.recipe, message)
        return status


def exit_status(result: Mapping[str, Any]) -> int:
    return 128 + int(signal.Signals[result["signal"]]) if "signal" in result else 0


def _train(run: Run, rank: int, processes: int) -> dict[str, Any]:
    stage, folder = run.recipe.stages[0], run.folder
    if int(os.environ.get("RCP_PROCESSES", processes)) != processes:
        raise RunError(
            f"the launcher started {processes} process(es), not {os.environ['RCP_PROCESSES']}",
            "Check its own settings; `rcp run --dry-run` shows the command.",
        )
    if rank == 0:
        # Before torch is even imported, so that a fault in the data is reported at once. The
        # other processes wait in `build_engine`, and then find the work done.
        run.prepare()
    engine = stage["engine"].call(
        "build_engine", precision=stage.train.precision, context=run.context
    )
    if engine.processes != processes or stage.train.precision not in ("auto", engine.precision):
        raise RunError(
            f"the engine runs {engine.processes} process(es) in {engine.precision}, but was asked"
            f" for {processes} in {stage.train.precision}",
            f"Report this to the makers of the engine '{stage['engine'].use}'.",
        )
    run.prepare()
    noted: list[str] = []

    def stop_signal() -> str | None:
        return noted[0] if noted else _signals.requested_stop(folder.path) if rank == 0 else None

    with _signals.noted(noted.append):
        result = run.train(engine, stop_signal)
        if rank == 0:
            _signals.clear_request(folder.path)
            folder.write_result(result)
            for line in summarize(result, folder):
                run.console.say(line)
        engine.close()
    return result


def _is_first_failure(folder: RunFolder, status: int) -> bool:
    """One process's failure brings the others down; only the first is worth showing."""
    try:
        with folder.failure_file.open("x") as file:
            file.write(str(status))
    except FileExistsError:
        return False
    except OSError:
        pass
    return True


def _end_with_launcher() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    code = work(sys.argv[1:])
    # A launcher would take an orderly interruption for a crash. rcp reads it from the result.
    sys.exit(0 if code > 128 else code)
