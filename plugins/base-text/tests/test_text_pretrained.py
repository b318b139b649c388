"""Loading a `transformers` model runs nothing that came with it."""

import json
from fractions import Fraction

import pytest
import torch
import transformers

import rcp
from rcp_text.exporting import chosen_format
from rcp_text.pretrained import has_tokenizer, kept_config, load_model

KERNEL = "nobody/no-kernel"


@pytest.fixture
def folder(tmp_path):
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    config.save_pretrained(tmp_path / "model")
    weights = transformers.BertModel(config).bfloat16().state_dict()
    torch.save(weights, tmp_path / "model" / "pytorch_model.bin")
    return tmp_path / "model"


def test_a_model_comes_in_fp32_with_its_report(folder):
    model, report = load_model("AutoModelForMaskedLM", str(folder))
    assert model.dtype == torch.float32
    assert "cls.predictions.bias" in report["missing_keys"]


def test_a_tokenizers_settings_alone_are_no_tokenizer(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    assert not has_tokenizer(str(folder))
    (folder / "vocab.json").write_text("{}")
    assert has_tokenizer(str(folder))
    assert has_tokenizer("owner/name")


def test_a_misspelt_export_format_gets_the_nearest():
    assert chosen_format(None, "first", "second") == "first"
    with pytest.raises(rcp.InputError, match="Did you mean 'safetensors'"):
        chosen_format("safetensor", "first")


def test_a_pickle_that_names_a_class_is_refused_with_advice(folder):
    torch.save({"extra": Fraction(1)}, folder / "pytorch_model.bin")
    with pytest.raises(rcp.InputError, match=r"(?s)Fraction .*could run code.*tensors alone"):
        load_model("AutoModel", str(folder))


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_implementation": KERNEL},
        {"model_type": "clip", "attn_implementation": {"text_config": KERNEL}},
    ],
)
def test_a_kernel_from_the_hub_needs_remote_code(folder, changes, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: ("model", {}))
    file, context = folder / "config.json", rcp.Context(1, tmp_path / "assets", print)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(rcp.InputError, match="downloaded code"):
        load_model("AutoModel", str(folder))
    with pytest.raises(rcp.InputError, match="downloaded code"):
        kept_config(str(folder), context)
    assert not context.assets.exists()
    assert load_model("AutoModel", str(folder), remote_code=True) == ("model", {})
    assert kept_config(str(folder), context, remote_code=True)
