"""Values from the original implementation."""

import json
import shutil
from dataclasses import replace
from itertools import islice

import patch_lm_helpers
import pytest
import tomli_w
import torch
from patch_lm_helpers import as_jsonl, context, word_tokenizer
from safetensors.torch import load_file

import rcp
from harness import checkpoints, rows
from rcp_patch_lm.batch import Batch
from rcp_patch_lm.components import CausalLm
from rcp_patch_lm.loss import NextPatch
from rcp_patch_lm.packed_text import PackedText
from rcp_torch._kernels import Auto
from rcp_torch.ops import Ops
from rcp_torch.schedules import Cosine

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference/patch_lm"


@pytest.fixture(scope="module")
def case(folder):
    return json.loads((folder / "case.json").read_bytes())


def sizes(case):
    config = case["config"]
    named = {key: config[key] for key in ("hidden_size", "layers", "heads")}
    rope = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    fields = {"rms_norm_eps": config["rms_norm_eps"], "rope_parameters": rope}
    return {**named, "ffn_size": config["intermediate_size"], "config": fields}


def build(case, weights, ops, tmp_path):
    settings = PackedText("unused", tokenizer="unused", vocab_size=case["config"]["vocab_size"])
    model = CausalLm(**sizes(case)).build_model(settings.build_data(context(tmp_path)), ops)
    model.load_state_dict(load_file(weights))
    return model


def mean_loss(model, batch):
    return NextPatch().loss(model, batch).sum / NextPatch().loss_count(batch)


@pytest.mark.parametrize("kernels", ["plain", "auto"])
def test_loss_logits_and_gradients_at_every_patch_size(case, folder, kernels, tmp_path):
    def model_for(precision):
        ops = Ops()
        if kernels == "auto":
            ops = Auto().build_ops("cpu", precision, None, True, context(tmp_path))
        return build(case, folder / "model.safetensors", ops, tmp_path)

    for patch_size, expected in case["forward"].items():
        model, batch = model_for("fp32"), Batch.of(case["input_ids"], int(patch_size))
        assert model.num_parameters() == case["config"]["parameter_count"]
        assert NextPatch().loss_count(batch) == expected["targets"]
        loss = mean_loss(model, batch)
        loss.backward()
        assert loss.item() == pytest.approx(expected["loss"], rel=1e-4)
        norms = {name: p.grad.norm().item() for name, p in model.named_parameters()}
        assert norms == pytest.approx(expected["grad_norms"], rel=1e-4)
        total = sum(norm**2 for norm in norms.values()) ** 0.5
        assert total == pytest.approx(expected["grad_norm"], rel=1e-4)

        everywhere = replace(batch, places=torch.arange(batch.packing.tokens))
        logits = batch.packing.pad(model.logits(everywhere)[:: batch.ids.shape[1]])
        assert list(logits.shape) == expected["logits_shape"]
        for probe in expected["logits"]:
            found = logits[probe["row"], probe["pos"]]
            assert found[:8].tolist() == pytest.approx(probe["first8"], abs=1e-4)
            assert found.argmax() == probe["argmax"]

        model = model_for("bf16")
        with torch.autocast("cpu", torch.bfloat16):
            assert mean_loss(model, batch).item() == pytest.approx(expected["loss_bf16"], abs=2e-2)


def test_both_stages_from_an_imported_checkpoint(case, folder, cli, tmp_path):
    config, training = case["config"], case["training"]
    (original := tmp_path / "original").mkdir()
    shutil.copy(folder / "model.safetensors", original)
    saved = {"model_type": "llama", "tie_word_embeddings": False, "patch_size": 1, **config}
    saved |= {"num_hidden_layers": saved.pop("layers"), "num_attention_heads": saved.pop("heads")}
    (original / "config.json").write_text(json.dumps(saved))
    cli("import", "patchtrain_token", original, "--out", "start")

    stages, updates = [], []
    for number, stage in enumerate(training["stages"]):
        batches = [[row for b in u["micro_batches"] for row in b] for u in stage["updates"]]
        (file := tmp_path / f"{number}.json").write_text(json.dumps(batches))
        length = len(batches[0][0])
        data = {"train": str(file), "patch_size": stage["patch_size"], "sequence_tokens": length}
        stages.append(
            {
                "data": {**data, "batch_tokens": length * len(batches[0])},
                "schedule": {"warmup_steps": stage["warmup"]},
                "train": {"max_steps": stage["total_updates"]},
            }
        )
        updates += [(stage["patch_size"], update) for update in stage["updates"]]
    optimizer = {key: training[key] for key in ("betas", "eps", "weight_decay")}
    recipe = {
        "extends": str(patch_lm_helpers.TINY.parents[3] / "recipes/patchtrain_token.toml"),
        "model": sizes(case),
        "data": {
            "use": f"{patch_lm_helpers.__file__}:GivenRows",
            "tokenizer": "unused",
            "vocab_size": config["vocab_size"],
        },
        "optimizer": {"lr": training["peak_lr"], **optimizer},
        "train": {
            **dict.fromkeys(("log_every", "save_every"), 1),
            "keep_checkpoints": len(updates),
            "max_grad_norm": training["clip"],
            "init_from": "start",
            "precision": "fp32",
        },
        "stages": stages,
    }
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    cli("run", "recipe.toml", "--profile", "paper", "--out", "run")

    for (patch_size, expected), row, saved in zip(
        updates, rows("run"), checkpoints("run"), strict=True
    ):
        model = build(case, saved / "model.safetensors", Ops(), tmp_path)
        found = {
            "lr": row["lr"],
            "loss": row["loss"],
            "grad_norm_before_clip": row["grad_norm"],
            "forward_loss_after": mean_loss(model, Batch.of(case["input_ids"], patch_size)).item(),
            "param_abs_sum_after": sum(p.double().abs().sum().item() for p in model.parameters()),
        }
        assert found == pytest.approx({key: expected[key] for key in found}, rel=1e-4)


def test_the_full_size_schedules(case):
    peak, schedule = case["lr"]["peak_lr"], Cosine(warmup_steps=case["lr"]["warmup"])
    for total, rates in case["lr"]["by_total"].items():
        for update, rate in rates.items():
            progress = rcp.Progress(int(update) - 1, int(total), 0.0, None, peak)
            assert peak * schedule.schedule(progress) == pytest.approx(rate, rel=1e-6, abs=0)


@pytest.mark.parametrize("streaming", [False, True])
def test_packing(case, streaming, tmp_path):
    documents, blocks = case["packing"]["document_ids"], case["packing"]["blocks"]
    (tmp_path / "a.jsonl").write_bytes(as_jsonl(ids[1:] for ids in documents))
    length = case["packing"]["block_size"]
    settings = PackedText(
        str(tmp_path / "a.jsonl"),
        tokenizer=str(word_tokenizer(tmp_path / "words", max(map(max, documents)) + 1)),
        sequence_tokens=length,
        batch_tokens=length * len(blocks),
        streaming=streaming,
    )
    split = settings.build_data(context(tmp_path)).split("train")
    for step in islice(split.plan(None), 2):
        assert split.load(step.examples, []).patches.flatten(1).tolist() == blocks


@pytest.mark.parametrize("recipe", ["patchtrain_token", "patchtrain_patch"])
def test_the_full_size_parameter_count(case, recipe, cli):
    plan = json.loads(cli("plan", recipe, "--profile", "paper", "--json").out)
    assert {stage["parameters"] for stage in plan["stages"]} == {case["full_size_parameter_count"]}
