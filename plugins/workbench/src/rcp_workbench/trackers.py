"""The `[track]` components."""

from __future__ import annotations

import importlib.util
import json
import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import rcp
from rcp_workbench.runs import SEED_SUFFIX, Run

Row = Mapping[str, Any]


@dataclass(frozen=True)
class TensorBoard:
    """Scalars in the run's `tensorboard` folder. See them with `tensorboard --logdir runs`."""

    @rcp.hookimpl
    def check_inputs(self) -> None:
        _require("tensorboard")

    @rcp.hookimpl
    def track(self, folder: Path, step: int, rows: Iterator[Row]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        sent = _Sent(folder / "tensorboard", step)
        # Updates after the checkpoint are done again; the purge hides their first values.
        sent.steps = {section: min(last, step) for section, last in sent.steps.items()}
        purge = step + 1 if sent.steps else 0
        with SummaryWriter(str(folder / "tensorboard"), purge_step=purge) as writer:
            for number, scalars in sent.news(rows):
                for tag, value in scalars.items():
                    writer.add_scalar(tag, value, number)
                writer.flush()


@dataclass(frozen=True)
class WeightsAndBiases:
    """A Weights & Biases run with the recipe as its config. Resuming continues the same one."""

    project: str = "rcp"
    """The project that the run goes into."""
    entity: str | None = None
    """The user or team; by default the account's own."""
    group: str | None = None
    """Groups runs in the dashboard, such as those of one sweep."""
    tags: tuple[str, ...] = ()
    """Labels for the run."""
    mode: Literal["online", "offline"] | None = None
    """`"offline"` only writes the run's `wandb` folder, for `wandb sync`. Default: `WANDB_MODE`."""

    @rcp.hookimpl
    def check_inputs(self) -> None:
        _require("wandb")

    @rcp.hookimpl
    def track(
        self, folder: Path, settings: Mapping[str, Any], step: int, rows: Iterator[Row]
    ) -> None:
        import wandb

        sent = _Sent(folder / "wandb", step, {"project": self.project, "entity": self.entity})
        is_trial = SEED_SUFFIX.search(folder.name)
        run = wandb.init(
            id=sent.run_id,
            name=f"{folder.parent.name}/{folder.name}" if is_trial else folder.name,
            dir=folder,
            config=dict(settings),
            project=self.project,
            entity=self.entity,
            group=self.group,
            tags=self.tags,
            mode=self.mode,
            resume="allow",
            reinit="create_new",
            # It would otherwise take over the terminal, and upload the script and the git state.
            settings=wandb.Settings(console="off", silent=True, disable_git=True, save_code=False),
        )
        failed = True
        try:
            # Its own step may never repeat, and rows can share one of ours, so it counts rows.
            run.define_metric("*", step_metric="step")
            for number, scalars in sent.news(rows):
                run.log({"step": number, **scalars}, step=sent.count, commit=True)
            record = Run(folder)
            finals = {f"final/{k.replace('.', '/', 1)}": v for k, v in record.scores.items()}
            run.summary.update({"status": record.status, **finals})
            failed = record.status == "unfinished"
        finally:
            run.finish(exit_code=int(failed))


class _Sent:
    """What a tracker has already, so that a resumed run gives it each row once."""

    def __init__(self, folder: Path, resumed_after: int, destination: Row | None = None) -> None:
        self._file, self._destination = folder / "rcp.json", destination
        is_kept = resumed_after > 0 and self._file.exists()
        kept = json.loads(self._file.read_bytes()) if is_kept else {}
        if kept.get("destination") != destination:
            kept = {}
        self.run_id: str = kept.get("run_id") or secrets.token_hex(6)
        self.steps: dict[str, int] = kept.get("steps", {})
        """The last step sent of each split."""
        self.count: int = kept.get("count", 0)
        self._save()

    def news(self, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, float]]]:
        """Each new row's step and figures. A row counts as sent once the next is asked for."""
        previous = {"tokens": 0, "seconds": 0.0}
        for row in rows:
            section = f"final/{row['split']}" if row.get("final") else row["split"]
            scalars = {
                name: math.nan if value is None else value
                for name, value in row.items()
                if name != "step" and not isinstance(value, str | bool)
            }
            clock = {name: scalars.pop(name, 0) for name in previous}
            if section == "train":
                if (took := clock["seconds"] - previous["seconds"]) > 0:
                    scalars["tokens_per_second"] = (clock["tokens"] - previous["tokens"]) / took
                scalars |= (previous := clock)
            if row.get("final") or row["step"] > self.steps.get(section, 0):
                yield row["step"], {f"{section}/{name}": value for name, value in scalars.items()}
                self.steps[section] = row["step"]
                self.count += 1
                self._save()

    def _save(self) -> None:
        kept = {"run_id": self.run_id, "steps": self.steps, "count": self.count}
        rcp.write_whole(self._file, json.dumps({**kept, "destination": self._destination}))


def _require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise rcp.SettingError(
            "use", f"{library} is not installed", f"Install it with `pip install {library}`."
        )
