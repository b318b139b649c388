"""Training, importing, exporting and generating, through the command line."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from guided_models import ROWS, TINY, pegasus, roberta
from safetensors.torch import load_file

from harness import checkpoints, losses, result, tensors

LINES = "Ann, send me the report by Monday.\n\nJo has to fix the draft.\nThanks.\n"
RUN = ("run", TINY, "--profile", "demo", "--out")
QUICK = {"evaluate.valid_examples": 0, "train.max_steps": 1}
STEERED = {"generate.style": "formal", "generate.strength": 1e5}


@pytest.fixture
def checkpoint(tmp_path, guided_tokenizer):
    """A folder like the authors', and like SSD-LM's."""
    folder = roberta("ForMaskedLM", tmp_path / "out" / "best_checkpoint", guided_tokenizer)
    weights = load_file(folder / "model.safetensors")
    weights["roberta.embeddings.position_ids"] = torch.arange(80)[None]
    weights["lm_head.decoder.weight"] = weights["roberta.embeddings.word_embeddings.weight"]
    weights["lm_head.decoder.bias"] = weights["lm_head.bias"]
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    time = {"module.weight": torch.randn(32, 1), "module.bias": torch.randn(32)}
    torch.save(time, folder / "timestep_layer.pt")
    torch.save({"weight": torch.zeros(32, 500)}, folder / "embed_sum_layer.pt")
    return folder


def assert_has_the_weights(run, folder):
    ours, theirs = load_file(checkpoints(run)[-1] / "model.safetensors"), {}
    theirs |= torch.load(folder / "pytorch_model.bin")
    for name, tensor in torch.load(folder / "timestep_layer.pt").items():
        theirs[name.replace("module", "timestep_layer")] = tensor
    assert all(t.equal(theirs[name]) for name, t in ours.items() if not name.startswith("guide."))


def test_the_papers_size_is_planned_without_the_hub(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plan = json.loads(cli("plan", "paraguide", "--profile", "paper", "--json").out)
    assert plan["parameters"] == 355_414_105
    cli("check", "paraguide")


def test_resumed_equals_unbroken_with_dropout_and_ema(cli):
    settings = {"model.dropout": 0.1, "model.attention_dropout": 0.1, "train.ema_decay": 0.9}
    settings |= {"train.max_steps": 10}
    cli(*RUN, "whole", set=settings)
    cli(*RUN, "broken", "--stop-after", 8, set=settings)
    cli(*RUN, "broken", set=settings)
    assert losses("broken") == losses("whole")
    for stem in ("model", "ema", "optimizer"):
        assert tensors("broken", stem) == tensors("whole", stem)
    assert result("broken")["samples"] == result("whole")["samples"]


def test_a_limited_validation_says_so(guided_run):
    assert result(guided_run)["scorer"]["similarity"].endswith("valid_examples:6")


def test_micro_batches_do_not_change_the_noise(cli, guided_run):
    cli(*RUN, "small", set={"train.micro_batch_tokens": 280})
    assert losses("small") == pytest.approx(losses(guided_run), rel=1e-5)


@pytest.mark.slow
def test_two_processes_draw_the_same_noise_as_one(cli, guided_run):
    cli.process(*RUN, "two", "-n", 2)
    assert losses("two") == pytest.approx(losses(guided_run), rel=1e-5)
    assert result("two")["metrics"]["valid"] == pytest.approx(
        result(guided_run)["metrics"]["valid"], rel=1e-5
    )


def test_a_line_is_rewritten_alike_in_any_batch(cli, guided_run):
    steered = cli("generate", guided_run, input=LINES, set=STEERED).out
    assert [bool(line) for line in steered.split("\n")] == [True, False, True, True, False]
    alone = cli("generate", guided_run, input=LINES, set={**STEERED, "generate.batch_size": 1})
    assert alone.out == steered
    unguided = cli("generate", guided_run, input=LINES).out
    assert unguided != steered
    assert cli(
        "generate", guided_run, input=LINES, set={**STEERED, "generate.strength": 0}
    ).out == (unguided)


def test_long_lines_are_reported_and_steps_can_be_watched(cli, guided_run):
    outcome = cli("generate", guided_run, "--watch", input="Ann, send me the report. " * 6)
    assert "1 line(s) over 20 tokens" in outcome.err
    assert outcome.out.count("\n") == 1
    assert outcome.err.count("\n") > 4 * 3  # Steps times pieces.


def test_an_empty_result_is_tried_once_more(cli, guided_run, monkeypatch):
    from rcp_guided_diffusion import EOS, rewriting

    seeds, denoise = [], rewriting.denoise

    def empty_at_first(model, context, draws, *rest):
        seeds.extend(draws.seeds.tolist())
        for ids, logits in denoise(model, context, draws, *rest):
            yield (torch.full_like(ids, EOS) if len(seeds) == 1 else ids), logits

    monkeypatch.setattr(rewriting, "denoise", empty_at_first)
    assert cli("generate", guided_run, input="Thanks.\n").out.strip()
    assert len(set(seeds)) == len(seeds) == 2


def test_other_guides_and_a_paraphraser_each_change_the_output(
    cli, guided_run, guided_tokenizer, tmp_path
):
    guide = roberta("ForSequenceClassification", tmp_path / "guide", guided_tokenizer)
    (tmp_path / "jo.txt").write_text("hey, shoot me that draft\nugh, my bad\n")
    examples = {"generate.examples": "jo.txt", "generate.strength": 1e5}
    choices = [
        {},
        {**STEERED, "generate.classifier": guide, "generate.labels": ["casual", "formal"]},
        {**STEERED, "generate.classifier": guide, "generate.labels": ["formal", "casual"]},
        examples,
        {**examples, "generate.encoder": guide},
        {"generate.paraphraser": pegasus(tmp_path / "pegasus", guided_tokenizer)},
    ]
    outputs = {cli("generate", guided_run, input=LINES, set=choice).out for choice in choices}
    assert len(outputs) == len(choices)


def test_unfit_guides_are_refused(cli, guided_run, guided_tokenizer, tmp_path):
    def refusal(**settings):
        settings = {**STEERED, **{f"generate.{key}": value for key, value in settings.items()}}
        return cli("generate", guided_run, input=LINES, set=settings, status=2).err

    assert "no class 'posh', only: casual, formal" in refusal(style="posh")
    for labels in (["a"], ["Formal", "casual"]):
        assert "do not fit the classifier's classes: casual, formal" in refusal(labels=labels)
    headless = roberta("ForMaskedLM", tmp_path / "headless", guided_tokenizer)
    assert "has no trained classifier." in refusal(classifier=headless)
    other = roberta("ForSequenceClassification", tmp_path / "other", guided_tokenizer)
    content = json.loads((other / "tokenizer.json").read_bytes())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    assert "another vocabulary" in refusal(classifier=other)


def test_training_starts_from_a_checkpoints_weights_and_time_layer(cli, checkpoint):
    # The first update has a learning rate of 0.
    cli(*RUN, "run", set={**QUICK, "model.pretrained": checkpoint})
    assert_has_the_weights("run", checkpoint)
    (checkpoint / "timestep_layer.pt").unlink()
    assert "no time layer" in cli(*RUN, "plain", set={**QUICK, "model.pretrained": checkpoint}).err
    wrong = cli(*RUN, "wrong", set={"model.pretrained": checkpoint, "model.layers": 3}, status=2)
    assert "--set model.layers=2" in wrong.err


def test_an_imported_checkpoint_stands_alone(cli, checkpoint):
    outcome = cli("import", "paraguide", checkpoint.parent, "--out", "run", set={
        "data.sequence_tokens": 20, "model.noise_levels": 3, "train.precision": "fp32"
    })  # fmt: skip
    assert "does not record" in outcome.err
    assert_has_the_weights("run", checkpoint)
    shutil.rmtree(checkpoint)
    assert cli("generate", "run", input=LINES).out.count("\n") == 4


def test_import_refuses_pickled_code_and_plain_roberta(cli, checkpoint):
    arguments = ("import", "paraguide", checkpoint, "--out", "run")
    for name in ("timestep_layer.pt", "pytorch_model.bin"):
        torch.save({"weight": shutil.rmtree}, checkpoint / name)
        said = cli(*arguments, status=2).err
        assert "could run code" in said
        assert "save its tensors alone" in said
    (checkpoint / "timestep_layer.pt").unlink()
    assert "model.pretrained" in cli(*arguments, status=2).err


def test_an_export_imports_again_and_its_guide_steers_alike(cli, guided_run):
    assert "logits within" in cli("export", guided_run, "--out", "exported").err
    cli("import", TINY, "exported", "--profile", "demo", "--out", "again")
    steered = cli("generate", guided_run, input=LINES, set=STEERED).out
    assert "no guide of its own" in cli("generate", "again", input=LINES, set=STEERED, status=2).err
    settings = {**STEERED, "generate.classifier": "exported/guide"}
    assert cli("generate", "again", input=LINES, set=settings).out == steered


@pytest.mark.slow
def test_an_export_prints_one_line_whatever_else_is_installed(cli, guided_run):
    outcome = cli.process("export", guided_run, "--out", "exported")
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)


def test_the_glue_recipe_makes_a_guide_from_an_export(cli, guided_run, tmp_path):
    pytest.importorskip("rcp_masked_lm")
    (tmp_path / "styles.tsv").write_text("text\tlabel\nyo Jo\tcasual\nDear Jo\tformal\n")
    cli("export", guided_run, "--out", "encoder")
    data = {"data.use": "labelled_text", "data.train": "styles.tsv", "data.sequence_tokens": 20}
    settings = {"model.pretrained": "encoder", "train.precision": "fp32", **data}
    cli("run", "glue", "--profile", "laptop", "--out", "tuned", set=settings)
    cli("export", "tuned", "--out", "guide")
    steered = cli(
        "generate", guided_run, input=LINES, set={**STEERED, "generate.classifier": "guide"}
    )
    assert steered.out != cli("generate", guided_run, input=LINES).out


def test_the_laptop_profile_trains_without_pairs_and_survives_an_export(cli, guided_tokenizer):
    roberta("ForMaskedLM", Path("base"), guided_tokenizer)
    for style, word in (("negative", "hey"), ("positive", "Dear")):
        Path(f"train.{style}.txt").write_text(f"{word} Kim, send the report\n" * 20)
    sizes = {"hidden_size": 32, "ffn_size": 48, "heads": 2, "layers": 2, "max_positions": 80}
    settings = {f"model.{key}": size for key, size in sizes.items()}
    settings |= {"model.pretrained": "./base", "data.vocab_size": ROWS, "train.max_steps": 2}
    settings |= {"data.train": "train.*.txt", "schedule.warmup_steps": 1}
    cli("run", "paraguide", "--profile=laptop", "--out=run", set=settings)
    cli("export", "run", "--out=export")
    cli("import", "paraguide", "export", "--out=again")
    words = Path("run/assets/style_words.json").read_text()
    assert json.loads(words)
    assert Path("again/assets/style_words.json").read_text() == words
    sampler = {"generate.steps": 3, "generate.top_p": 0}
    line = "Dear Kim, send the report\n"
    first, second = (cli("generate", run, input=line, set=sampler).out for run in ("run", "again"))
    assert first == second
