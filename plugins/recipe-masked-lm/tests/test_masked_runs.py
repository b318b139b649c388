"""Pretraining through the command line."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from harness import losses, result, rows, tensors
from rcp_masked_lm.components import Bert
from rcp_masked_lm.model import MaskedLm
from rcp_torch.ops import Ops

TINY = Path(__file__).with_name("tiny.toml")
PLAIN = {"kernels.use": "plain"}
DROPOUT = {"model.dropout": 0.1, "model.attention_dropout": 0.1}
# Three updates an epoch.
SHORT = {"data.train": "text.txt", "data.valid": "text.txt", "data.batch_size": 5}


@pytest.fixture
def run(cli):
    Path("text.txt").write_text("\n\n".join(f"Row {n} is on the old road." for n in range(13)))

    def start(out, *arguments, status=0, command=cli, **settings):
        settings = PLAIN | SHORT | settings
        words = ("run", TINY, "--profile=demo", f"--out={out}", *arguments)
        return command(*words, set=settings, status=status)

    return start


def test_the_paper_model_has_the_published_size(cli):
    plan = json.loads(cli("plan", "extreme_bert", "--profile=paper", "--json").out)
    assert plan["parameters"] == 336_230_208
    assert plan["stages"][0]["step_tokens"] == 4096 * 128


def test_initial_weights_follow_the_original_but_differ_between_layers():
    torch.manual_seed(0)
    first, second = MaskedLm(Bert(64, 256, 2, 2), 30, Ops()).encoder.layers
    assert first.down.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert not first.down.bias.any()
    for tensor in (first.up.weight, first.up.bias):
        assert 0.9 / 8 < tensor.abs().max() <= 1 / 8
    assert not first.up.weight.equal(second.up.weight)


def test_with_neighbour_init_each_head_starts_on_its_own_offset():
    torch.manual_seed(0)
    settings = Bert(128, 64, 4, 1, max_positions=32, init_std=0.1, neighbour_init=True)
    encoder = MaskedLm(settings, 50, Ops()).encoder
    x = encoder.embedding(torch.randint(50, (32,))) + encoder.positions.weight
    (layer,) = encoder.layers
    query, key, _ = layer.query_key_value(layer.attention_norm(x)).view(32, 3, 4, -1).unbind(1)
    seen = torch.einsum("qhw,khw->hqk", query, key).argmax(-1) - torch.arange(32)
    assert seen[:, 2:-2].mode().values.tolist() == [-1, 1, -2, 2]


def test_resuming_inside_and_between_epochs_is_exact(run):
    run("whole", **DROPOUT)
    for step in (3, 5):
        run("parts", f"--stop-after={step}", **DROPOUT)
    run("parts", **DROPOUT)
    assert result("whole")["epochs"] > 2
    assert losses("parts") == losses("whole")
    assert tensors("parts") == tensors("whole")
    assert "already finished" in run("parts", **DROPOUT).err


def test_the_micro_batch_size_changes_nothing(run):
    run("whole")
    run("cut", **{"train.micro_batch_tokens": 30})
    assert losses("cut") == pytest.approx(losses("whole"), abs=1e-5)


@pytest.mark.slow
def test_two_processes_agree_with_one(run, cli):
    run("one")
    run("two", "-n2", command=cli.process)
    assert losses("two") == pytest.approx(losses("one"), abs=1e-5)
    scores = [result(name)["metrics"]["valid"] for name in ("one", "two")]
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)


def test_conf_files_set_the_run_and_an_edit_is_noticed(run, cli):
    curve = "[general]\ntype = piecewise_constant\n[hyperparams]\nstarting_points = 2\nfactors = "
    Path("curve.conf").write_text(f"{curve}0.5")
    Path("sgd.conf").write_text("[general]\ntype = sgd\n[hyperparams]\nmomentum = 0.9")
    confs = {"schedule.use": "conf", "schedule.file": "curve.conf", "optimizer.use": "conf"}
    confs |= {"optimizer.file": "sgd.conf", "optimizer.lr": 0.2}
    run("run", "--stop-after=4", **confs)
    assert [row["lr"] for row in rows("run")] == [0.2, 0.2, 0.1, 0.1]
    assert all(name.endswith("/momentum_buffer") for name in tensors("run", "optimizer"))
    Path("curve.conf").write_text(f"{curve}0.25")
    assert "factors = 0.25" in run("run", status=2, **confs).err
    for file in ("curve.conf", "sgd.conf"):
        Path(file).unlink()
    cli("run", "run/recipe.toml", "--out=run")
    assert rows("run")[-1]["lr"] == 0.1


def test_a_loss_that_stays_too_high_stops_the_run_early(run):
    run("run", **{"train.stop_when": "valid.loss > 2.1"})
    assert (result("run")["steps"], result("run")["reason"]) == (4, "valid.loss > 2.1")


def test_masks_are_filled_without_the_training_data(run, cli):
    longer = {"train.max_steps": 100, "train.eval_every": 0, "optimizer.lr": 0.01}
    run("run", **longer, **{"data.mask_fraction": 0.4, "data.batch_size": 13})
    Path("text.txt").unlink()
    lines = "Row 1 is [MASK] the old road.\n\nNo mask\nRow 2 is on the [MASK] road[MASK]\n"
    filled = cli("generate", "run", input=lines).out
    assert filled == "Row 1 is on the old road.\n\nNo mask\nRow 2 is on the old road.\n"
    ranked = cli("generate", "run", input=lines, set={"generate.top_k": 3}).out.splitlines()[0]
    assert ranked.startswith("Row 1 is [on ")
    assert ranked.count("|") == 2
    assert cli("generate", "run", input="No mask\n").out == "No mask\n"
    assert "at most 64" in cli("generate", "run", input="[MASK] " * 70, status=2).err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.sequence_tokens": 65}, "only 64 positions"),
        ({"data.tokenizer": "text.txt"}, "Give a BERT vocab.txt"),
        ({"data.train": ["text.txt", "a.hdf5"]}, "mixes shards with text"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, cause, run):
    Path("a.hdf5").touch()
    assert cause in run("run", status=2, **settings).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "MegatronBert"),
        ({"model.embedding_norm": True}, "RobertaPreLayerNorm"),
        ({"model.embedding_norm": True, "model.norm": "post", "model.output_bias": True}, "Bert"),
    ],
)
def test_an_export_fills_masks_as_the_run_does(settings, name, run, cli):
    import transformers

    run("run", **settings)
    assert f" {name}ForMaskedLM" in cli("export", "run", "--out=stock").err
    line = "Row 1 is [MASK] the old road."
    ours = cli("generate", "run", input=line, set={"generate.top_k": 2}).out
    shutil.rmtree("run")
    fill = transformers.pipeline("fill-mask", "stock")
    ordinary = fill.tokenizer.get_vocab().keys() - fill.tokenizer.all_special_tokens
    best, second = fill(line, targets=sorted(ordinary), top_k=2)
    words = [guess["token_str"].strip() for guess in (best, second)]
    assert f"[{words[0]} {best['score']:.2f}|{words[1]} " in ours


@pytest.mark.slow
def test_a_model_without_a_stock_class_is_not_exported(run, cli):
    run("run", **{"model.norm": "post"})
    assert "post-norm" in cli("export", "run", "--out=stock", status=2).err


@pytest.mark.exhaustive
def test_the_demo_beats_the_unigram_model(cli):
    cli("run", "extreme_bert", "--profile=demo", "--out=run")
    scores = result("run")["metrics"]["valid"]
    assert scores["mask_loss"] < scores["unigram_loss"] - 0.3


@pytest.mark.exhaustive
def test_the_full_size_model_takes_an_update(cli):
    settings = {"data.train": "demo://python:train", "data.valid": "none", "data.tokenizer": "none"}
    settings |= {"data.batch_size": 2, "train.max_steps": 1, "schedule.warmup_fraction": 0}
    cli.process("run", "extreme_bert", "--profile=paper", "--out=run", set=settings)
    shutil.rmtree("run/checkpoints")
    assert result("run")["parameters"] == 336_230_208
    (row,) = rows("run")
    assert row["loss"] == pytest.approx(math.log(30528), abs=1)
    assert (row["lr"], row["skipped_steps"]) == (1e-3, 0)
    assert row["grad_norm"] > 0
