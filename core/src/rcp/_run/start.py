"""What `rcp run` does before and after the workers: claim the folder, compare, launch."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from rcp import _hardware, _signals
from rcp._console import Console
from rcp._errors import InputError
from rcp._job import Job
from rcp._recipe.changes import changes
from rcp._recipe.resolved import Recipe
from rcp._run.disk import writing
from rcp._run.folder import RunFolder
from rcp._run.request import Request
from rcp._run.stored import folder_of
from rcp._run.summary import summarize
from rcp._worker import exit_status, work

# Changing only these gives a finished run nothing to do.
_IDLE = ("launch.", "engine.", "kernels.", "_every", "micro_batch_tokens", "keep_checkpoints")


def start(recipe: Recipe, request: Request, processes: int | None, dry_run: bool) -> int:
    folder = RunFolder(request.folder)
    launched = _hardware.launched_as()
    if launched and processes not in (None, launched[1]):
        raise InputError(
            f"-n {processes} contradicts the launcher's {launched[1]} processes", "Drop -n."
        )
    if launched and launched[0] > 0:
        return 0 if dry_run else work(request.arguments(), recipe)
    processes = processes or _hardware.visible_gpus() or 1
    job = Job(folder.path, request.arguments(), processes, dry_run)
    launcher = recipe.stages[0]["launch"]
    for notice in recipe.notices:
        Console().say(notice)
    recipe.check_inputs()
    if dry_run:
        folder.check_claim()
        if _is_finished(folder, recipe, request):
            Console().say(f"{folder} is finished.")
            return 0
        return int(launcher.call("launch", job=job))

    folder.claim()
    with folder.lock("command"):
        with folder.lock("training"):
            if _is_finished(folder, recipe, request):
                for line in [f"{folder} is already finished.", *summarize(folder.result(), folder)]:
                    Console().say(line)
                return 0
            _set_up(folder, recipe)
        earlier = folder.result()
        status = work(request.arguments()) if launched else launcher.call("launch", job=job)
        return _outcome(folder, recipe, status, earlier)


def _is_finished(folder: RunFolder, recipe: Recipe, request: Request) -> bool:
    """Also refuses a recipe that would change what the folder has trained."""
    if not folder.checkpoints.steps():
        return False
    found = changes(folder.read_recipe(), recipe)
    if not request.accept_changes and (grave := [c for c in found if c.weight == "maths"]):
        raise request.refusal([str(change) for change in grave])
    idle = all(any(part in change.key for part in _IDLE) for change in found)
    return idle and folder.result().get("status") == "finished"


def _set_up(folder: RunFolder, recipe: Recipe) -> None:
    with writing(folder.path):
        _signals.clear_request(folder.path)
        folder.failure_file.unlink(missing_ok=True)
        if not folder.checkpoints.steps():
            # Nothing was trained, so nothing is lost by starting over with this recipe.
            shutil.rmtree(folder.assets, ignore_errors=True)
            folder.result_file.unlink(missing_ok=True)
            origin = recipe.stages[0].train.init_from
            if origin and (assets := folder_of(Path(origin)).assets).is_dir():
                shutil.copytree(assets, folder.assets)
            folder.write_recipe(recipe, folder.recipe_file)
    folder.write_recipe(recipe, folder.launch_file)
    for notice in recipe.notices:
        Console(folder.log_file).record(notice)


def _outcome(folder: RunFolder, recipe: Recipe, status: int, earlier: dict[str, Any]) -> int:
    """Launchers reduce exit statuses to 0 and 1; the folder has the real one."""
    if status == 0:
        # A launcher that only submits leaves the old result in place, and then its 0 stands.
        return exit_status(result) if (result := folder.result()) != earlier else 0
    if folder.failure_file.exists():
        return int(folder.failure_file.read_text() or 1)
    if not folder.result():
        message = f"the processes ended with status {status} before the run did"
        folder.write_failure(recipe, message)
        Console(folder.log_file).say(f"error: {message}\nRun the same command to go on.")
    return status
