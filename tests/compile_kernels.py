"""Compiles the Triton kernels for GPUs that need not be present. `make test-triton` runs this.

The calls go through the public operators and Triton's own specialisation of their arguments, so the
code is what a GPU would get. Nothing runs, and results are uninitialised.
"""

import importlib
import pkgutil
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import torch_lookup_ops as tlo
from torch_lookup_ops import backends
from torch_lookup_ops.backends import triton as kernels
from torch_lookup_ops.backends.types import Bags

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@pytest.fixture
def compiled(request, monkeypatch):
    """A list that gains each kernel that a call would launch."""
    name, found = getattr(request, "param", "sm_90"), []
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[name],
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
    )

    def compile_only(kernel, grid):
        return lambda *args, **options: found.append(kernel.warmup(*args, grid=grid, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    monkeypatch.setitem(backends.BY_DEVICE, "cpu", kernels)
    return found


def launched_kernels():
    """A kernel is a jit function that its module passes to a launch."""
    names = set()
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        with open(importlib.import_module(module.name).__file__, encoding="utf-8") as file:
            names |= set(re.findall(r"launch\w*\(\s*(_\w+)", file.read()))
    return names


def ids(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


def trained(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def backward(result):
    result.backward(torch.ones_like(result))


def accesses(kernel, kind):
    """The number of bytes that each global load ("ld") or store ("st") in the PTX moves."""
    found = re.findall(rf"\b{kind}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", kernel.asm["ptx"])
    return [int(lanes or 1) * int(bits) // 8 for lanes, bits in found]


def spilled_bytes(kernel, folder):
    """How much of a thread's state did not fit its registers."""
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("compiled", TARGETS, indirect=True)
def test_every_kernel_compiles(compiled):
    x = trained(4, 9, 5, dtype=torch.float64)
    backward(tlo.take_along_axis(x, ids(4, 3, 5, dtype=torch.uint64), 1, out_of_range="wrap"))

    module = tlo.nn.EmbeddingBagCollection(
        [50, 70], 64, mode="mean", padding_idx=-1, grad_layout="rows", dtype=torch.bfloat16
    )
    backward(module(ids(200, dtype=torch.int32), torch.arange(4), trained(200)))
    tlo.optim.AdamW(module.parameters(), amsgrad=True).step()

    table = trained(3, 1500)
    backward(tlo.embedding_lookup(table, ids(5), grad_layout="rows", out_of_range="clamp"))
    tlo.optim.RowwiseAdagrad([table]).step()
    tlo.embedding_bag(trained(9, 24, dtype=torch.float16), ids(6, 3), reduce="max")
    backward(tlo.log_softmax_take(trained(6, 5000, dtype=torch.bfloat16), ids(6, 2)))
    tlo.embedding_lookup(tlo.quantize(torch.randn(9, 64), 4, group_size=32), ids(7))
    tlo.embedding_bag(tlo.quantize(torch.randn(9, 64)), ids(7, 5), reduce="sum")
    codes = tlo.Rows(tlo.quantize(torch.randn(9, 64)), ids(7))
    tlo.einsum("bd,bd,bkd->bk", torch.zeros(7, 64), codes, tlo.Rows(torch.zeros(9, 64), ids(7, 5)))
    backward(tlo.einsum("bij,bj->bi", tlo.Rows(trained(4, 24, 32), ids(200)), torch.zeros(200, 32)))

    assert {kernel.name for kernel in compiled} == launched_kernels()
    assert all({"cubin", "hsaco"} & set(kernel.asm) for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= 48 * 1024  # What any GPU has.


def test_sizes_of_one_compile(compiled):
    """Triton makes each 1 a constant, which the interpreter does not."""
    offsets, table = ids(1), trained(1, 1)
    for count in (1, 200):
        for reduce in ("mean", "max"):
            backward(
                tlo.embedding_bag(table, ids(count), offsets, reduce=reduce, weights=trained(count))
            )
    module = tlo.nn.EmbeddingBagCollection([1], 1, grad_layout="rows")
    backward(module(ids(1), offsets))
    tlo.optim.RowwiseAdagrad(module.parameters()).step()
    backward(tlo.log_softmax_take(table, ids(1)))
    for stored in (table, tlo.quantize(torch.ones(1, 1))):
        tlo.embedding_lookup(stored, ids(1), row_offset=1, out_of_range="wrap")
    kernels.matrix_products(torch.ones(1, 1, 1), torch.ones(1, 1), Bags(ids(1, 1)))
    assert {kernel.name for kernel in compiled} == launched_kernels() - {"_fill_labelled"}


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "AdamW"])
@pytest.mark.parametrize("width", [64, 16384])
def test_updates_fit_the_registers(name, width, compiled, tmp_path):
    table = trained(9, width, dtype=torch.bfloat16)
    backward(tlo.embedding_lookup(table, ids(5), grad_layout="rows"))
    getattr(tlo.optim, name)([table]).step()
    assert [spilled_bytes(kernel, tmp_path) for kernel in compiled] == [0] * len(compiled)


def test_new_batch_sizes_soon_stop_compiling(compiled, monkeypatch):
    variants = set()

    def skip(*, key, fn, **_):
        variants.add((fn.name, key))
        return True

    def step(count):
        optimizer.zero_grad()
        backward(module(ids(count, 4)))
        optimizer.step()

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip)
    module = tlo.nn.EmbeddingBag(5000, 40, grad_layout="rows")
    optimizer = tlo.optim.AdamW(module.parameters())
    for count in range(100, 132):
        step(count)
    seen = len(variants)
    for count in range(132, 400):
        step(count)
    assert 0 < len(variants) == seen <= 20


def test_capturing_a_step_compiles_nothing_new(compiled, monkeypatch):
    table = trained(9, 64, dtype=torch.bfloat16)
    backward(tlo.embedding_lookup(table, ids(5), grad_layout="rows"))
    optimizer = tlo.optim.SGD([table])
    optimizer.step()
    monkeypatch.setattr(kernels.update, "is_capturing", lambda _: True)
    optimizer.step()
    assert compiled[-1] is compiled[-2]


@pytest.mark.parametrize(
    "dtype, width",
    [(torch.float32, 128), (torch.float32, 20), (torch.bfloat16, 776), (torch.int8, 48)],
)
def test_aligned_rows_are_copied_16_bytes_at_a_time(dtype, width, compiled):
    table = torch.zeros(10, 2 * width, dtype=dtype)[:, :width]
    tlo.embedding_lookup(table, ids(1000, dtype=torch.int32), out_of_range="zero")
    (kernel,) = compiled
    assert set(accesses(kernel, "st")) == {16}
    # The narrow loads are those of the ids.
    assert accesses(kernel, "ld").count(16) == len(accesses(kernel, "st"))


def test_rows_that_are_not_aligned_are_not(compiled):
    tlo.embedding_lookup(torch.zeros(10, 129)[:, 1:], ids(1000), out_of_range="zero")
    assert 16 not in accesses(compiled[0], "ld")


def test_a_training_step_has_wide_accesses_and_no_atomics(compiled):
    table = trained(1000, 72)
    options = {"reduce": "sum", "out_of_range": "zero", "grad_layout": "rows"}
    backward(tlo.embedding_bag(table, ids(64, 8), **options))
    tlo.optim.Adagrad([table]).step()
    for kernel in compiled:
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])
        if kernel.name in ("_sum_bags", "_sum_runs", "_update_groups"):
            assert 16 in accesses(kernel, "ld")
    assert set(accesses(compiled[-1], "st")) == {16}
