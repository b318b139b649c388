"""What the models may see, what noise they get, and that the sampler computes the same model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rcp_block_diffusion import layout, noise
from rcp_block_diffusion.batch import Batch, Noised, padded
from rcp_block_diffusion.components import Autoregressive, Bd3lm, E2d2, Mdlm
from rcp_block_diffusion.decoding import reader_for
from rcp_block_diffusion.generate import BlockSampler
from rcp_block_diffusion.loss import Denoising
from rcp_block_diffusion.sampler import Sampler
from rcp_torch.ops import Ops

EOS, MASK, VOCABULARY, SIZE = 0, 1, 30, 4
SHAPE = {"hidden_size": 16, "ffn_size": 24, "heads": 4, "kv_heads": 2, "head_size": 8}
E2D2 = E2d2(**SHAPE, encoder_layers=3, decoder_layers=2, block_size=SIZE)
MODELS = {
    "untied": E2D2,
    "tied": replace(E2D2, tied=True),
    "shared_kv": replace(E2D2, tied=True, shared_kv=True),
    "causal_encoder": replace(E2D2, encoder_mask="causal"),
    "bd3lm": Bd3lm(**SHAPE, layers=2, block_size=SIZE),
    "mdlm": Mdlm(**SHAPE, layers=2, block_size=SIZE),
    "autoregressive": Autoregressive(**SHAPE, layers=2),
}
every_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)


def build(settings):
    """With weights large enough for every visible token to matter."""
    torch.manual_seed(0)
    model = settings.assemble(settings, VOCABULARY, Ops())
    for parameter in model.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def words(length, seed):
    return np.random.default_rng(seed).integers(2, VOCABULARY, length).tolist()


def batch_of(shapes, seeds):
    """`shapes` holds each row's prompt length and total length."""
    ids, lengths = padded([words(n, seed) for (_, n), seed in zip(shapes, seeds, strict=True)], EOS)
    edges = np.arange(len(shapes) + 1) / len(shapes)
    strata = np.stack([edges[:-1], edges[1:]], 1)
    return Batch(ids, np.array(shapes)[:, 0], lengths, seeds, strata, EOS, MASK)


def masked_from(ids, prompt, start):
    ids = np.array([ids])
    masked = np.arange(ids.shape[1])[None] >= start
    return Noised(ids, np.array([prompt]), np.array([ids.shape[1]]), masked, 1.0 * masked, MASK)


@torch.no_grad()
def leaks(model):
    """The places whose prediction moves when their own clean token does."""
    found = []
    for prompt in range(SIZE, 2 * SIZE):
        text = masked_from(words(14, prompt), prompt, prompt)
        before = model(text)
        for position in range(prompt, 14):
            ids = text.ids.copy()
            ids[0, position] = 2 + (ids[0, position] - 1) % (VOCABULARY - 2)
            after = model(replace(text, ids=ids))
            if not after[position - prompt].equal(before[position - prompt]):
                found.append((prompt, position))
    return found


@every_model
def test_no_target_reaches_its_own_prediction(settings):
    assert leaks(build(settings)) == []


def test_the_original_mask_leaks_the_targets_in_the_prompts_last_block():
    mixed = [(p, place) for p in range(SIZE + 1, 2 * SIZE) for place in range(p, 2 * SIZE)]
    assert leaks(build(replace(E2D2, encoder_mask="original"))) == mixed


def test_no_work_goes_to_prompt_blocks_padding_or_the_last_clean_block():
    clean, noised = layout.needed(np.array([9, 2]), np.array([18, 3]), SIZE, "leak_free")
    assert clean.counts.tolist() == [16, 2]
    assert noised.positions.tolist() == [*range(8, 18), *range(3)]


@every_model
@pytest.mark.parametrize("fill", [False, True])
def test_loss_and_gradient_do_not_depend_on_how_rows_are_grouped(settings, fill):
    model, loss = build(settings).train(), Denoising(fill_last_block=fill)
    shapes, seeds = [(2, 3), (9, 22), (4, 12), (7, 8), (1, 17)], [5, 6, 7, 8, 9]

    def measure(groups):
        model.zero_grad()
        total = sum(loss.loss(model, batch_of(shapes[g], seeds[g])).sum for g in groups)
        total.backward()
        return [total.detach(), *(parameter.grad for parameter in model.parameters())]

    alone = measure([slice(row, row + 1) for row in range(5)])
    torch.testing.assert_close(measure([slice(5)]), alone, rtol=1e-4, atol=1e-4)


def test_a_batch_with_nothing_masked_still_reaches_every_parameter():
    model, loss = build(E2D2).train(), Denoising()
    batches = (batch_of([(3, 4)], [seed]) for seed in range(99))
    total = loss.loss(
        model, next(b for b in batches if not model.corrupt(b, loss).masked.any())
    ).sum
    total.backward()
    assert total == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("settings", [MODELS["untied"], MODELS["mdlm"]], ids=["blocks", "mdlm"])
def test_the_bound_of_a_uniform_model_is_its_entropy(settings):
    model = build(settings)
    torch.nn.init.zeros_(model.embedding.weight)
    with torch.no_grad():
        batch = batch_of([(4, 32)] * 1600, range(1600))
        total, count = Denoising().loss(model, batch).metrics["nll"]
        assert Denoising(min_noise=0.5).loss(model, batch).metrics["nll"] == (total, count)
    assert float(total / count) == pytest.approx(np.log(VOCABULARY - 1), rel=0.04)


def test_training_masks_something_in_every_block_of_targets_and_nothing_else():
    batch = batch_of([(6, 20)] * 500, range(500))
    training, evaluation = (noise.by_block(batch, SIZE, Denoising(), m) for m in (True, False))
    assert not training.masked[:, :6].any()
    assert not training.masked[:, 20:].any()
    assert training.masked[:, 8:16].reshape(-1, SIZE).any(1).all()
    # Without that rule, a block has 0 to SIZE masks with equal chances.
    counts = evaluation.masked[:, 8:16].reshape(-1, SIZE).sum(1)
    assert np.bincount(counts) / len(counts) == pytest.approx([0.2] * 5, abs=0.04)
    assert (training.masked >= evaluation.masked).all()


def test_filling_the_last_block_trains_on_eos_up_to_its_end():
    text = noise.by_block(
        batch_of([(2, 9)] * 50, range(50)), SIZE, Denoising(0.9, False, True), True
    )
    assert (text.lengths == 12).all()
    assert (text.ids[:, 9:] == EOS).all()
    assert text.masked[:, 9:].any(0).all()


def test_antithetic_noise_gives_each_row_its_own_share_in_training_only():
    batch, settings = batch_of([(2, 12)] * 10, range(10)), Denoising(1e-9, antithetic=True)
    for training in (True, False):
        shares = (noise.by_block(batch, SIZE, settings, training).t * 10).astype(int)
        assert (shares == np.arange(10)[:, None]).all() == training


@every_model
@torch.no_grad()
def test_cached_decoding_computes_what_training_does(settings):
    model, prompts = build(settings), [words(4, 1), words(12, 2), words(8, 3)]
    size = model.block_size
    reader = reader_for(model, prompts, 3 * size)
    blocks = [[words(size, 10 * row + n) for row in range(3)] for n in range(2)]
    for block in blocks:
        reader.denoise(torch.full((3, size), MASK))
        reader.append(torch.tensor(block))
    reader.keep(np.array([0, 1]))
    for row, hidden in enumerate(reader.denoise(torch.full((2, size), MASK))):
        ids = prompts[row] + blocks[0][row] + blocks[1][row]
        expected = model(masked_from(ids + words(size, 0), len(prompts[row]), len(ids)))
        torch.testing.assert_close(hidden, expected, rtol=1e-4, atol=1e-4)


@every_model
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "eos_boost": 1.1, "eos_boost_after": 4},
        {"temperature": 1.0, "aligned": True, "steps": 2, "ranking": "margin"},
        {"threshold": 0.2},
    ],
    ids=["penalties", "drawn", "threshold"],
)
def test_a_text_does_not_depend_on_its_batch(settings, options):
    sampler = Sampler(
        build(settings), BlockSampler(16, **options), MASK, EOS, frozenset({EOS, 2, 3})
    )
    prompts = [words(length, length) for length in (2, 9, 4, 7, 13)]
    together = sampler.sample(prompts, range(5))
    assert together == [sampler.sample([p], [seed])[0] for seed, p in enumerate(prompts)]


@pytest.mark.parametrize("fp32", [True, False])
def test_sampling_leaves_mixed_precision_unless_told_otherwise(fp32):
    model, types = build(E2D2), set()
    model.encoder.layers[0].mlp.register_forward_hook(lambda _, __, out: types.add(out.dtype))
    sampler = Sampler(model, BlockSampler(8, fp32=fp32), MASK, EOS, frozenset())
    with torch.autocast("cpu", torch.bfloat16):
        texts = sampler.sample([words(3, 0), words(6, 1)], [0, 1])
    assert types == {torch.float32 if fp32 else torch.bfloat16}
    assert np.array(texts).shape == (2, 8)


def test_an_eos_in_the_prompts_last_block_does_not_end_the_text():
    settings = BlockSampler(12, aligned=True)
    sampler = Sampler(build(MODELS["bd3lm"]), settings, MASK, EOS, frozenset({EOS}))
    (new,) = sampler.sample([[EOS, 5, 6, 7, 8, EOS]], [0])
    assert EOS not in new[:2]
    assert len(new) > 2
    assert MASK not in new


def test_the_papers_eos_boost_ends_every_text_at_88_tokens():
    settings = BlockSampler(block_size=8, eos_boost=1.1, eos_boost_after=80)
    (new,) = Sampler(build(E2D2), settings, MASK, 29, frozenset()).sample([words(5, 0)], [0])
    assert new[88:] == [29] * (256 - 88)
    assert set(new[80:88]) != {29}


def test_draws_follow_the_models_probabilities():
    model, prompt = build(E2D2), words(4, 0)
    sampler = Sampler(model, BlockSampler(SIZE, steps=1, temperature=1.0), MASK, EOS, frozenset())
    drawn = np.array(sampler.sample([prompt] * 2000, range(2000)))[:, 0]
    with torch.no_grad():
        logits = model(masked_from(prompt + words(SIZE, 0), 4, 4))[0] @ model.embedding.weight.T
    logits[MASK] = -torch.inf
    shares = np.bincount(drawn, minlength=VOCABULARY) / 2000
    assert shares == pytest.approx(logits.softmax(0).numpy(), abs=0.03)
