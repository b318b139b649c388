"""Packed attention against float64."""

import math

import pytest
import torch
from perf_harness import agree, kernel_mask, tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from rcp_perf import flex, varlen
from rcp_torch.device import to_device
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing


def reference(query, key, value, queries, keys, causal, mask=None, spans=None):
    """The definition, a sequence at a time. `mask` is `[tokens, heads, longest keys]`."""
    served = torch.arange(query.shape[1]) * key.shape[1] // query.shape[1]
    key, value, results = key[:, served], value[:, served], []
    for q_start, q_end, k_start, k_end in zip(
        queries.offsets[:-1], queries.offsets[1:], keys.offsets[:-1], keys.offsets[1:], strict=True
    ):
        scores = torch.einsum("qhd,khd->qhk", query[q_start:q_end], key[k_start:k_end])
        if causal:
            future = torch.ones_like(scores[:, 0], dtype=torch.bool).triu(1)
            scores = scores.masked_fill(future[:, None], -math.inf)
        if spans is not None:
            hidden = torch.ones_like(scores, dtype=torch.bool)
            for row, runs in enumerate(spans[q_start:q_end].tolist()):
                for start, end in runs:
                    hidden[row, :, start:end] = False
            scores = scores.masked_fill(hidden, -math.inf)
        weights = (scores / math.sqrt(query.shape[-1])).softmax(-1)
        if mask is not None:
            weights = weights * mask[q_start:q_end, :, : k_end - k_start]
        results.append(torch.einsum("qhk,khd->qhd", weights, value[k_start:k_end]))
    return torch.cat(results)


TYPES = [(torch.float32, 1e-5), (torch.bfloat16, 1.5e-2)]


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(
    ("lengths", "group", "heads", "width"),
    [([1], 1, 1, 1), ([3, 17, 1, 16], 4, 4, 64), ([70] * 9, 1, 3, 20)],
)
@torch.no_grad()
def test_gathered_attention(cpp, lengths, group, heads, width, dtype, tolerance):
    queries, keys = Packing.of([group] * len(lengths)), Packing.of(lengths)
    query = torch.randn(queries.tokens, heads, width).to(dtype)
    key, value = torch.randn(99, 2, heads, width).to(dtype).unbind(1)
    places = torch.randint(99, (keys.tokens,))
    listed = keys.pad(places).where(keys.mask, -1)
    inputs = (x.double() for x in (query, key[places], value[places]))
    wanted = reference(*inputs, queries, keys, False)
    for ops in (cpp, Ops()):
        found = ops.gathered_attention(query, key, value, listed)
        torch.testing.assert_close(found.double(), wanted, atol=tolerance, rtol=tolerance)
        with pytest.raises(IndexError):
            ops.gathered_attention(query, key, value, listed + 99)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(
    ("query_lengths", "key_lengths", "causal", "heads", "width", "layout"),
    [
        ([1], [1], True, (1, 1), 1, "contiguous"),
        ([3, 17, 1, 16], [3, 17, 1, 16], False, (4, 4), 64, "contiguous"),
        ([70, 2, 33, 32], [70, 2, 33, 32], True, (6, 2), 24, "sliced"),
        ([5, 40, 1], [49, 1, 100], False, (3, 1), 7, "transposed"),
        ([130], [130], True, (2, 2), 144, "contiguous"),
    ],
)
def test_cpp_attention(
    cpp, query_lengths, key_lengths, causal, heads, width, layout, rate, dtype, tolerance
):
    queries, keys = Packing.of(query_lengths), Packing.of(key_lengths)
    mask = kernel_mask(cpp, (queries.tokens, heads[0], keys.longest), rate, "cpu")
    shapes = [(queries.tokens, heads[0], width), *[(keys.tokens, heads[1], width)] * 2]
    agree(
        lambda *x: cpp.attention(*x, queries, keys, causal, rate),
        lambda *x: reference(*x, queries, keys, causal, mask),
        [tensor(shape, "cpu", layout).to(dtype) for shape in shapes],
        tolerance,
    )


def span_problem(kind, width=24):
    """Inputs, both packings and the spans."""
    lengths = torch.tensor([300, 1, 9, 64])
    queries, keys = Packing.of(lengths), Packing.of(2 * lengths)
    length = lengths.repeat_interleave(lengths)
    if kind == "blocks":
        block = queries.positions // 8 * 8
        bounds = 0 * block, block, length + block, length + length.minimum(block + 8)
        spans = torch.stack(bounds, 1).view(-1, 2, 2)
    else:
        # Runs that overlap, are empty or pass the last key. The first holds at least one.
        starts = (torch.rand(queries.tokens, 3) * 2 * length[:, None]).long()
        sizes = torch.randint(-3, 40, starts.shape)
        sizes[:, 0].clamp_(min=1)
        spans = torch.stack([starts, (starts + sizes).clamp(min=0)], 2)
    shapes = [(queries.tokens, 4, width), *[(keys.tokens, 2, width)] * 2]
    return [tensor(shape, "cpu") for shape in shapes], queries, keys, spans.int()


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("kind", ["blocks", "random"])
def test_cpp_span_attention(cpp, kind, dtype, tolerance):
    inputs, queries, keys, spans = span_problem(kind)
    agree(
        lambda *x: cpp.span_attention(*x, queries, keys, spans),
        lambda *x: reference(*x, queries, keys, False, spans=spans),
        [x.to(dtype) for x in inputs],
        tolerance,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_cpp_attention_on_slices_of_one_projection(cpp, dtype, tolerance):
    packing = Packing.of([9, 20, 4])
    agree(
        lambda qkv: cpp.attention(*qkv.unbind(1), packing, packing, True),
        lambda qkv: reference(*qkv.unbind(1), packing, packing, True),
        [tensor((33, 3, 2, 16), "cpu").to(dtype)],
        tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_own_sequence(cpp, dtype):
    packing = Packing.of([30, 3, 18])
    qkv = tensor((51, 3, 2, 8), "cpu").to(dtype)
    qkv[:30] = math.nan
    qkv.requires_grad_()
    out = cpp.attention(*qkv.unbind(1), packing, packing)
    out.square().sum().backward()
    for result in (out, qkv.grad):
        assert result[:30].isnan().all()
        assert result[30:].isfinite().all()


CASES = [([5, 70, 1], [5, 70, 1], True), ([5, 40, 1], [49, 1, 100], False)]


class FlashOnCpu(TorchDispatchMode):
    """Answers for the CUDA kernel, reading its arguments by the names in torch's schema."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten._flash_attention_forward.default:
            return function(*args, **(kwargs or {}))
        given = dict(zip((a.name for a in function._schema.arguments), args, strict=False))
        queries, keys = (Packing.of(given[f"cum_seq_{side}"].diff()) for side in "qk")
        assert (given["max_q"], given["max_k"]) == (queries.longest, keys.longest)
        assert given["cum_seq_q"].dtype == torch.int32
        self.rate, tensors = given["dropout_p"], args[:3]
        assert all(x.stride(-1) == 1 for x in tensors)
        out = reference(*tensors, queries, keys, given["is_causal"])
        return out, *(torch.empty(0) for _ in range(4))


@pytest.mark.parametrize(("query_lengths", "key_lengths", "causal"), CASES)
def test_flash_attention_is_called_as_its_schema_asks(query_lengths, key_lengths, causal):
    queries, keys = Packing.of(query_lengths), Packing.of(key_lengths)
    inputs = [tensor((side.tokens, 2, 8), "cpu", "transposed") for side in (queries, keys, keys)]
    with FlashOnCpu() as flash:
        got = varlen.flash(*(x.requires_grad_() for x in inputs), queries, keys, causal, 0.25)
    assert flash.rate == 0.25
    assert "FlashAttention" in got.grad_fn.name()
    torch.testing.assert_close(got, Ops().attention(*inputs, queries, keys, causal))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(("query_lengths", "key_lengths", "causal"), CASES)
def test_attention_without_padding_on_a_gpu(query_lengths, key_lengths, causal):
    queries, keys = to_device(
        (Packing.of(query_lengths), Packing.of(key_lengths)), torch.device("cuda")
    )
    inputs = [tensor((side.tokens, 2, 64), "cuda").half() for side in (queries, keys, keys)]
    results = []
    for function, dtype in ((varlen.attention, torch.half), (reference, torch.double)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves, queries, keys, causal)
        results.append(
            [x.double() for x in (out, *torch.autograd.grad(out, leaves, inputs[0].to(dtype)))]
        )
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("kind", ["blocks", "random"])
def test_the_block_mask_shows_each_query_just_its_spans(kind):
    _, queries, keys, spans = span_problem(kind)
    # With equal scores and one-hot values, the reference gives a weight for each key that is seen.
    zeros, identity = torch.zeros(keys.tokens, 1, 1), torch.eye(keys.tokens).unsqueeze(1)
    seen = reference(zeros[: queries.tokens], zeros, identity, queries, keys, False, spans=spans)
    mask = flex.block_mask(queries, keys, spans)

    def pairs(counts, numbers):
        listed = torch.arange(numbers.shape[-1]) < counts[0, 0, :, None]
        tiles = torch.zeros_like(listed).scatter(1, numbers[0, 0].long(), listed)
        rows = tiles.repeat_interleave(flex.TILE, 0)[: queries.tokens]
        return rows.repeat_interleave(flex.TILE, 1)[:, : keys.tokens]

    partial = pairs(mask.kv_num_blocks, mask.kv_indices)
    whole = pairs(mask.full_kv_num_blocks, mask.full_kv_indices)
    each = mask.mask_mod(0, 0, torch.arange(queries.tokens)[:, None], torch.arange(keys.tokens))
    assert torch.equal(whole | (partial & each), seen[:, 0] > 0)
    assert not (whole & partial).any()
    assert not (whole | partial).all()
    assert whole.any() == (kind == "blocks")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_forward_with_a_mask_that_follows_its_spans():
    inputs, queries, keys, spans = span_problem("blocks", width=16)
    for _ in range(2):
        got = flex.through(flex_attention, *inputs, queries, keys, spans)
        torch.testing.assert_close(got, reference(*inputs, queries, keys, False, spans=spans))
        spans[:, 0, 1] //= 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("kind", ["blocks", "random"])
def test_flex_attention_on_a_gpu(kind):
    inputs, *layout = to_device(span_problem(kind, width=128), torch.device("cuda"))
    results = []
    for function, dtype in (
        (flex.span_attention, torch.half),
        (Ops().span_attention, torch.double),
    ):
        leaves = [x.half().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves, *layout)
        grads = torch.autograd.grad(out, leaves, inputs[0].half().to(dtype))
        results.append([x.double() for x in (out, *grads)])
    torch.testing.assert_close(*results, rtol=1e-2, atol=2e-2)
