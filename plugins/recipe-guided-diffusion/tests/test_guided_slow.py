"""The whole demo, the paper's size, and real models from the Hub."""

import json
import math
import shutil
from pathlib import Path

import pytest

from harness import losses, result
from rcp_guided_diffusion import demo

PAIRS = {"data.train": "demo://messages:test", "train.max_steps": 1, "train.log_every": 1}


def require(*names):
    from huggingface_hub import hf_hub_download

    for name in names:
        try:
            hf_hub_download(name, "config.json")
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


@pytest.mark.slow
def test_the_demo_rewrites_unseen_messages_in_the_style_asked_for(cli):
    cli("run", "paraguide", "--profile", "demo", "--out", "run", set={"data.test": "none"})
    plain, *wordings = zip(*demo.messages("test")[:40], strict=True)
    assert not set(plain) & {message[0] for message in demo.messages("train")}

    def right(expected, **settings):
        settings = {f"generate.{key}": value for key, value in settings.items()}
        outputs = cli("generate", "run", input="\n".join(plain), set=settings).out.splitlines()
        return sum(a == b for a, b in zip(outputs, expected, strict=True)) / len(plain)

    for style, expected in zip(demo.STYLES, wordings, strict=True):
        assert right(expected, style=style) >= 0.7


@pytest.mark.exhaustive
def test_the_full_size_model_takes_an_update(cli):
    require("FacebookAI/roberta-large")
    settings = {**PAIRS, "model.pretrained": "none", "data.tokenizer": "FacebookAI/roberta-large"}
    settings |= {"data.batch_size": 2, "schedule.warmup_steps": 0, "train.max_steps": 2}
    try:
        cli.process("run", "paraguide", "--profile", "paper", "--out", "run", set=settings)
    finally:
        shutil.rmtree("run/checkpoints", ignore_errors=True)
    assert result("run")["parameters"] == 355_414_105
    assert result("run")["skipped_steps"] == 0
    assert losses("run")[1] < losses("run")[0]


@pytest.mark.slow
def test_a_roberta_from_the_hub_is_trained_exported_and_steered(cli):
    name = "distilbert/distilroberta-base"
    require(name)
    settings = {**PAIRS, "model.pretrained": name, "data.batch_size": 2, "data.sequence_tokens": 18}
    settings |= {"model.hidden_size": 768, "model.ffn_size": 3072}
    settings |= {"model.heads": 12, "model.layers": 6}
    try:
        outcome = cli("run", "paraguide", "--profile", "paper", "--out", "run", set=settings)
        assert "no time layer" in outcome.err
        assert math.isfinite(losses("run")[0])
        Path("jo.txt").write_text("hey, shoot me that draft\n")
        steering = {"generate.examples": "jo.txt", "generate.encoder": name, "generate.steps": 2}
        assert cli("generate", "run", input="Send it.", set=steering).out.count("\n") == 1
        assert "logits within" in cli("export", "run", "--out", "exported").err
    finally:
        for folder in ("run", "exported"):
            shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.slow
def test_flan_t5_paraphrases(cli):
    require("google/flan-t5-small")
    Path("texts.txt").write_text("Please send me the budget report by Monday.\n")
    options = ["--model", "google/flan-t5-small", "--prompt", "Paraphrase: {}", "--temperature", 0]
    cli("paraphrase", "texts.txt", "--out", "pairs.jsonl", *options)
    assert "budget" in json.loads(Path("pairs.jsonl").read_bytes())["paraphrase"]
