import json
import shutil
import struct
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from workbench_runs import PARTS, TOY, toy

from harness import assert_same_run, losses, result, rows
from rcp_workbench.trackers import WeightsAndBiases

LISTENER = {"track.use": f"{PARTS}:Tracker"}
EIGHT = {"train.max_steps": 8, "train.eval_every": 4}


def lose_work_after_step_3(settings):
    """As a kill would: the tracker has heard of steps 4 to 6, but the checkpoint is of step 3."""
    toy("run", settings, stop_after=3)
    shutil.copytree("run/checkpoints", "at_step_3")
    toy("run", settings, stop_after=6)
    shutil.rmtree("run/checkpoints")
    Path("at_step_3").rename("run/checkpoints")


def test_a_tracker_added_at_a_resume_hears_every_row_and_changes_none(cli):
    toy("plain")
    toy("run", stop_after=2)
    toy("run", LISTENER)
    heard = json.loads(Path("run/heard.json").read_text())
    assert heard == {"step": 2, "rows": [*rows("run"), *rows("run", "valid")]}
    assert_same_run("run", "plain")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"track.fail_at": 0}, "failed (ConnectionError: the server is away)"),
        ({"track.fail_at": 2}, "failed (ConnectionError: the server is away)"),
        ({"track.hang_at": 1}, "has not finished"),
    ],
)
def test_a_failing_tracker_never_stops_training(cli, monkeypatch, fault, words):
    if "track.hang_at" in fault:
        monkeypatch.setattr("rcp._training.tracking._PATIENCE_SECONDS", 0.1)
    toy("plain")
    err = cli("run", TOY, "--out=run", set={"train.max_steps": 4, **LISTENER, **fault}).err
    assert words in err
    assert_same_run("run", "plain")


def test_a_refused_resume_and_a_finished_run_do_not_reach_the_tracker(cli):
    toy("run")
    toy("run", LISTENER)
    cli("run", TOY, "--out=run", set={**LISTENER, "train.max_steps": 4, "seed": 2}, status=2)
    assert not Path("run/heard.json").exists()


def test_a_missing_library_is_an_error_before_training(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    err = cli("run", TOY, "--out=run", set={"track.use": "wandb"}, status=2).err
    assert "pip install wandb" in err
    assert not Path("run").exists()


def test_tensorboard_shows_each_step_once_after_resuming(cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {**EIGHT, "track.use": "tensorboard"}
    lose_work_after_step_3(settings)
    toy("run", settings)
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 9))
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses("run"))
    assert [event.step for event in board.Scalars("valid/loss")] == [4, 8]
    assert all(event.value > 0 for event in board.Scalars("train/tokens_per_second"))
    assert "warning" not in Path("run/run.log").read_text()


def test_wandb_tells_cases_apart_and_starts_afresh_in_another_project(cli, monkeypatch):
    folder = toy("cosine/seed=1").folder
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())

    def send(**settings):
        wandb.reset_mock()
        WeightsAndBiases(**settings).track(folder, {}, 4, iter(rows(folder)))
        return wandb.init.return_value.log.call_count

    assert [send(), send(), send(project="b"), send(project="b", entity="c")] == [4, 0, 4, 4]
    assert wandb.init.call_args.kwargs["name"] == "cosine/seed=1"


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    """Also switches off all that the library would ask the network or the machine by itself."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for part in ("STATS", "MACHINE_INFO", "META", "VIEWER"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{part}", "true")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    settings = wandb.setup().settings
    assert settings.mode == "offline"
    assert settings.x_disable_stats
    assert settings.x_disable_machine_info
    yield
    wandb.teardown()


def wandb_records(file):
    """A `.wandb` file is a LevelDB log: a header, then pieces of records in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        if -at % 32768 < 7:
            at += -at % 32768


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_continues_one_run_with_each_row_once(cli, offline_wandb):
    settings = {**EIGHT, "track.use": "wandb", "track.mode": "offline", "track.project": "toys"}
    lose_work_after_step_3(settings)
    toy("run", settings)
    assert "warning" not in Path("run/run.log").read_text()
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    starts = [record.run for record in records if record.HasField("run")]
    assert len(starts) == 3
    assert len({(start.run_id, start.project) for start in starts}) == 1
    assert starts[0].project == "toys"
    assert values(starts[0].config.update)["optimizer"]["lr"] == 0.02
    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert [row["train/loss"] for row in history if "train/loss" in row] == losses("run")
    assert [row["step"] for row in history if "valid/loss" in row] == [4, 8]
    assert [row["_step"] for row in history] == list(range(10))
    summary = values(item for record in records for item in record.summary.update)
    assert summary["status"] == "finished"
    assert summary["final/valid/loss"] == result("run")["metrics"]["valid"]["loss"]
