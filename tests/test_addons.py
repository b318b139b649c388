"""Add-ons compose, on every text model and every engine."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import rcp
from harness import ROOT, TINY, TOY, assert_same_run, checkpoints, losses, result, rows, tensors
from rcp.testing import check_plugin
from rcp_torch.tensor_files import read_weights
from tools import need

EXAMPLES, IDEAS = ROOT / "examples/addons", ROOT / "tests/ideas.py"
MODELS = ("translation", "patch-lm", "masked-lm")
QUICK = {"kernels.use": "plain", "train.max_steps": 4, "train.log_every": 1, "evaluate.use": "none"}
CLASSES = {"r_drop": "RDrop", "distill": "Distill", "z_loss": "ZLoss", "rotary": "Rotary"}
CLASSES |= {"adapter": "Adapter", "by_layer": "ByLayer"}
THREE = {
    "addons.lora.rank": 2,
    "addons.rates.layer_decay": 0.5,
    "addons.grad_norms.use": "grad_norms",
}
THREE |= {"addons.z.use": f"{EXAMPLES}/z_loss.py:ZLoss", "addons.z.fade_steps": 2}


def example(name):
    return {f"addons.{name}.use": f"{EXAMPLES}/{name}.py:{CLASSES[name]}"}


def train(model, out, settings=None, **options):
    settings = QUICK | (settings or {})
    return rcp.run(TINY[model], profile="demo", set=settings, out=out, **options)


def first_batch(run):
    split = run._task.data.split("train")
    step = next(iter(split.plan(None)))
    return split.load(step.examples, range(len(step.examples)))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    runs = {}

    def of(model):
        if model not in runs:
            runs[model] = train(model, tmp_path_factory.mktemp(model) / "run")
        return runs[model]

    return of


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("model", MODELS)
def test_each_example_is_short_and_changes_every_model(cli, plain, model, name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) <= 25
    settings = example(name)
    if name == "distill":
        settings["addons.distill.teacher"] = plain(model).folder
    if name == "r_drop":
        key = "model.config.attention_dropout" if model == "patch-lm" else "model.dropout"
        settings[key] = 0.3
    run = train(model, "run", settings)
    assert run.result["weights_sha256"] != plain(model).result["weights_sha256"]
    last = rows("run")[-1]
    if name == "r_drop":
        assert last["gap"] > 0
    if name == "by_layer":
        assert last["lr.first"] == last["lr"] / 2
        assert 0 < last["first_norm"] < last["grad_norm"]
    if name == "adapter":
        added = [p for n, p in run.model.named_parameters() if n.endswith("adapter.2.weight")]
        assert added
        assert all(weight.any() for weight in added)
    if name in ("rotary", "adapter") and model != "masked-lm":
        with torch.no_grad():
            batch = first_batch(run)
            full, decoded = run.model.logits(batch), run.model.decoded_logits(batch)
        torch.testing.assert_close(decoded.log_softmax(-1), full.log_softmax(-1), rtol=0, atol=1e-5)


def test_wrappers_nest_in_the_recipes_order_and_leave_the_validation_loss_alone(cli):
    idle = {"optimizer.use": "dummy", "optimizer.lr": 1, "train.eval_every": 12}
    cli("run", TOY, "--out=plain", set=idle)
    both = {f"addons.{name}.use": f"{IDEAS}:Times" for name in "ab"}
    cli("run", TOY, "--out=run", set=idle | both)
    assert losses("run") == pytest.approx([4 * loss for loss in losses("plain")])
    assert [row["at"] for row in rows("run")] == list(range(12))
    scores = json.loads(cli("eval", "run", "--json").out)["metrics"]["valid"]
    assert scores == result("plain")["metrics"]["valid"] | {"at": 12}


@pytest.mark.parametrize("model", MODELS)
def test_four_together_resume_exactly(cli, model):
    settings = THREE | {"train.eval_every": 2}
    train(model, "whole", settings)
    train(model, "run", settings, stop_after=2)
    train(model, "run", settings)
    assert_same_run("whole", "run")
    last = rows("run")[-1]
    norms = [value**2 for key, value in last.items() if key.startswith("grad_norm.")]
    assert sum(norms) ** 0.5 == pytest.approx(last["grad_norm"], rel=1e-5)
    assert last["lr"] in [value for key, value in last.items() if key.startswith("lr.")]


ENGINES = {"ddp": {}, "fsdp": {"engine.use": "fsdp"}}
ENGINES |= {f"zero{n}": {"engine.use": "deepspeed", "engine.zero_stage": n} for n in (1, 2, 3)}


def on_two(cli, engine, *arguments, set):
    if engine.startswith("zero"):
        need(shutil.which("deepspeed"), "DeepSpeed")
    cli.process("run", *arguments, "-n2", set=set | ENGINES[engine])


def figures(folder):
    return [
        {k: v for k, v in row.items() if isinstance(v, float) and k != "seconds"}
        for row in rows(folder)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    ["ddp", "fsdp", *(pytest.param(f"zero{n}", marks=pytest.mark.exhaustive) for n in (2, 3))],
)
def test_they_agree_on_one_and_two_processes_on_every_engine(cli, plain, engine):
    base = plain("translation").folder
    settings = THREE | {"addons.distill.teacher": base, "addons.r_drop.weight": 1}
    settings |= {"train.init_from": base}
    train("translation", "one", settings)
    command = TINY["translation"], "--profile=demo", "--out=two"
    on_two(cli, engine, *command, "--stop-after=2", set=QUICK | settings)
    on_two(cli, engine, *command, set=QUICK | settings)
    for one, two in zip(figures("one"), figures("two"), strict=True):
        assert two == pytest.approx(one, rel=1e-3, abs=1e-6)
    assert len(list(Path("two/checkpoints").glob("frozen-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "kind"),
    [("fsdp", "muon"), ("fsdp", "counting"), ("zero1", "muon"), ("zero3", "muon")],
)
def test_an_optimizer_of_whole_matrices_takes_the_same_steps_when_sharded(cli, engine, kind):
    stack = ROOT / "tests/stack.toml"
    settings = {"optimizer.use": f"{IDEAS}:Counting"}
    settings = {"optimizer.use": kind, "optimizer.lr": 0.02} if kind == "muon" else settings
    settings |= {"train.max_steps": 9, "train.ema_decay": 0.5, "train.max_grad_norm": 1}
    cli("run", stack, "--out=one", set=settings)
    cli("run", stack, "--out=two", "--stop-after=3", set=settings)
    on_two(cli, engine, stack, "--out=two", "--stop-after=6", set=settings)
    cli("run", stack, "--out=two", set=settings)
    assert losses("two") == pytest.approx(losses("one"), rel=1e-4)
    assert result("two")["metrics"]["valid"] == pytest.approx(
        result("one")["metrics"]["valid"], rel=1e-4
    )


def test_state_in_an_optimizers_groups_is_resumed(cli):
    settings = {"optimizer.use": f"{IDEAS}:Counting"}
    cli("run", TOY, "--out=whole", set=settings)
    for stop in (5, 99):
        cli("run", TOY, "--out=run", f"--stop-after={stop}", set=settings)
    assert_same_run("whole", "run")


def test_lora_equals_peft_on_the_stock_model_and_exports_both_ways(cli, plain):
    import peft
    import transformers

    cli("export", plain("patch-lm").folder, "--out=base")
    settings = {"train.init_from": plain("patch-lm").folder, "addons.lora.rank": 2}
    run = train("patch-lm", "run", settings | {"optimizer.lr": 0.1, "train.final_weights": "last"})
    cli("export", "run", "--out=adapter", "--format=peft")
    cli("export", "run", "--out=merged")
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = peft.PeftModel.from_pretrained(load("base"), "adapter", is_trainable=True).eval()
    batch = first_batch(run)
    ids = batch.patches.squeeze(2)
    ours = run.components["loss"].loss(run.model, batch).sum / len(batch.labels)
    expected = theirs(ids, labels=ids).loss
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(load("merged")(ids, labels=ids).loss, expected)
    assert not load("base")(ids, labels=ids).loss.allclose(expected, atol=1e-3)
    (ours + expected).backward()
    gradients = {n: p.grad for n, p in run.model.named_parameters() if p.requires_grad}
    wanted = {n[17:]: p.grad for n, p in theirs.named_parameters() if p.requires_grad}
    torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=1e-6)


def test_frozen_weights_are_stored_once_and_outlive_their_base(cli, plain):
    shutil.copytree(plain("translation").folder, "base")
    settings = {"train.init_from": "base", "addons.lora.rank": 2, "train.save_every": 1}
    train("translation", "whole", settings)
    train("translation", "run", settings, stop_after=2)
    shutil.rmtree("base")
    cli("run", "run")
    assert_same_run("whole", "run")
    for stem in ("model", "optimizer"):
        assert all("lora_" in name for name in tensors("run", stem))
    (frozen,) = Path("run/checkpoints").glob("frozen-*/model.safetensors")
    base = read_weights(plain("translation").checkpoints, True)
    assert all(t.equal(base[n.replace(".base_layer", "")]) for n, t in load_file(frozen).items())
    cli("run", "run", "--out=branch", set={"train.max_steps": 5})
    frozen.write_bytes(frozen.read_bytes()[:-1])
    assert "is damaged" in cli("eval", "run", status=1).err
    cli("eval", "branch")


@pytest.mark.parametrize(
    "addons", [{}, {"addons.lora.rank": 2}, {"addons.lora.rank": 3}, example("adapter")]
)
def test_starting_from_a_lora_run_keeps_what_it_learnt(cli, addons):
    last = {"train.final_weights": "last"}
    base = train("translation", "base", last | {"addons.lora.rank": 2, "optimizer.lr": 0.1})
    idle = {"train.init_from": "base", "optimizer.use": "dummy", "optimizer.lr": 1}
    run = train("translation", "run", last | idle | addons)
    assert run.result["metrics"]["valid"] == pytest.approx(
        base.result["metrics"]["valid"], rel=1e-5
    )
    is_new = addons not in ({}, {"addons.lora.rank": 2})
    assert ("and so new" in Path("run/run.log").read_text()) == is_new


def test_what_is_not_loaded_is_named(cli):
    train("translation", "base", example("adapter"))
    train("translation", "run", {"train.init_from": "base"})
    assert "ffn.up.adapter.0.bias" in Path("run/run.log").read_text().partition("Not loaded")[2]


def test_distillation_equals_a_dense_reference_and_stores_no_teacher(cli):
    wider = {"model.hidden_size": 48, "model.dropout": 0.5}
    teacher = train("translation", "teacher", wider)
    settings = {"addons.distill.teacher": "teacher", "addons.distill.temperature": 2}
    settings |= {"addons.distill.weight": 0.3, "optimizer.use": "dummy", "optimizer.lr": 1}
    run = train("translation", "run", settings, stop_after=2)
    with torch.no_grad():
        batch = first_batch(run)
        ours, theirs = run.model.logits(batch), teacher.model.logits(batch)
    hard = F.cross_entropy(ours, batch.labels, label_smoothing=0.1)
    soft = F.kl_div((ours / 2).log_softmax(-1), (theirs / 2).softmax(-1), reduction="batchmean")
    assert losses("run")[0] == pytest.approx(float(0.7 * hard + 0.3 * 4 * soft), rel=1e-5)
    stored = load_file(checkpoints("run")[-1] / "model.safetensors")
    assert sum(map(torch.numel, stored.values())) == run.result["parameters"]

    longer = wider | {"train.max_steps": 8, "train.final_weights": "last"}
    train("translation", "teacher", longer, accept_changes=True)
    assert "not those that this run has trained with" in cli("run", "run", status=2).err
    shutil.rmtree("teacher")
    cli("eval", "run")


def test_a_teacher_with_another_tokenizer_is_refused(cli):
    train("translation", "teacher", {"data.train": "demo://grammar:valid"})
    with pytest.raises(rcp.InputError, match="another tokenizer"):
        train("translation", "run", {"addons.distill.teacher": "teacher"})


def test_freezing_and_rates_go_by_name(cli, plain):
    base = plain("translation")
    settings = {"train.init_from": base.folder, "addons.freeze.parameters": ["encoder"]}
    settings |= {"addons.freeze.keep": ["ffn.down"], "addons.rates.scale": {"embedding": 0}}
    run = train("translation", "run", settings)
    before, after = (read_weights(one.checkpoints, True) for one in (base, run))
    same = {name for name in before if before[name].equal(after[name])}
    frozen = {name for name in before if name.startswith("encoder.") and "ffn.down" not in name}
    assert same == frozen | {"embedding.weight"}
    with pytest.raises(rcp.InputError, match=r"addons.freeze.parameters: 'encodr'.*\n.*'encoder'"):
        train("translation", "typo", {"addons.freeze.parameters": ["encodr"]})


def test_the_plugin_check_covers_addons_and_decoding(cli):
    options = {"recipe": TINY["translation"], "profile": "demo", "processes": 1}
    found = check_plugin("addon:lora", **options, set={"addons.lora.dropout": 0.1})
    assert {f.status for f in found if f.contract.startswith(("decoding", "resume"))} == {"passed"}
    with pytest.raises(AssertionError, match="between decoding and the full pass"):
        check_plugin(options.pop("recipe"), **options, set={"addons.x.use": f"{IDEAS}:Blind"})
