import pytest
import torch

from rcp_perf import tables
from rcp_torch.ops import Ops


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpp"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return "cpu"


@pytest.fixture
def cpp():
    return Ops().overlay("cpp", **(tables.fused_table("cpp") | tables.cpp_table()))


@pytest.fixture
def ops(backend, request):
    return request.getfixturevalue(backend)
