"""The values that the original's own classes gave for a small random model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rcp_block_diffusion import layout, noise
from rcp_block_diffusion.batch import Batch, Noised
from rcp_block_diffusion.components import Autoregressive, Bd3lm, E2d2, Mdlm
from rcp_block_diffusion.generate import BlockSampler
from rcp_block_diffusion.importing import our_name
from rcp_block_diffusion.loss import score
from rcp_block_diffusion.sampler import Sampler
from rcp_torch.ops import Ops

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "block_diffusion"


@pytest.fixture(scope="module")
def case(folder):
    return json.loads((folder / "case.json").read_bytes())


def close(actual, expected):
    actual = actual.detach() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def build(folder, case, kind):
    config = case["config"]
    shape = {
        "hidden_size": config["hidden_size"],
        "ffn_size": config["intermediate_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config["num_key_value_heads"],
        "head_size": config["head_dim"],
        "rope_base": config["rope_theta"],
        "norm_eps": config["rms_norm_eps"],
    }
    layers, size = config["num_encoder_layers"], config["block_size"]
    e2d2 = E2d2(
        **shape,
        encoder_layers=layers,
        decoder_layers=config["num_decoder_layers"],
        block_size=size,
        encoder_mask="original",
    )
    settings = {
        "e2d2": e2d2,
        "leak_free": replace(e2d2, encoder_mask="leak_free"),
        "tied": replace(e2d2, tied=True),
        "tied_shared_kv": replace(e2d2, tied=True, shared_kv=True),
        "bd3lm": Bd3lm(**shape, layers=layers, block_size=size),
        "mdlm": Mdlm(**shape, layers=layers, block_size=size),
        "ar": Autoregressive(**shape, layers=layers),
    }[kind]
    model = settings.assemble(settings, config["vocab_size"], Ops())
    weights = {our_name(name): w for name, w in load_file(folder / "model.safetensors").items()}
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


def noised(case, kind):
    config, ids = case["config"], np.array(case["input_ids"])
    real, context = (np.array(case[name], bool) for name in ("attention_mask", "context_mask"))
    prompts, lengths, mask = context.sum(1), real.sum(1), config["mask_token_id"]
    if kind == "ar":
        # The original's loss is off by one: it skips the first target, and trains on one pad.
        lengths = np.minimum(lengths + 1, config["length"])
        return noise.everything(Batch(ids, prompts + 1, lengths, (), None, 0, mask))
    t = np.array(case["t"])
    t = t[:, :1].repeat(ids.shape[1], 1) if kind == "mdlm" else t.repeat(config["block_size"], 1)
    masked = (np.array(case["noised_ids"]) == mask) & real & ~context
    return Noised(ids, prompts, lengths, masked, t, mask)


@pytest.mark.parametrize(
    "kind", ["e2d2", "leak_free", "tied", "tied_shared_kv", "bd3lm", "mdlm", "ar"]
)
def test_losses_and_gradient_norm(folder, case, kind):
    model, text = build(folder, case, kind), noised(case, kind)
    expected = case["expected"] if kind == "e2d2" else case["variants"][kind]
    targets = text.lengths - text.prompts

    training = score(model.train(), text, targets)[0].sum / len(targets)
    training.backward()
    close(training, expected["train_loss"])
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert float(norm) == pytest.approx(expected["grad_norm"], rel=1e-3)

    evaluation = score(model.eval(), text, targets)[0]
    close(evaluation.sum / len(targets), expected["eval_loss"])
    total, count = evaluation.metrics["nll"]
    close(total / count, expected["nll_per_token"])


def test_each_token_and_each_gradient(folder, case):
    model, text, expected = build(folder, case, "e2d2"), noised(case, "e2d2"), case["expected"]
    assert sum(p.numel() for p in model.parameters()) == case["parameter_count"]
    loss, entropies = score(model, text, text.lengths - text.prompts)
    by_position = np.zeros(text.ids.shape)
    by_position[text.masked] = entropies
    close(by_position, expected["token_ce"])
    close(by_position / text.t, expected["token_nelbo"])

    (loss.sum / len(text.ids)).backward()
    norms = {name: float(p.grad.norm()) for name, p in model.named_parameters()}
    wanted = {our_name(name): norm for name, norm in expected["grad_norms"].items()}
    assert norms == pytest.approx(wanted, rel=1e-3)


def test_logits_and_encoder_output(folder, case):
    model, text, expected = build(folder, case, "e2d2"), noised(case, "e2d2"), case["expected"]
    places = list(zip(*text.masked.nonzero(), strict=True))
    logits = dict(zip(places, model(text) @ model.embedding.weight.T, strict=True))
    for entry in expected["logits"]:
        close(logits[entry["row"], entry["position"]], entry["values"])

    clean = layout.clean_layout(text.prompts, text.lengths, model.block_size, "original")
    embedded = model.embed(text.ids[clean.rows, clean.positions], clean.positions)
    encoded = model.encoder(*embedded, model.attention(clean, clean))
    for entry in expected["encoder_output"]:
        at = (clean.rows == entry["row"]) & (clean.positions == entry["position"])
        close(encoded[at][0], entry["values"])


def test_masks(case):
    text, size, width = noised(case, "e2d2"), case["config"]["block_size"], case["config"]["length"]
    prompts, lengths = text.prompts[:1], text.lengths[:1]
    clean = layout.clean_layout(prompts, lengths, size, "original")
    decoded = layout.noised_layout(clean, 0 * lengths, lengths, size)
    for name, tokens, halves in (("encoder", clean, 1), ("decoder", decoded, 2)):
        grid = np.zeros((width, halves * width), int)
        for row, runs in zip(grid, tokens.spans, strict=False):
            # The original pads the clean half before it joins the noised one.
            for shift, (start, end) in zip((0, width - lengths[0]), runs, strict=False):
                row[start + shift : end + shift] = 1
        assert ["".join(map(str, row)) for row in grid] == case["expected"][f"{name}_mask_row0"]


def test_samples_and_their_every_step(folder, case):
    mask, eos = case["config"]["mask_token_id"], case["config"]["eos_token_id"]
    assert case["samples"]
    for sample in case["samples"]:
        given, prompt = sample["settings"], sample["prompt_ids"]
        boost, size = given["length_penalty"] or {"start": 0, "factor": 1}, given["block_size"]
        settings = BlockSampler(
            max_tokens=given["max_new_tokens"],
            block_size=size,
            steps=given["num_steps"],
            ranking=given["ranking"],
            threshold=given["confidence_threshold"],
            aligned=given["align_to_blocks"],
            repetition_penalty=given["repetition_penalty"],
            eos_boost=boost["factor"],
            eos_boost_after=boost["start"],
        )
        # Our sampler stops at an EOS anywhere in a block, and the original only at its end.
        late = any(token == eos for token in sample["new_ids"][:-size])
        stops = frozenset([eos] if given["stop_on_eos"] else [])
        sampler = Sampler(build(folder, case, sample["model"]).eval(), settings, mask, eos, stops)
        steps = []
        with torch.no_grad():
            (new,) = sampler.sample([prompt], [0], steps.extend)
        trace = [(prompt + step)[-size:] for step in steps]
        ends = (len(new), len(trace)) if late and stops else (None, None)
        assert new == sample["new_ids"][: ends[0]], sample["name"]
        assert trace == sample["trace"][: ends[1]], sample["name"]


def test_import_takes_the_sizes_from_the_tensors(cli, folder, case):
    said = cli("import", "e2d2_cnn", folder / "model.safetensors", "--out", "run").err
    assert f"{case['parameter_count']:,} parameters" in said
