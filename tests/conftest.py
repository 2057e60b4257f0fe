import gpu_support
import pytest
import torch

from torch_lookup_ops import backends
from torch_lookup_ops.ops import contract, einsum_rows, lookup


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "portable", *gpu_support.BACKENDS])
def backend(request, monkeypatch):
    """Runs a test once on each implementation of the primitives."""
    found = gpu_support.backend() if request.param == "triton" else getattr(backends, request.param)
    monkeypatch.setitem(backends.BY_DEVICE, "cpu", found)
    # Most tests are small, and would otherwise test the parts of torch that take small calls.
    monkeypatch.setattr(lookup, "FEW_IDS", -1)
    monkeypatch.setattr(contract, "FEW_TERMS", -1)
    return request.param


@pytest.fixture
def always_fused(monkeypatch):
    """Small calls with Rows would look up first."""
    monkeypatch.setattr(einsum_rows, "SMALL_CALL", -1)


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and undoes its effect."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # The caches do not see changes to an operator's Python derivatives.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield
    torch.compiler.reset()
