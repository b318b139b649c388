"""Muon against its definition, and against torch's optimizers."""

import copy

import pytest
import torch
from torch import nn

import rcp
from rcp_torch._muon import orthogonalised
from rcp_torch.engine.adapting import Regrouping
from rcp_torch.optimizers import Muon


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    return nn.ModuleDict({"embedding": nn.Embedding(12, 8), "layers": layers})


def train(model, optimizers, steps):
    for step in steps:
        torch.manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (16, 16), (16, 20), (16, 64), (64, 16)])
@pytest.mark.parametrize("iterations", [1, 4, 6])
def test_the_quintic_acts_on_each_singular_value(shape, iterations):
    torch.manual_seed(0)
    x = torch.randn(3, *shape) * torch.logspace(0, -3, shape[1])
    left, values, right = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    wanted = left * values[:, None] @ right
    torch.testing.assert_close(orthogonalised(x, iterations).double(), wanted, atol=1e-2, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_of_low_rank_stay_bounded(dtype):
    torch.manual_seed(0)
    x = torch.stack([torch.zeros(64, 512), torch.randn(64, 1) @ torch.randn(1, 512)])
    norms = torch.linalg.matrix_norm(orthogonalised(x.to(dtype), 6).float(), 2)
    assert norms[0] == 0
    assert 0.6 < norms[1] < 1.25


def test_it_is_torchs_muon_in_the_layers_and_adamw_elsewhere():
    ours, theirs, start = network(), network(), network()
    train(ours, [Muon(0.01, 0.1).build_optimizer(dict(ours.named_parameters()))], range(3))
    layers = theirs["layers"]
    hidden = torch.optim.Muon(
        [layer.weight for layer in layers], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"
    )
    table = torch.optim.AdamW(theirs["embedding"].parameters(), 0.01, weight_decay=0.1)
    biases = torch.optim.AdamW([layer.bias for layer in layers], 0.01, weight_decay=0)
    train(theirs, [hidden, table, biases], range(3))
    for name, first in start.named_parameters():
        got, wanted = (model.get_parameter(name) - first for model in (ours, theirs))
        # Torch iterates in bf16.
        tolerance = 0.08 if name.startswith("layers") and first.dim() == 2 else 1e-4
        assert (got - wanted).norm() < tolerance * wanted.norm(), name


def test_it_goes_on_exactly_from_its_state():
    whole, broken = network(), network()
    build = lambda model: Muon(0.01).build_optimizer(dict(model.named_parameters()))  # noqa: E731
    train(whole, [build(whole)], range(4))
    train(broken, [first := build(broken)], range(2))
    (second := build(broken)).load_state_dict(copy.deepcopy(first.state_dict()))
    train(broken, [second], range(2, 4))
    torch.testing.assert_close(broken.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float32)],
)
def test_it_iterates_in_bf16_only_if_the_run_does(monkeypatch, precision, dtype):
    seen, model = set(), network()
    monkeypatch.setattr("rcp_torch._muon.orthogonalised", lambda x, _: seen.add(x.dtype) or x)
    build = Regrouping(Muon(0.01).build_optimizer, None, precision)
    train(model, [build(dict(model.named_parameters()))], range(1))
    assert seen == {dtype}


def test_patterns_choose_the_matrices():
    named = dict(network().named_parameters())
    groups = Muon(0.01, matrices=("embedding",)).build_optimizer(named).param_groups
    assert [p.shape for g in groups if g["orthogonal"] for p in g["params"]] == [(12, 8)]
    with pytest.raises(rcp.SettingError, match="no numbered layer"):
        Muon(0.01).build_optimizer(dict(nn.Linear(2, 2).named_parameters()))
