"""The likeliest tokens, by the kernel and by the plain op, against a whole softmax in float64."""

import pytest
import torch
from perf_harness import tensor

from rcp_torch.ops import Ops


@pytest.fixture(params=["cpp", "plain"])
def top(request, cpp):
    with torch.no_grad():
        yield (cpp if request.param == "cpp" else Ops()).top_log_softmax


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["sliced", "transposed"])
@pytest.mark.parametrize(
    ("size", "count"), [(1, 1), (9, 9), (63, 8), (1024, 8), (8031, 8), (8031, 64), (8031, 65)]
)
def test_it_finds_the_largest(top, size, count, layout, dtype):
    logits = tensor((6, size), "cpu", layout).to(dtype)
    # The best may share a group, lie past the last whole one, or tie.
    logits[0, ::64] += 9
    logits[1, :: size // 32 + (size < 32)] += 9
    logits[2, -5:] += 9
    logits[3] = 0
    logits[4, 3:] = -torch.inf
    for banned in (torch.arange(0), logits.argmax(1)):
        log_p = logits.double().log_softmax(1).index_fill(1, banned, -torch.inf)
        best, ids = top(logits, count, banned)
        torch.testing.assert_close(best, log_p.topk(count).values.float())
        torch.testing.assert_close(best, log_p.gather(1, ids).float())
        assert all(len(set(row)) == count for row in ids.tolist())


@pytest.mark.parametrize("spoilt", [slice(1), slice(2, None), slice(None)])
def test_a_nan_spoils_its_row_alone(top, spoilt):
    logits = torch.randn(2, 2000)
    logits[0, spoilt] = torch.nan
    best, ids = top(logits, 8, torch.arange(0))
    assert best.isnan().tolist() == [[True] * 8, [False] * 8]
    assert 0 <= ids.min() <= ids.max() < 2000


def test_a_banned_id_must_be_in_the_vocabulary(top):
    with pytest.raises(IndexError):
        top(torch.randn(2, 9), 3, torch.tensor([9]))
