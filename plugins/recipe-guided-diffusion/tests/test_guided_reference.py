"""The model, loss, guidance, sampler and optimizer against the values of the authors' code."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import RobertaConfig, RobertaForSequenceClassification

import rcp
from rcp._recipe.source import Source
from rcp_guided_diffusion.components import ParaGuide
from rcp_guided_diffusion.generate import GuidedDiffusion
from rcp_guided_diffusion.guides import ClassifierGuide, ExampleGuide
from rcp_guided_diffusion.loss import EmbeddingDiffusion
from rcp_guided_diffusion.noise import signal_share
from rcp_guided_diffusion.sampler import denoise, nucleus_sample, strength_at
from rcp_guided_diffusion.weights import pretrained_model
from rcp_torch.ops import Ops

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "guided_diffusion"


@pytest.fixture(scope="module")
def case(folder):
    return json.loads((folder / "case.json").read_bytes())


@pytest.fixture(scope="module")
def denoiser(folder, case, tmp_path_factory):
    """Loads the weights from a folder in the authors' layout."""
    checkpoint = tmp_path_factory.mktemp("best_checkpoint")
    weights = load_file(folder / "model.safetensors")
    time = {f"module.{key}": weights.pop(f"timestep_layer.{key}") for key in ("weight", "bias")}
    torch.save(time, checkpoint / "timestep_layer.pt")
    torch.save(weights, checkpoint / "pytorch_model.bin")
    RobertaConfig(**case["config"]).save_pretrained(checkpoint)

    def load(schedule="sqrt"):
        settings = ParaGuide(
            dropout=case["config"]["hidden_dropout_prob"],
            attention_dropout=case["config"]["attention_probs_dropout_prob"],
            noise_schedule=schedule,
            noise_levels=case["config"]["total_t"],
        )
        return pretrained_model(settings, str(checkpoint), Ops(), pytest.fail)

    return load


@pytest.fixture(scope="module")
def steering(folder, case):
    given = case["guidance"]
    model = RobertaForSequenceClassification(RobertaConfig(**given["config"])).eval()
    model.load_state_dict(load_file(folder / "guide.safetensors"))
    size, names = given["config"]["vocab_size"], [*map(str, range(model.config.num_labels))]
    style = str(given["label"])
    guides = {
        "classifier": ClassifierGuide(model, size, names),
        "style": ExampleGuide(model, size, {style: [ids[1:-1] for ids in given["exemplars"]]}),
    }

    def for_rows(kind, rows):
        if kind == "none":
            return None
        return guides[kind], torch.stack([guides[kind].goal(style)] * rows)

    return for_rows


def close(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=1e-4)


def mean_loss(model, case, noise_scale=1.0):
    ids, t, noise = (torch.tensor(case["inputs"][key]) for key in ("input_ids", "t", "noise"))
    source, target = ids.chunk(2, dim=1)
    loss = EmbeddingDiffusion(noise_scale)
    count = loss.loss_count(SimpleNamespace(target=target))
    return loss.denoising(model, source, target, t, noise).sum / count


def test_parameter_count(denoiser, case):
    assert sum(p.numel() for p in denoiser().parameters()) == case["parameter_count"]


def test_loss_logits_and_gradients(denoiser, case):
    for expected in case["expected"].values():
        model, hidden = denoiser(expected["schedule"]), []
        model.register_forward_hook(lambda _, __, output, seen=hidden: seen.append(output))
        loss = mean_loss(model, case, expected["noise_scale"])
        loss.backward()
        close(loss, expected["loss"])
        close((hidden[0] @ model.words.T + model.lm_head.bias)[..., :8], expected["logits_first8"])
        norms = {name: float(p.grad.norm()) for name, p in model.named_parameters()}
        total = sum(norm**2 for norm in norms.values()) ** 0.5
        assert total == pytest.approx(expected["grad_norm"], rel=1e-4)
        some = {name: norms[name] for name in expected["grad_norms"]}
        assert some == pytest.approx(expected["grad_norms"], rel=1e-4)
        pad_row = model.words.grad[case["config"]["pad_token_id"]].norm()
        assert float(pad_row) == pytest.approx(expected["pad_row_grad_norm"], rel=1e-4)


def test_noise_schedules(case):
    for given in case["schedules"]:
        for key, back in (("alpha_bar", 0), ("alpha_bar_prev", 1)):
            level = (torch.tensor(given["t"]) - back) / given["total_t"]
            close(signal_share(given["schedule"], level), given[key])


def test_top_p_draws_exactly_the_kept_tokens(case):
    uniform = torch.arange(2000) / 2000
    for given in case["top_p"]["cases"]:
        for logits, kept in zip(case["top_p"]["logits"], given["kept"], strict=True):
            drawn = nucleus_sample(torch.tensor(logits).expand(2000, -1), given["p"], uniform)
            assert drawn.unique().tolist() == kept


def test_guidance(case, steering):
    given = case["guidance"]
    logits = torch.tensor(given["logits"])
    for expected in given["cases"]:
        guide, goals = steering(expected["kind"], len(logits))
        with torch.no_grad():
            steered = guide.steer(
                logits, goals, expected["strength"], given["temperature"], given["drift_steps"]
            )
        close((steered - logits)[..., :8], expected["delta_first8"])
        assert float((steered - logits).norm()) == pytest.approx(expected["delta_norm"], rel=1e-4)


def test_strength_schedule(case):
    given = case["guidance"]["strength_schedule"]
    found = [strength_at(t, given["total_t"], given["strength"]) for t in given["t"]]
    assert found == pytest.approx(given["value"], abs=1e-4)


@torch.no_grad()
def test_samples(denoiser, case, steering):
    given, guidance = case["sampler"], case["guidance"]
    context = torch.tensor(given["context_ids"])
    for expected in given["cases"]:
        stored = iter(torch.tensor(given["noise"]))
        draws = SimpleNamespace(
            normal=lambda *_, stored=stored: next(stored),
            uniform=lambda count: torch.rand(len(context), count),
        )
        settings = GuidedDiffusion(
            strength=expected["strength"],
            guide_temperature=guidance["temperature"],
            guide_steps=guidance["drift_steps"],
            top_p=given["top_p"],
            steps=given["total_t"],
        )
        model, guide = denoiser(expected["schedule"]), steering(expected["kind"], len(context))
        steps = list(denoise(model, context, draws, settings, guide))
        assert [ids.tolist() for ids, _ in steps] == expected["tokens_per_step"]
        close(steps[-1][1][..., :8], expected["last_logits_first8"])


def test_updates_with_the_recipes_own_optimizer_and_schedule(denoiser, case):
    given, stage = case["training"], Source("paraguide", []).resolve("paper").stages[0]
    peak, model = given["learning_rate"], denoiser().train()
    settings = replace(stage["optimizer"].settings, lr=peak, weight_decay=given["weight_decay"])
    optimizer = settings.build_optimizer(dict(model.named_parameters()))
    schedule = replace(stage["schedule"].settings, warmup_steps=given["num_warmup_steps"])
    for step, (lr, expected) in enumerate(zip(given["lr"], given["loss"], strict=True)):
        factor = schedule.schedule(rcp.Progress(step, given["max_train_steps"], 0, None, peak))
        assert peak * factor == pytest.approx(lr)
        for group in optimizer.param_groups:
            group["lr"] = peak * factor
        loss = mean_loss(model, case)
        close(loss, expected)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
