"""The forms in which the original saves its weights."""

import json
from pathlib import Path

import pytest
import torch

from harness import tensors
from rcp_masked_lm.importing import convert_weights

CONFIG = {"num_attention_heads": 2, "encoder_ln_mode": "pre-ln", "sparse_mask_prediction": True}
LAYER = "bert.encoder.layer.0"
MATRICES = [
    *(f"{LAYER}.attention.self.{part}" for part in ("query", "key", "value")),
    *(f"{LAYER}.{part}" for part in ("attention.output.dense", "output.dense")),
    *(f"{LAYER}.intermediate.dense_act", "bert.pooler.dense_act"),
    "cls.predictions.transform.dense_act",
]
NORMS = [
    *(f"{LAYER}.{place}AttentionLayerNorm" for place in ("Pre", "Post")),
    *("bert.encoder.FinalLayerNorm", "cls.predictions.transform.LayerNorm"),
]


@pytest.fixture
def original():
    shapes = {f"{name}.weight": (8, 8) for name in MATRICES}
    shapes |= {f"{name}.weight": (8,) for name in NORMS}
    shapes |= {f"{name}.bias": (8,) for name in MATRICES + NORMS}
    for table, rows in (("word", 16), ("position", 12), ("token_type", 2)):
        shapes[f"bert.embeddings.{table}_embeddings.weight"] = (rows, 8)
    shapes["cls.predictions.bias"] = (16,)
    weights = {name: torch.randn(shape).half() for name, shape in shapes.items()}
    weights["cls.predictions.decoder.weight"] = weights["bert.embeddings.word_embeddings.weight"]
    return weights


@pytest.fixture
def imported(cli):
    def convert(content, status=0, name="pytorch_model.bin", config=CONFIG):
        Path("original").mkdir()
        torch.save(content, f"original/{name}")
        Path("original/config.json").write_text(json.dumps(config))
        words = ("import", "extreme_bert", "original", "--profile=demo", "--out=run")
        return cli(*words, set={"kernels.use": "plain"}, status=status).err

    return convert


def as_stored(weights):
    return {name: t.float().numpy().tobytes() for name, t in convert_weights(weights).items()}


def test_deepspeeds_state_with_unfused_names_gives_the_same_weights(original, imported, cli):
    unfused = {name.replace("dense_act", "dense_act.dense"): t for name, t in original.items()}
    imported({"module": unfused, "global_steps": 7}, name="mp_rank_00_model_states.pt")
    assert tensors("run") == as_stored(original)
    assert "Set data.tokenizer" in cli("generate", "run", input="a [MASK]", status=2).err


def test_an_encoder_alone_gets_a_head_and_a_warning(original, imported):
    encoder = {n.removeprefix("bert."): t for n, t in original.items() if n.startswith("bert.")}
    assert "no masked-token head" in imported(encoder)
    assert as_stored(encoder).items() < tensors("run").items()


@pytest.mark.parametrize(
    ("extra", "config", "cause"),
    [
        ({}, {"hidden_act": "swish"}, "hidden_act is 'swish'"),
        ({"cls.predictions.decoder.weight": torch.ones(16, 8)}, {}, "differs from the embedding"),
        ({f"{LAYER}.attention.output.LayerNorm.weight": torch.ones(8)}, {}, "a stock BERT"),
        ({"classifier.weight": torch.ones(2, 8)}, {}, "also has classifier.weight"),
        ({"saved_at": Path("a")}, {}, "could run code"),
        ({"saved_at": Path("a")}, {}, "save its tensors alone"),
    ],
)
def test_another_network_is_refused(extra, config, cause, original, imported):
    assert cause in imported(original | extra, status=2, config=CONFIG | config)
    assert not Path("run").exists()
