"""`rcp paraphrase`."""

import json
from pathlib import Path

import pytest
from guided_models import TINY, pegasus

from harness import result
from rcp_guided_diffusion.paraphraser import Paraphraser

TEXTS = [f"Ann, send me {count} {'the ' * count}report." for count in range(5)]


@pytest.fixture
def command(cli, guided_tokenizer, tmp_path):
    records = [{"body": text, "author": "ann"} for text in [" ", *TEXTS, "long " * 40]]
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    model = pegasus(tmp_path / "pegasus", guided_tokenizer)
    options = ["--field", "body", "--keep", "author", "--batch-size", 2, "--max-tokens", 20]
    return "paraphrase", "texts.jsonl", "--model", model, *options


def test_the_pairs_are_training_data(cli, command):
    outcome = cli(*command, "--out", "pairs.jsonl")
    assert "Wrote 5 pairs to pairs.jsonl; skipped 1 empty; skipped 1 over 20 tokens" in outcome.err
    records = [json.loads(line) for line in Path("pairs.jsonl").read_bytes().splitlines()]
    assert [(r["text"], r["author"]) for r in records] == [(text, "ann") for text in TEXTS]
    assert len({record["paraphrase"] for record in records}) == 5
    settings = {"data.train": "pairs.jsonl", "data.valid": "none", "data.styles": []}
    settings |= {"model.guide_layers": 0, "data.sequence_tokens": 100, "model.max_positions": 202}
    cli("run", TINY, "--profile", "demo", "--out", "run", set={**settings, "train.max_steps": 1})
    assert result("run")["data"]["train"]["examples"] == 5
    assert "already exists" in cli(*command, "--out", "pairs.jsonl", status=2).err


def test_an_interrupted_command_goes_on_to_the_same_file(cli, command, monkeypatch):
    cli(*command, "--out", "whole.jsonl")
    calls, real = [], Paraphraser.__call__

    def failing_once(self, texts, seed):
        calls.append(texts)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")
        return real(self, texts, seed)

    monkeypatch.setattr(Paraphraser, "__call__", failing_once)
    assert "No space left" in cli(*command, "--out", "broken.jsonl", status=1).err
    (partial,) = Path().glob("broken.jsonl.*.partial")
    partial.write_bytes(partial.read_bytes() + b'{"paraphrase": "x"}\n{"paraphrase": "cut o')
    cli(*command, "--out", "broken.jsonl")
    assert calls == [TEXTS[:2], TEXTS[2:4], TEXTS[2:4], TEXTS[4:]]
    assert Path("broken.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert [path.name for path in Path().glob("broken*")] == ["broken.jsonl"]
