"""What is particular to the Triton kernels. It runs on a GPU, or in the interpreter."""

import contextlib

import gpu_support
import numpy as np
import oracles
import pytest
import test_fuzz
import torch
from gpu_support import DEVICE
from numpy.testing import assert_array_equal
from oracles import doubles
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops import backends
from torch_lookup_ops.backends.types import Backend, Bags, RowSums, Rule, Update
from torch_lookup_ops.contraction.fusion import Kind
from torch_lookup_ops.ops.contract_rows import contract_rows
from torch_lookup_ops.ops.operand import Operand

pytestmark = gpu_support.MARKS
pytest.importorskip("triton")
if not gpu_support.BACKENDS:
    pytest.skip("needs a GPU or TRITON_INTERPRET=1", allow_module_level=True)

# The operators by which the host would wait for a GPU.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "unique_consecutive", "_unique2"}
# The gradient of log_softmax_take ignores the bad labels that other backends refuse.
FUZZED = [x for x in test_fuzz.OPERATORS if "_cpu." not in x and "_log_softmax_gradient" not in x]
valid_calls = test_fuzz.valid_calls


@contextlib.contextmanager
def never_waiting():
    def waits(event):
        # On a CPU the device's assertion reads its argument.
        name = event.name.removeprefix("aten::")
        return name != "_assert_async" and (name in WAITING or any(map(waits, event.cpu_children)))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    found = [event.name for event in profile.events() if event.cpu_parent is None and waits(event)]
    assert not found, found


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    if gpu_support.INTERPRETED:
        monkeypatch.setitem(backends.BY_DEVICE, "cpu", gpu_support.backend())
    gpu_support.tapes().TAPES.clear()  # Tests change constants that are no part of a signature.
    with DEVICE:
        yield backends.backend_on(DEVICE)
    gpu_support.tapes().TAPES.clear()


@pytest.fixture
def many_levels(kernels, monkeypatch):
    monkeypatch.setattr(kernels.pooling, "_LONGEST_LOOP", 1)


def test_only_plain_einsum_and_allocation_are_left_to_torch(kernels):
    primitives = [name for name in vars(Backend) if not name.startswith("_")]
    plain = [name for name in primitives if ".triton." not in getattr(kernels, name).__module__]
    assert plain == ["contraction", "empty_table"]


@pytest.mark.parametrize("lengths", [[4096, 64, 1], [63, 2, 8300, 0, 127, 129], [1, 8191]], ids=str)
def test_frequent_ids_are_summed_in_runs(lengths, many_levels):
    ids = torch.repeat_interleave(torch.tensor([*lengths, 200]))
    ids = ids[torch.randperm(len(ids))].unsqueeze(1)
    table = torch.zeros(len(lengths), 2, requires_grad=True)
    upstream, weights = (oracles.small_integers((len(ids), n), torch.float32) for n in (2, 1))
    result = tlo.embedding_bag(table, ids, reduce="sum", weights=weights, out_of_range="zero")
    result.backward(upstream)
    expected = np.zeros((len(lengths) + 1, 2))
    np.add.at(expected, ids.cpu().numpy()[:, 0], doubles(upstream * weights))
    assert_array_equal(doubles(table.grad), expected[:-1])


def test_no_program_reads_all_entries_of_a_frequent_id(kernels):
    sums = kernels.group(torch.ones(9000, 1), None, Bags(torch.zeros(9000, 1, dtype=torch.int8)), 5)
    terms, _ = kernels.row_sums.terms_of(sums, kernels.table_of(sums.values))
    assert doubles(terms.run_sums.data).ravel().tolist() == [64] * 140 + [4096] * 2


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_long_bags_are_summed_in_runs(reduce):
    table, ids = oracles.small_integers((7, 3), torch.float64), torch.randint(7, (3000,))
    result = tlo.embedding_bag(table, ids, torch.tensor([0, 70, 2900]), reduce=reduce)
    bags = np.split(doubles(table)[ids.cpu().numpy()], [70, 2900])
    assert_array_equal(doubles(result), [getattr(bag, reduce)(0) for bag in bags])


@pytest.mark.parametrize("rows", [0, 2])
def test_matrices_of_frequent_and_missing_ids_in_a_graph(rows, many_levels, fresh_compiler):
    """A graph has room for one sum per row, so the group of the missing ids is cut off."""
    table, x, upstream = (
        oracles.small_integers(shape, torch.float32) for shape in [(rows, 3, 5), (300, 5), (300, 3)]
    )
    ids = torch.randint(3, (300,))

    def product(table):
        return tlo.einsum("bij,bj->bi", tlo.Rows(table, ids, out_of_range="zero"), x)

    torch.compile(product, backend="aot_eager")(table.requires_grad_()).backward(upstream)
    expected = np.zeros((3, 3, 5))
    np.add.at(expected, ids.cpu().numpy(), doubles(upstream[:, :, None] * x[:, None]))
    assert_array_equal(doubles(table.grad), expected[:rows])


@pytest.mark.parametrize(
    "equation, rank", [("bij,bj->bi", 1), ("bji,bj->bi", 1), ("bij,bij->b", 2), ("bij,bij->bij", 2)]
)
def test_fused_rows_larger_than_a_tile(equation, rank):
    table, ids = oracles.small_integers((3, 130, 130), torch.bfloat16), torch.tensor([2, 0])
    x = oracles.small_integers((2, *[130] * rank), torch.float32)
    expected = np.einsum(equation, doubles(table[ids]), doubles(x))
    assert_array_equal(doubles(tlo.einsum(equation, tlo.Rows(table, ids), x)), expected)


def test_padded_sums_trim_to_the_rows_that_were_named(kernels):
    bags = Bags(torch.tensor([[7, 2], [9, 2], [-1, 7]]), out_of_range="zero")
    sums = kernels.group(torch.ones(3, 1), torch.arange(6.0).view(3, 2), bags, 8)
    assert sums.padded and sums.rows.tolist() == [2, 7, -1, -1, -1, -1]
    assert [field.tolist() for field in sums.trimmed()[:4]] == [
        [2, 7],
        [0, 2, 4],
        [0, 1, 0, 2],
        [1, 3, 0, 5],
    ]


@pytest.mark.parametrize("width", [300, 2100])
def test_rowwise_adagrad_on_wide_rows(width):
    table = torch.nn.Parameter(torch.randn(4, width))
    start, upstream = table.detach().double(), torch.randn(3, width)
    tlo.embedding_lookup(table, torch.tensor([3, 1, 3]), grad_layout="rows").backward(upstream)
    tlo.optim.RowwiseAdagrad([table], lr=0.1, weight_decay=0.5).step()
    gradient = torch.stack([upstream[1], upstream[0] + upstream[2]]) + 0.5 * start[1::2]
    start[1::2] -= 0.1 * gradient / gradient.square().mean(1, keepdim=True).sqrt()
    assert_close(table.detach(), start.float())


def test_settings_may_be_on_the_device(kernels):
    sums = RowSums.of_rows(torch.tensor([1]), torch.tensor([[3.0, -4.0]]))
    table, states = torch.ones(2, 2), [torch.zeros(2, 2), torch.zeros(2, 2)]
    update = Update(Rule.ADAMW, torch.tensor(0.5), 0.25, gain=1.0, correction=torch.tensor(2.0))
    kernels.sums_update(sums, table, states, update)
    assert table.tolist() == [[1, 1], [0.5, 1]]


def test_settings_may_be_tensors_on_the_host():
    def moved(optimizer, **settings):
        table = torch.nn.Parameter(torch.zeros(1, 1))
        optimizer = optimizer([table], lr=1, **settings)
        tlo.embedding_lookup(table, torch.tensor([0]), grad_layout="rows").sum().backward()
        for _ in range(2):
            optimizer.step()
        return -table.item()

    half = torch.tensor([0.5], device="cpu")
    assert moved(tlo.optim.SGD, momentum=0.25, dampening=half) == 1.75
    expected = 1 / 1.5 + 1 / 1.5 / (2**0.5 + 0.5)
    assert moved(tlo.optim.Adagrad, eps=half, lr_decay=half) == pytest.approx(expected)


@pytest.mark.parametrize("layout", ["dense", "rows"])
def test_an_upstream_gradient_that_has_no_memory(layout):
    """The derivative of sgn is a tensor of zeros whose pointer is null."""
    table, ids = torch.randn(3, 2, 2, requires_grad=True), torch.tensor([[0, 1], [1, 1]])
    x, rows = torch.randn(2, 2, requires_grad=True), tlo.Rows(table, ids[0], grad_layout=layout)
    for result in [
        tlo.embedding_lookup(table, ids, grad_layout=layout),
        tlo.embedding_bag(table, ids, reduce="sum", weights=x, grad_layout=layout),
        tlo.take_along_axis(x, ids),
        tlo.log_softmax_take(x, ids),
        tlo.einsum("bij,bij->b", rows, rows),
        tlo.einsum("bij,bj->bi", rows, x),
    ]:
        result.sgn().sum().backward()
    assert not table.grad.any() and not x.grad.any()


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"ids": torch.tensor([0.5])}, TypeError, "ids must have an integer dtype"),
        ({"out_of_range": "drop"}, ValueError, "out_of_range is 'drop'"),
    ],
)
def test_a_fused_step_is_checked_before_its_kernel_runs(change, error, message):
    """The CPU's kernels check their own arguments, but these do not."""
    good = Operand(torch.ones(2, 3), torch.tensor([1]))
    bad = gpu_support.map_tensors(lambda x: x.to(DEVICE), good._replace(**change))
    with pytest.raises(error, match=message):
        contract_rows.of(Kind.DOTS, "bd,bd->b", torch.float32, [good, bad])


@pytest.mark.parametrize("row_stride", [2**29 + 16, 2**31 + 16])
def test_addresses_are_64_bit(row_stride):
    # On a CPU, only the pages that are written take memory.
    rows = 2**31 // row_stride + 2
    table = torch.empty_strided((rows, 4), (row_stride, 1), dtype=torch.float16)
    table.copy_(torch.arange(4.0 * rows).view(rows, 4))
    ids, last = torch.tensor([[rows - 1]], dtype=torch.int32), table[-1].tolist()
    assert tlo.embedding_lookup(table, ids).tolist() == [[last]]
    assert tlo.take_along_axis(table.t(), ids).flatten().tolist() == last
    assert tlo.embedding_bag(table, ids, reduce="sum").tolist() == [last]
    ones, last_row = torch.ones(1, 4), tlo.Rows(table, ids[0])
    assert tlo.einsum("bd,bd->b", ones, last_row).item() == sum(last)
    matrices = tlo.Rows(table.view(rows, 2, 2), ids[0])
    assert tlo.einsum("bij,bj->bi", matrices, ones[:, :2]).sum().item() == sum(last)
    scores = tlo.log_softmax_take(table, torch.zeros(rows, dtype=torch.int8))
    assert_close(scores, table.float().log_softmax(1)[:, 0])
    sums = RowSums.of_rows(ids[0].long(), torch.ones(1, 4))
    backends.backend_for(table).sums_update(sums, table, [], Update(Rule.SGD, 1.0, 0.0))
    assert (table[-1] + 1).tolist() == last


@pytest.mark.parametrize("policy", ["zero", "clamp", "wrap"])
def test_a_training_step_never_reads_from_the_device(policy):
    options = {"out_of_range": policy, "grad_layout": "rows"}
    bags = tlo.nn.EmbeddingBagCollection([5, 9], 4, mode="mean", padding_idx=0, **options)
    words = tlo.nn.Embedding(7, 4, dtype=torch.bfloat16, scale_grad_by_freq=True, **options)
    dense = torch.nn.Parameter(torch.randn(6, 4))
    matrices = torch.nn.Parameter(torch.randn(5, 3, 4))
    optimizer = tlo.optim.SGD([bags.weight, words.weight, dense, matrices], momentum=0.9)
    ids, offsets = torch.randint(-3, 12, (10,)), torch.tensor([0, 3, 3, 8])
    with never_waiting():
        for _ in range(2):
            results = [
                bags(ids, offsets),
                words(ids),
                tlo.embedding_bag(dense, ids.view(2, 5), reduce="max", out_of_range=policy),
                tlo.take_along_axis(dense, ids.view(-1, 1), 0, out_of_range=policy),
                tlo.einsum("bd,bd->b", *[tlo.Rows(bags.weight, ids, **options)] * 2),
                tlo.einsum("bij,bj->bi", tlo.Rows(matrices, ids[:6], **options), dense),
            ]
            sum(result.sum() for result in results).backward()
        bags.weight.grad.mul_(0.5)
        optimizer.step()


@pytest.mark.parametrize("kind", ["plain", "permuted", "quantized"])
@pytest.mark.parametrize(
    "equation",
    ["bij,bkij->bk", "bij,bkij->bkij", "bk,bkij->bij", "bkj,bkij->bki", "bki,bkij->bkj"],
)
def test_fused_steps_never_read_from_the_device(equation, kind):
    table, ids = torch.randn(5, 4, 4, requires_grad=True), torch.randint(7, (3, 2))
    stored = {"plain": table, "permuted": table.mT, "quantized": tlo.quantize(table.detach())}[kind]
    shape = [{"b": 3, "k": 2}.get(label, 4) for label in equation.partition(",")[0]]
    x, rows = torch.randn(shape, requires_grad=True), tlo.Rows(stored, ids, out_of_range="zero")
    with never_waiting():
        result = tlo.einsum(equation, x, rows)
        result.sum().backward()
    assert_close(result, torch.einsum(equation, x, rows.lookup()))


def test_quantized_tables_never_read_from_the_device():
    table, ids = tlo.quantize(torch.randn(5, 8), 4), torch.randint(7, (6,))
    weights, offsets = torch.randn(6, requires_grad=True), torch.tensor([0, 4])
    with never_waiting():
        tlo.embedding_lookup(table, ids, out_of_range="wrap")
        for reduce in ("mean", "max"):
            options = {"reduce": reduce, "weights": weights, "out_of_range": "wrap"}
            tlo.embedding_bag(table, ids, offsets, **options).sum().backward()


def test_the_gradient_of_log_softmax_take_never_reads_from_the_device():
    total = tlo.log_softmax_take(torch.randn(3, 5, requires_grad=True), torch.randint(5, (3, 2)))
    with never_waiting():
        total.sum().backward()


def test_a_wait_is_noticed():
    with pytest.raises(AssertionError, match="item"), never_waiting():
        tlo.embedding_lookup(torch.ones(2), torch.tensor([1]))


@pytest.mark.skipif(gpu_support.HAS_GPU, reason="a failed assertion ends the CUDA context")
def test_bad_offsets_fail_an_assertion_where_the_host_may_not_wait():
    with pytest.raises(RuntimeError, match="offsets must rise"):
        ids, offsets = torch.arange(3), torch.tensor([0, 9])
        tlo.embedding_bag(torch.ones(3, 2), ids, offsets, reduce="sum", out_of_range="zero")


@pytest.mark.skipif(gpu_support.HAS_GPU, reason="a failed assertion ends the CUDA context")
@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("name", FUZZED)
def test_fuzzed_operators(name, valid_calls, monkeypatch):
    """The kernels rely on the operators' checks alone, where the CPU's have their own."""
    test_fuzz.test_arbitrary_arguments(name, valid_calls, monkeypatch)


def test_norms_of_other_logits_are_refused():
    logits, labels, norms = torch.ones(3, 5), torch.zeros(3, dtype=torch.int64), torch.ones(1, 2)
    with pytest.raises(ValueError, match="norms do not fit"):
        gradient = torch.ops.torch_lookup_ops._log_softmax_gradient
        gradient(logits, labels, -1, 1.0, -100, norms, torch.ones(3))


def test_bad_offsets_stay_within_the_buffers_even_unchecked(kernels, monkeypatch):
    monkeypatch.setattr(kernels.segments, "enforce", lambda *_, **__: None)
    bags = Bags(torch.arange(3), torch.tensor([-(2**40), 2**40, 1, 2**62]))
    sums = kernels.bag_sum(torch.tensor([[1.0], [2.0], [4.0]]), None, False, bags)
    assert sums.tolist() == [[7], [0], [6]]


def test_relocated_primitives_see_the_same_tensors(kernels, monkeypatch):
    """The wrapper by which a GPU runs the tests that are written for CPU tensors."""
    if gpu_support.INTERPRETED:
        monkeypatch.setitem(backends.BY_DEVICE, "cpu", gpu_support.Relocated(kernels, DEVICE))
    table = torch.nn.Parameter(torch.arange(12.0, device="cpu").view(3, 4)[:, 1:])
    ids = torch.tensor([2, 0, 2], device="cpu")
    tlo.embedding_lookup(table, ids, grad_layout="rows").sum().backward()
    tlo.optim.SGD([table], lr=1).step()
    assert table.tolist() == [[0, 1, 2], [5, 6, 7], [7, 8, 9]]
