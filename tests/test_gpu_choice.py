"""How the GPU path is chosen, and its benchmarks' code. None of this needs a GPU."""

import random
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from torch_lookup_ops import backends
from torch_lookup_ops.backends import gpu


def install_triton(monkeypatch, version, start=lambda: None):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=start))
    triton = SimpleNamespace(
        __spec__=ModuleSpec("triton", None),
        __version__=version,
        runtime=SimpleNamespace(driver=driver),
    )
    monkeypatch.setitem(sys.modules, "triton", triton)


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.delenv("TLO_TRITON", raising=False)
    monkeypatch.setattr(backends, "BY_DEVICE", {"cpu": backends.cpu})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")


def test_importing_the_package_does_not_import_the_kernels():
    code = (
        "import sys, torch_lookup_ops; assert 'torch_lookup_ops.backends.triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gpu_tensors_get_the_kernels(monkeypatch):
    install_triton(monkeypatch, "3.10.0+git1234")
    monkeypatch.setitem(
        sys.modules, "torch_lookup_ops.backends.triton", kernels := SimpleNamespace()
    )
    assert backends.backend_on(torch.device("cuda", 1)) is kernels
    assert backends.backend_on(torch.device("mps")) is backends.portable


@pytest.mark.filterwarnings("error")
def test_without_triton_or_when_it_is_turned_off_they_get_plain_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert gpu.load() is backends.portable
    install_triton(monkeypatch, "3.6.0")
    monkeypatch.setenv("TLO_TRITON", "0")
    assert gpu.load() is backends.portable


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    "version, capability, message",
    [("3.5.1", (9, 0), "older than 3.6"), ("3.6.0", (7, 5), "8.0"), ("3.6.0", (8, 0), "compiler")],
)
def test_a_triton_that_cannot_run_is_explained(version, capability, message, monkeypatch):
    install_triton(monkeypatch, version, no_compiler)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.warns(UserWarning, match=message):
        assert gpu.load() is backends.portable
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert gpu.describe().startswith("a GPU, plain torch") and message in gpu.describe()


def test_the_description_names_the_path(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.describe() == "no GPU found"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    install_triton(monkeypatch, "3.9.0")
    assert gpu.describe() == "a GPU, Triton 3.9.0 kernels"
    monkeypatch.setenv("TLO_TRITON", "0")
    assert gpu.describe() == "a GPU, plain torch (TLO_TRITON is 0)"
    monkeypatch.delenv("TLO_TRITON")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert gpu.describe() == "a GPU, plain torch (Triton is not installed)"


@pytest.mark.parametrize("name", ["lookup", "step", "collection", "rows", "log-softmax"])
def test_the_gpu_benchmarks_run(name, monkeypatch):
    suite = pytest.importorskip("benchmarks.suites.gpu")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    cases = list(suite.CASES[f"gpu-{name}"](suite.Setting("cpu", 2e-4), random.Random(0)))
    assert cases
    for case in cases:
        result = case.ours(0)
        for set_up in case.peers.values():
            theirs = set_up()(0)
            if name == "rows":  # Each contender draws its own upstream gradient.
                assert [each.numel() for each in theirs] == [each.numel() for each in result]
            else:
                torch.testing.assert_close(theirs, result, rtol=0.02, atol=1e-4)
