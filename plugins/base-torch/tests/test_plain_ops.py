"""The plain ops against their definitions, and packing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rcp_torch.ops import Ops
from rcp_torch.packing import Packing

OPS = Ops()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def same(got, wanted, inputs):
    slope = torch.randn_like(wanted)
    assert_close(*([y, *torch.autograd.grad(y, inputs, slope)] for y in (got, wanted)))


@pytest.mark.parametrize("lengths", [[3, 1, 5], [2, 2], [4]])
def test_padding_and_unpadding_are_inverse(lengths):
    packing, x = Packing.of(lengths), torch.randn(sum(lengths), 2)
    assert_close(packing.pad(x), torch.nn.utils.rnn.pad_sequence(x.split(lengths), True))
    assert_close(packing.unpad(packing.pad(x)), x)
    assert packing.positions.tolist() == [i for length in lengths for i in range(length)]


def masked_attention(query, key, value, queries, keys, visible):
    """`visible` is `[query tokens, key tokens]`, before other sequences are hidden."""
    own = (queries.slots // queries.longest)[:, None] == keys.slots // keys.longest
    served = torch.arange(query.shape[1]) * key.shape[1] // query.shape[1]
    scores = torch.einsum("qhd,khd->hqk", query, key[:, served]) / math.sqrt(query.shape[2])
    weights = scores.masked_fill(~(own & visible), -math.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value[:, served])


@pytest.mark.parametrize("rate", [0.0, 1e-9])
@pytest.mark.parametrize(("key_lengths", "causal"), [([3, 1, 5], True), ([2, 6, 1], False)])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_attention(key_heads, key_lengths, causal, rate):
    queries, keys = Packing.of([3, 1, 5]), Packing.of(key_lengths)
    inputs = leaves((9, 4, 6), (9, key_heads, 6), (9, key_heads, 6))
    visible = (keys.positions <= queries.positions[:, None]) | (not causal)
    wanted = masked_attention(*inputs, queries, keys, visible)
    same(OPS.attention(*inputs, queries, keys, causal, rate), wanted, inputs)


def test_span_attention():
    queries, keys = Packing.of([1, 3]), Packing.of([2, 6])
    spans = torch.tensor([[[1, 2], [0, 0]], [[0, 2], [4, 6]], [[3, 3], [5, 6]], [[0, 4], [2, 5]]])
    seen = ["01000000", "00110011", "00000001", "00111110"]
    visible = torch.tensor([[mark == "1" for mark in row] for row in seen])
    inputs = leaves((4, 4, 6), (8, 2, 6), (8, 2, 6))
    wanted = masked_attention(*inputs, queries, keys, visible)
    same(OPS.span_attention(*inputs, queries, keys, spans), wanted, inputs)


@pytest.mark.parametrize("suppressed", [None, 0])
def test_linear_cross_entropy_over_several_chunks(suppressed):
    hidden, weight, bias = inputs = leaves((600, 4), (9000, 4), (9000,))
    targets, scales = torch.randint(1, 9000, (600, 2)), torch.rand(600, dtype=torch.float64)
    first = 0 if suppressed is None else 1
    logits = F.linear(hidden, weight, bias)[:, first:]
    each = [
        F.cross_entropy(logits, column - first, reduction="none", label_smoothing=0.1)
        for column in targets.T
    ]
    loss, nll = OPS.linear_cross_entropy(hidden, weight, targets, bias, scales, 0.1, suppressed)
    assert_close(nll, -logits.log_softmax(-1).gather(1, targets - first))
    same(loss, (sum(each) * scales).sum(), inputs)


def test_rotary_multiplies_each_pair_by_a_phase():
    (x,), angle = leaves((5, 3, 8)), torch.randn(5, 4, dtype=torch.float64)
    turned = torch.complex(*x.chunk(2, -1)) * (1j * angle).exp().unsqueeze(1)
    same(OPS.rotary(x, angle.cos(), angle.sin()), torch.cat([turned.real, turned.imag], -1), [x])


def test_dropout_keeps_the_mean_and_follows_torchs_seed():
    ones = torch.ones(300, 301)
    first, second = OPS.dropout(ones, 0.3), OPS.dropout(ones, 0.3)
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert ((first + second) == 0).float().mean().item() == pytest.approx(0.09, abs=0.005)
    torch.manual_seed(0)
    assert torch.equal(OPS.dropout(ones, 0.3), first)
