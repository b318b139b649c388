"""Whole runs with the kernels: every recipe, the engine's modes, and the measuring commands."""

import gzip
import json
from functools import partial

import pytest
import torch

from harness import ROOT, losses, result, rows, tensors

RECIPES = {
    path.parts[-3].removeprefix("recipe-"): path
    for path in sorted(ROOT.glob("plugins/recipe-*/tests/tiny.toml"))
}
DROPOUT = {f"model.{kind}dropout": 0.2 for kind in ("", "attention_", "activation_")}


@pytest.fixture
def train(cli):
    """Trains into `out`, and stops before anything is scored."""

    def run(out, *arguments, recipe="translation", steps=6, start=cli, **settings):
        common = {"engine.device": "cpu", "kernels.use": "cpp"}
        words = RECIPES[recipe], "--profile=demo", f"--out={out}", f"--stop-after={steps}"
        start("run", *words, *arguments, set=common | settings)
        return out

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_loss_curve_follows_the_plain_one(train, recipe, precision, tolerance):
    for kernels in ("plain", "cpp"):
        train(kernels, recipe=recipe, **{"kernels.use": kernels, "train.precision": precision})
        assert kernels in result(kernels)["choices"]["kernels"].values()
    assert len(losses("plain")) == 6
    assert losses("cpp") == pytest.approx(losses("plain"), rel=tolerance)
    norms = [[row["grad_norm"] for row in rows(kernels)] for kernels in ("cpp", "plain")]
    assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_dropout_is_the_same_when_resumed_and_when_recomputed(train, precision):
    settings = DROPOUT | {"train.precision": precision}
    unbroken = tensors(train("unbroken", **settings))
    train("resumed", steps=2, **settings)
    assert tensors(train("resumed", **settings)) == unbroken
    recomputed = train("recomputed", **settings, **{"engine.activation_checkpointing": True})
    assert tensors(recomputed) == unbroken


@pytest.mark.slow
def test_two_sharded_processes_follow_one_plain_process(train, cli):
    train("one", **{"kernels.use": "plain"})
    train("two", "-n2", start=cli.process, **{"engine.use": "fsdp"})
    assert losses("two") == pytest.approx(losses("one"), rel=1e-4)


@pytest.mark.slow
def test_compiled_blocks_follow_plain_ones(train, monkeypatch):
    # Tracing is what involves the kernels. Generating code for the rest would take minutes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    train("plain", **{"kernels.use": "plain"})
    train("compiled", **{"engine.compile": True})
    assert losses("compiled") == pytest.approx(losses("plain"), rel=1e-4)


def test_the_fused_optimizer_clips_decays_and_averages_like_torchs(train):
    from safetensors.torch import load_file
    from torch.testing import assert_close

    settings = {"optimizer.lr": 0.01, "optimizer.weight_decay": 0.1, "optimizer.eps": 1e-3}
    settings |= {"train.max_grad_norm": 0.1, "train.ema_decay": 0.9}
    runs = [train(use, **{"optimizer.use": use}, **settings) for use in ("adamw", "fused_adamw")]
    for stem in ("model", "ema"):
        assert_close(
            *(load_file(f"{r}/checkpoints/step-00000006/{stem}.safetensors") for r in runs)
        )


def test_a_trace_shows_the_kernels_and_changes_nothing(train, tmp_path):
    assert tensors(train("traced", "--trace", steps=4)) == tensors(train("other", steps=4))
    (file,) = tmp_path.glob("*/trace-*")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    names = {event.get("name") for event in events}
    assert {"rcp_linear_cross_entropy", "rcp_normBackward"} <= names


@pytest.mark.slow
def test_bench_counts_the_models_products(cli, tmp_path):
    words = RECIPES["translation"], "--profile=demo", "--steps=2", "--warmup-steps=1", "--json"
    # Neither the tracker nor the condition may reach the runs, where each would be an error.
    unused = {"track.use": "absent", "train.stop_when": "valid.loss < 1"}
    report = json.loads(cli("bench", *words, set={"engine.device": "cpu", **unused}).out)
    # Three products for each weight. A source is about as long as its target, and attention adds
    # a fifth or so.
    attention, ffn = 4 * 32 * 32, 2 * 32 * 48
    weights = (attention + ffn) + 2 * (2 * attention + ffn) + 500 * 32
    assert 1 < report["flops_per_token"] / (6 * weights) < 1.4
    assert "cpp" in report["kernels"].values()
    for name in ("plain", "kernels"):
        assert report["runs"][name]["tokens_per_second"] > 0
        assert 1e8 < report["runs"][name]["peak_bytes"] < 1e11
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [("model.hiden_size=3", "hidden_size"), ("train.max_steps=1", "Lower --steps")],
)
def test_bench_explains_what_it_cannot_measure(cli, setting, message):
    words = RECIPES["translation"], "--profile=demo", f"--set={setting}"
    assert message in cli("bench", *words, status=2).err
