import os

import numpy as np
import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

from rcp_perf import tables  # noqa: E402
from rcp_perf.ops.inputs import DEVICES  # noqa: E402
from rcp_torch.ops import Ops  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpp", pytest.param("triton", marks=[pytest.mark.gpu] if GPU else [])])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "triton" and GPU else "cpu"


@pytest.fixture
def cpp():
    """Every C++ kernel, including those that are not worth using on this processor."""
    return Ops().overlay("cpp", **tables.fused_table("cpp") | tables.CPP_ONLY)


@pytest.fixture
def triton(monkeypatch):
    """On the GPU if there is one, and otherwise in the interpreter."""
    old = pytest.importorskip("triton").__version__.startswith("3.6.")
    if old and not GPU and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs NumPy below 2.4")
    monkeypatch.setitem(DEVICES, "triton", "cuda" if GPU else "cpu")
    return Ops().overlay("triton", **tables.table("triton"))


@pytest.fixture
def ops(backend, request):
    return request.getfixturevalue(backend)
