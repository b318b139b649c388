"""Properties of the noise, the denoiser, guidance and the draw."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcp_guided_diffusion import PAD
from rcp_guided_diffusion.components import ParaGuide, TransformersAdamW
from rcp_guided_diffusion.guides import ClassifierGuide, ExampleGuide
from rcp_guided_diffusion.loss import EmbeddingDiffusion
from rcp_guided_diffusion.model import Denoiser, blank_guide, blank_roberta, initialise
from rcp_guided_diffusion.noise import Draws
from rcp_guided_diffusion.sampler import nucleus_sample
from rcp_guided_diffusion.splits import Batch
from rcp_torch.ops import Ops

VOCABULARY, TOKENS, WIDTH = 40, 7, 32
SIZES = {"hidden_size": WIDTH, "ffn_size": 48, "heads": 2, "layers": 2, "guide_layers": 1}


def denoiser(**changes):
    torch.manual_seed(0)
    settings = ParaGuide(**SIZES, **changes)
    model = Denoiser(settings, blank_roberta(settings, VOCABULARY), Ops())
    initialise(model, TOKENS)
    return model.eval()


def ids(rows):
    return torch.randint(3, VOCABULARY, (rows, TOKENS))


@given(st.integers(0, 2**63 - 1))
def test_the_stream_is_splitmix64(seed):
    def output(number):
        word = (seed + number * 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    draws = Draws(torch.tensor([seed]))
    found = [word % 2**64 for count in (2, 3) for word in draws.words(count)[0].tolist()]
    assert found == [output(number) for number in range(1, 6)]


def test_noise_is_standard_normal_and_levels_cover_one_to_t():
    draws = Draws(torch.arange(20_000))
    counts = draws.integers(5).bincount()
    assert counts[0] == 0
    assert len(counts) == 6
    assert (counts[1:] - 4000).abs().max() < 250
    noise = draws.normal(3, 3).flatten(1)
    torch.testing.assert_close(noise.T.cov(), torch.eye(9), atol=0.04, rtol=0)
    quantiles = torch.special.ndtr(noise.flatten().sort().values)
    assert (quantiles - torch.linspace(0, 1, noise.numel())).abs().max() < 0.005


def test_an_examples_noise_does_not_depend_on_its_batch():
    seeds = torch.tensor([5, 2**62 + 1, 77])
    together = Draws(seeds).normal(TOKENS, 33)
    assert torch.equal(
        together, torch.cat([Draws(seed[None]).normal(TOKENS, 33) for seed in seeds])
    )
    assert not torch.equal(together[0], together[2])


@pytest.mark.parametrize("schedule", ["sqrt", "cosine"])
def test_at_the_last_level_no_target_token_reaches_a_prediction(schedule):
    model, seen = denoiser(noise_schedule=schedule), []
    model.register_forward_hook(lambda _, __, output: seen.append(output))
    source, noise = ids(2), torch.randn(2, TOKENS, WIDTH)
    for t in (200, 200, 100, 100):
        EmbeddingDiffusion().denoising(model, source, ids(2), torch.tensor([t, t]), noise)
    torch.testing.assert_close(seen[0], seen[1])
    assert (seen[2] - seen[3]).abs().max() > 1e-3


def test_training_a_guide_changes_neither_the_denoisers_loss_nor_its_gradient():
    model, outcomes = denoiser(), []
    batch = Batch(ids(3), ids(3), torch.tensor([0, -1, 1]), torch.arange(3))
    for guide in (None, blank_guide(model.settings, VOCABULARY, TOKENS, ("a", "b"))):
        model.guide = guide
        model.zero_grad()
        loss = EmbeddingDiffusion().loss(model, batch)
        loss.sum.backward()
        outcomes.append((loss.sum.item(), model.words.grad.tolist()))
    assert outcomes[0] == outcomes[1]
    assert loss.metrics["guide_accuracy"][1] == 2
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["classifier", "examples"])
def test_guidance_is_each_rows_own_gradient_step(kind):
    torch.manual_seed(0)
    model = blank_guide(ParaGuide(**SIZES), VOCABULARY, TOKENS, ("a", "b")).double().eval()
    guide = ClassifierGuide(model, VOCABULARY, ["a", "b"])
    if kind == "examples":
        guide = ExampleGuide(model, VOCABULARY, {"a": [[5, 6], [7]], "b": [[8, 9, 10]]})
    logits = 3 * torch.randn(2, TOKENS, VOCABULARY, dtype=torch.float64)
    logits[0, -2:, PAD] = 20
    with torch.no_grad():
        goals = torch.stack([guide.goal("a"), guide.goal("b")])
        steered = guide.steer(logits, goals, 500, 3, 1)
    for row in (slice(0, 1), slice(1, 2)):
        alone = logits[row].clone().requires_grad_()
        vectors = (alone / 3).softmax(-1) @ guide.words
        guide.losses(vectors, alone.argmax(-1) != PAD, goals[row]).backward()
        assert alone.grad.abs().max() > 1e-6
        torch.testing.assert_close(steered[row], logits[row] - 500 * alone.grad)


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.8, 1.0])
@pytest.mark.parametrize("sharpness", [0.3, 2.0, 8.0])
def test_the_draw_has_the_distribution_of_a_full_sort(top_p, sharpness):
    torch.manual_seed(1)
    logits, draws = sharpness * torch.randn(150), 4000
    sorted_mass, order = logits.softmax(-1).sort(descending=True)
    kept = (sorted_mass.cumsum(0) - sorted_mass < top_p) | (torch.arange(150) == 0)
    expected = torch.zeros(150).index_put((order,), sorted_mass * kept / sorted_mass[kept].sum())
    drawn = nucleus_sample(logits.expand(draws, -1), top_p, torch.arange(draws) / draws)
    found = drawn.bincount(minlength=150) / draws
    torch.testing.assert_close(found, expected, atol=1.5 / draws, rtol=0)


def test_the_optimizer_adds_eps_before_correcting_and_decays_afterwards():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(4, 3))
    optimizer = TransformersAdamW(0.1, 0.5, eps=0.01).build_optimizer({"weight": weight})
    expected, m, v = weight.detach().clone(), 0, 0
    for n in range(1, 5):
        weight.grad = torch.randn(4, 3)
        m, v = 0.9 * m + 0.1 * weight.grad, 0.999 * v + 0.001 * weight.grad**2
        expected -= 0.1 * (1 - 0.999**n) ** 0.5 / (1 - 0.9**n) * m / (v.sqrt() + 0.01)
        expected *= 1 - 0.1 * 0.5
        optimizer.step()
        torch.testing.assert_close(weight.detach(), expected)
