"""Calls that are played from a tape give what the Python that was recorded gives."""

import gc
import weakref

import gpu_support
import pytest
import torch
from gpu_support import DEVICE

import torch_lookup_ops as tlo
from torch_lookup_ops import backends

pytestmark = gpu_support.MARKS
triton = pytest.importorskip("triton")
if not gpu_support.BACKENDS:
    pytest.skip("needs a GPU or TRITON_INTERPRET=1", allow_module_level=True)
tape = gpu_support.tapes()


class Compiled:
    """Stands for a compiled kernel: it keeps the types of its arguments, and takes addresses."""

    def __init__(self, kernel, grid, args, options):
        named = [options[name] for name in kernel.arg_names[len(args) :]]
        self.kernel = kernel
        self.models = gpu_support.map_tensors(lambda x: x.new_empty(0), (*args, *named))
        kernel.run(*args, grid=grid, warmup=False, **options)

    def __getitem__(self, grid):
        return lambda *args: self.kernel.run(*typed(self.models, args), grid=grid, warmup=False)


def typed(model, value):
    if isinstance(model, torch.Tensor):
        offset = value.storage_offset() * value.itemsize // model.itemsize
        return model.new_empty(0).set_(value.untyped_storage(), offset, (min(value.numel(), 1),))
    if not isinstance(model, tuple):
        return value
    parts = [typed(*pair) for pair in zip(model, value, strict=True)]
    return getattr(model, "_make", tuple)(parts)


@pytest.fixture(autouse=True)
def recording_at_once(monkeypatch):
    if gpu_support.INTERPRETED:
        monkeypatch.setitem(backends.BY_DEVICE, "cpu", gpu_support.backend())
        monkeypatch.setattr(
            triton.runtime.interpreter.InterpretedFunction,
            "__getitem__",
            lambda kernel, grid: lambda *args, **options: Compiled(kernel, grid, args, options),
        )
    monkeypatch.setattr(tape, "CALLS_BEFORE_RECORDING", 0)
    monkeypatch.setattr(tape, "TAPES", {})
    with DEVICE:
        yield


def training():
    """Everything that three steps compute, on new data and at a new rate each time."""
    torch.manual_seed(0)
    bags = tlo.nn.EmbeddingBagCollection([5, 9], 4, grad_layout="rows", dtype=torch.bfloat16)
    table, matrices = (torch.nn.Parameter(torch.randn(shape)) for shape in [(6, 4), (5, 4, 4)])
    optimizer, seen = tlo.optim.AdamW([bags.weight, table, matrices]), []
    for step in range(3):
        ids, codes = torch.randint(4, (6, 2)), tlo.quantize(table.detach())
        weights, rows = torch.randn(6, 2, requires_grad=True), tlo.Rows(table, ids[:, 1])
        results = [
            bags(ids.flatten(), torch.tensor([0, 3 + step])),
            tlo.embedding_lookup(table, ids),
            tlo.embedding_lookup(codes, ids),
            tlo.embedding_bag(table, ids, reduce="max"),
            tlo.embedding_bag(codes, ids, reduce="sum", weights=weights),
            tlo.take_along_axis(table, ids),
            tlo.log_softmax_take(table, ids),
            tlo.einsum("bd,bkd->bk", rows, tlo.Rows(table, ids)),
            tlo.einsum("bij,bj->bi", tlo.Rows(matrices, ids[:, 0], grad_layout="rows"), table),
        ]
        optimizer.zero_grad()
        sum(result.sin().sum() for result in results).backward()
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        optimizer.step()
        seen += [x.detach().clone() for x in (*results, weights.grad, bags.weight, table, matrices)]
    return seen


def test_training_gives_the_same_bits_and_is_all_on_tape(monkeypatch):
    played = training()
    assert [key[0].__name__ for key, known in tape.TAPES.items() if known is None] == []
    tape.TAPES.clear()
    monkeypatch.setattr(tape, "CALLS_BEFORE_RECORDING", 10**9)
    assert all(torch.equal(*pair) for pair in zip(played, training(), strict=True))


def test_a_played_call_refuses_a_bad_id_and_then_accepts_good_ones():
    table = torch.arange(4.0)
    for _ in range(2):
        assert tlo.embedding_lookup(table, torch.tensor([3])).item() == 3
        with pytest.raises(IndexError, match=r"ids\[0\] is 4"):
            tlo.embedding_lookup(table, torch.tensor([4]))


def test_tensors_that_were_one_while_recording_may_differ_later():
    first, second, ids = torch.full((2, 4), 2.0), torch.full((2, 4), 3.0), torch.tensor([1])
    for other, expected in [(first, 16), (second, 24)]:
        assert tlo.einsum("bd,bd->b", tlo.Rows(first, ids), tlo.Rows(other, ids)) == expected


def test_views_that_differ_only_in_alignment_or_sign_are_told_apart():
    values, ids = torch.complex(*torch.randn(2, 40)), torch.tensor([1, 0])
    for table in [values[:32], values[1:33], values[:32].conj(), values[:32].conj()]:
        table = table.view(2, 16)
        assert torch.equal(tlo.embedding_lookup(table, ids), table[ids])


@pytest.mark.parametrize("slopes", [(0, 2), (2, 0)])
def test_a_slice_of_a_gradient_without_memory_is_told_from_a_real_one(slopes):
    table = torch.randn(6, 4, requires_grad=True)
    for slope in slopes:
        rows = torch.cat([torch.ones(4, 4), tlo.embedding_lookup(table, torch.arange(4))])
        (gradient,) = torch.autograd.grad((rows * slope if slope else rows.sgn()).sum(), table)
        assert gradient.sum().item() == 16 * slope


def test_tapes_keep_no_tensor_and_are_bounded(monkeypatch):
    monkeypatch.setattr(tape, "_MOST_SIGNATURES", 3)
    for count in range(1, 9):
        tensors = [torch.ones(2, 4), torch.zeros(count, dtype=torch.int64)]
        tensors.append(tlo.embedding_lookup(*tensors))
    references = [weakref.ref(tensors.pop()) for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3 and len(tape.TAPES) <= 3
