"""Wherever a run is killed, the same command ends with the unbroken run's weights."""

import json
import random
import signal

import pytest

import faults
from harness import ROOT, TOY, assert_same_run, result, words
from rcp._recipe.source import Source

RECIPES = {"toy": (TOY, "paper")} | {
    f"{path.parents[1].name.removeprefix('recipe-')}{path.stem[4:]}": (path, "demo")
    for path in sorted(ROOT.glob("plugins/recipe-*/tests/tiny*.toml"))
}


def cases():
    for name in RECIPES:
        yield pytest.param(name, 1, 0, marks=[] if name == "toy" else [pytest.mark.slow])
        yield pytest.param(name, 1, 1, marks=pytest.mark.exhaustive)
        sampled = name in ("toy", "translation")
        mark = pytest.mark.slow if sampled else pytest.mark.exhaustive
        yield pytest.param(name, 2, 2, marks=mark)


@pytest.mark.parametrize(("name", "processes", "seed"), list(cases()))
def test_a_run_killed_in_every_phase_ends_as_an_unbroken_one(tmp_path, name, processes, seed):
    recipe, profile = RECIPES[name]
    settings = {"train.save_every": 1, "train.eval_every": 2, "kernels.use": "plain"}
    if hasattr(Source(recipe).resolve(profile).stages[0]["model"].settings, "dropout"):
        settings["model.dropout"] = 0.1

    def run(out, **named):
        arguments = words(["run", recipe, f"--profile={profile}", "--out", out / "run"], settings)
        return faults.run(arguments, processes, out / "cache", **named)

    whole, broken, counts = tmp_path / "whole", tmp_path / "broken", tmp_path / "counts.json"
    assert run(whole, counts=counts) == [0] * processes
    events, dice = json.loads(counts.read_text()), random.Random(f"{name} {seed}")
    # The chain of kills advances the run by at most 6 updates before its last one.
    for phase in ["preparing", *dice.sample(list(faults.PHASES)[1:-1], 4), "scoring"]:
        moment = faults.Moment(
            phase,
            call=dice.choice([1, 2]) if phase in ("training", "saving", "rotating") else 1,
            event=dice.randint(1, max(events[phase], 1)),
            rank=0 if phase in ("preparing", "rotating") else dice.randrange(processes),
        )
        assert run(broken, moment=moment)[moment.rank] == -signal.SIGKILL, moment
        assert (broken / "killed").read_text() == phase
    assert run(broken) == [0] * processes
    assert_same_run(whole / "run", broken / "run")
    assert result(broken / "run")["metrics"] == result(whole / "run")["metrics"]
    assert not list(broken.glob("run/checkpoints/.*"))
