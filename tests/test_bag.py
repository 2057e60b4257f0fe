import itertools
import random

import numpy as np
import oracles
import pytest
import torch
from oracles import doubles
from torch.utils._python_dispatch import TorchDispatchMode

import torch_lookup_ops as tlo

pytestmark = pytest.mark.usefixtures("backend")
OP = torch.ops.torch_lookup_ops.embedding_bag


def expected_bags(table, rows, starts, reduce, weights, upstream):
    """The result and both gradients. A row of -1 is zeros, and -2 is padding."""
    table = np.concatenate([table, np.zeros((1, table.shape[1]))])
    result, table_grad = np.zeros(upstream.shape), np.zeros(table.shape)
    weight_grad = np.zeros(weights.shape)
    for bag, (start, end) in enumerate(itertools.pairwise(starts)):
        entries = start + np.flatnonzero(rows[start:end] != -2)
        if len(entries) == 0:
            continue
        values = table[rows[entries]] * weights[entries, None]
        if reduce == "max":
            shares = np.arange(len(entries))[:, None] == values.argmax(0)
        else:
            shares = np.ones(values.shape) / (len(entries) if reduce == "mean" else 1)
        result[bag] = (values * shares).sum(0)
        np.add.at(table_grad, rows[entries], shares * upstream[bag] * weights[entries, None])
        weight_grad[entries] = (shares * upstream[bag] * table[rows[entries]]).sum(1)
    return result, table_grad[:-1], weight_grad


def assert_rounded_once(actual, expected):
    np.testing.assert_allclose(
        doubles(actual).reshape(expected.shape),
        expected,
        rtol=torch.finfo(actual.dtype).eps,
        atol=1e-4,
    )


@pytest.mark.parametrize("layout", ["dense", "rows", "coo"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_random_calls(reduce, layout):
    rng = random.Random(reduce + layout)
    for _ in range(30):
        size, dtype = rng.choice([1, 4, 30]), rng.choice(oracles.FLOAT_DTYPES)
        row_shape = rng.choice([(), (0,), (1,), (3,), (2, 3), (8,), (13,), (16,), (47,), (131,)])
        table = oracles.restrided(oracles.small_integers((size, *row_shape), dtype), rng)
        policy, offset = rng.choice(oracles.POLICIES), rng.choice([0, 5])
        margin = 0 if policy == "error" else 3
        options = {"reduce": reduce, "row_offset": offset, "out_of_range": policy}
        shape = rng.choices([0, 1, 2, 7], [1, 2, 3, 3], k=rng.randint(1, 3))
        ids = oracles.draw_indices(rng, shape, offset - margin, offset + size + margin)
        starts, offsets = [shape[-1] * bag for bag in range(int(np.prod(shape[:-1])) + 1)], None
        if len(shape) == 1 and rng.random() < 0.8:
            starts = [0, *sorted(rng.choices(range(shape[0] + 1), k=3)), shape[0]]
            options["include_last_offset"] = last = rng.random() < 0.5
            offsets = torch.tensor(starts if last else starts[:-1]).to(
                rng.choice(oracles.INDEX_DTYPES)
            )
        rows = oracles.resolve(ids, size, policy, offset).ravel()
        if rng.random() < 0.4:
            options["padding_idx"] = offset + rng.randrange(size)
            rows[np.array(ids.flatten().tolist()) == options["padding_idx"]] = -2
        weights = oracles.small_integers(shape, rng.choice([dtype, torch.float32]))
        weighted = rng.random() < 0.5
        weights = oracles.restrided(weights, rng).requires_grad_() if weighted else weights * 0 + 1

        result = rng.choice([tlo.embedding_bag, OP])(
            table.requires_grad_(),
            ids,
            offsets,
            weights=weights if weighted else None,
            grad_layout=layout,
            **options,
        )
        assert result.shape == (*(shape[:-1] if offsets is None else [4]), *row_shape)
        upstream = oracles.restrided(oracles.small_integers(result.shape, dtype), rng)
        result.backward(upstream)
        width = int(np.prod(row_shape))
        expected = expected_bags(
            doubles(table).reshape(size, width),
            rows,
            starts,
            reduce,
            doubles(weights).ravel(),
            doubles(upstream).reshape(len(starts) - 1, width),
        )
        assert isinstance(table.grad, tlo.RowGrad) == (layout == "rows")
        assert_rounded_once(result, expected[0])
        assert_rounded_once(table.grad, expected[1])
        if weighted:
            assert_rounded_once(weights.grad, expected[2])


@pytest.mark.large
@pytest.mark.parametrize("dtype", oracles.FLOAT_DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_one_odd_id_among_many_plain_ones(dtype, index_dtype):
    rng = random.Random(0)
    for width, reduce, odd in itertools.product([16, 67, 200, 530], ["sum", "mean"], [3, -1, 40]):
        table, ids = oracles.small_integers((40, width), dtype), torch.randint(40, (1500,))
        ids[place := rng.randrange(len(ids))] = odd
        starts = [0, *sorted(rng.choices(range(len(ids)), k=200)), len(ids)]
        call = table, ids.to(index_dtype), torch.tensor(starts[:-1])
        rows = oracles.resolve(ids, 40, "zero", 0)
        ones, upstream = np.ones(len(ids)), np.zeros((len(starts) - 1, width))
        expected = expected_bags(doubles(table), rows, starts, reduce, ones, upstream)[0]
        assert_rounded_once(tlo.embedding_bag(*call, reduce=reduce, out_of_range="zero"), expected)
        if odd != 3:
            with pytest.raises(IndexError, match=rf"ids\[{place}\] is {odd}"):
                tlo.embedding_bag(*call, reduce=reduce)


@pytest.mark.large
@pytest.mark.parametrize("width", [1, 24, 300])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_long_and_short_bags_at_any_thread_count(reduce, width, threads, backend):
    lengths = [0, 511, 512, 513, 1, 1024, 0, 0, 4000, *[1] * 700, *[5] * 500, 1500, 0]
    starts = [0, *itertools.accumulate(lengths)]
    table = torch.randn(5000, width, dtype=torch.float64, requires_grad=True)
    ids = (5100 ** torch.rand(starts[-1]) - 1).long()
    weights = torch.randn(starts[-1], dtype=torch.float64, requires_grad=True)
    upstream, runs = torch.randn(len(lengths), width, dtype=torch.float64), []
    for number in (1, 2, 5) if backend == "cpu" else (2,):
        threads(number)
        result = tlo.embedding_bag(
            table,
            ids,
            torch.tensor(starts[:-1]),
            reduce=reduce,
            weights=weights,
            padding_idx=3,
            out_of_range="zero",
        )
        runs.append((result, *torch.autograd.grad(result, (table, weights), upstream)))
        assert all(map(torch.equal, runs[0], runs[-1]))
    rows = ids.masked_fill(ids >= 5000, -1).masked_fill(ids == 3, -2).cpu().numpy()
    expected = expected_bags(
        doubles(table), rows, starts, reduce, doubles(weights), doubles(upstream)
    )
    for actual, wanted in zip(runs[0], expected, strict=True):
        np.testing.assert_allclose(doubles(actual), wanted, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_read_and_rounded_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 1024)
    for weight in (1.0, 0.3, 1.7):
        weights = torch.full((64, 1), weight)
        result = tlo.embedding_bag(every, torch.arange(64)[:, None], reduce="sum", weights=weights)
        expected = (every.float() * weights).to(dtype)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "offsets, has_last, message",
    [
        ([0, -100_000_000, 2], False, r"offsets\[1\] is -100000000"),
        ([0, 3, 1], False, r"offsets\[2\] is 1, but must not be less than .* 3"),
        ([1, 2], False, r"offsets\[0\] is 1, but must be 0"),
        ([0, 5], False, r"offsets\[1\] is 5, but there are only 4 ids"),
        ([], False, "no bags, but there are 4 ids"),
        ([], True, "ends with the number of ids"),
        ([0, 2], True, "the last offset is 2"),
        ([[0, 2]], False, "needs one axis"),
    ],
)
def test_bad_offsets_are_named(offsets, has_last, message, dtype):
    table, offsets = torch.zeros(5, 2, dtype=dtype), torch.tensor(offsets, dtype=torch.int64)
    for call, reduce in itertools.product((tlo.embedding_bag, OP), ("sum", "max")):
        with pytest.raises(ValueError, match=message):
            call(table, torch.arange(4), offsets, reduce=reduce, include_last_offset=has_last)


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda: {"ids": torch.tensor([[0, 1], [2, 5]])}, IndexError, r"ids\[1, 1\] is 5"),
        (
            lambda: {"ids": torch.tensor([[0, -1]]), "reduce": "max"},
            IndexError,
            r"ids\[0, 1\] is -1",
        ),
        (lambda: {"ids": torch.tensor(1)}, ValueError, "at least one axis"),
        (lambda: {"offsets": torch.tensor([0])}, ValueError, "one axis when offsets are given"),
        (lambda: {"reduce": "min"}, ValueError, "reduce is 'min'"),
        (lambda: {"weights": torch.ones(4)}, ValueError, r"weights has shape \[4\]"),
        (lambda: {"weights": torch.ones(2, 2).long()}, TypeError, "weights must be float32"),
        (lambda: {"table": torch.ones(5, 2).long()}, TypeError, "table must be float32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"table": torch.zeros(5, 2), "ids": torch.arange(4).view(2, 2), "reduce": "sum"}
    with pytest.raises(error, match=message):
        tlo.embedding_bag(**arguments | change())


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_bags_of_no_ids_are_zeros(reduce):
    result = tlo.embedding_bag(
        torch.ones(4, 2), torch.zeros(3, 0, dtype=torch.int64), reduce=reduce
    )
    assert result.tolist() == [[0, 0]] * 3


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("width", [1, 19])
def test_max_keeps_nan_in_any_order_and_minus_infinity(width, trains):
    table = torch.tensor([1.0, torch.nan, 2.0, -torch.inf])[:, None].repeat(1, width)
    ids = torch.tensor([*itertools.permutations(range(3)), (3, 3, 3)])
    result = tlo.embedding_bag(table.requires_grad_(trains), ids, reduce="max")
    assert result[:-1].isnan().all() and result[-1].isneginf().all()


def test_the_dense_gradient_of_max_needs_no_row_for_each_id():
    class Largest(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.count = max(self.count, result.numel() if torch.is_tensor(result) else 0)
            return result

    table, ids = torch.randn(9, 30, requires_grad=True), torch.randint(9, (2, 400))
    best = tlo.embedding_bag(table, ids, reduce="max")
    with Largest() as largest:
        best.sum().backward()
    assert table.grad.sum() == 60 and largest.count < 2 * ids.numel()


def test_a_tie_in_max_goes_to_the_first_entry():
    table = torch.ones(3, 2, requires_grad=True)
    tlo.embedding_bag(table, torch.tensor([[2, 0, 1]]), reduce="max").sum().backward()
    assert table.grad[:, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_padding_is_left_out_even_if_not_finite(reduce):
    table = torch.tensor([[torch.nan], [2.0]], requires_grad=True)
    weights = torch.tensor([[torch.inf, 3.0]], requires_grad=True)
    result = tlo.embedding_bag(
        table, torch.tensor([[0, 1]]), reduce=reduce, weights=weights, padding_idx=0
    )
    result.sum().backward()
    assert (result.item(), table.grad.tolist(), weights.grad.tolist()) == (6, [[0], [3]], [[0, 2]])


@pytest.mark.parametrize("layout", ["dense", "rows"])
def test_scale_grad_by_freq(layout):
    table = torch.zeros(5, 1, requires_grad=True)
    ids, options = (
        torch.tensor([1, 1, 1, 3, 4, 4]),
        {"scale_grad_by_freq": True, "grad_layout": layout},
    )
    tlo.embedding_bag(table, ids, torch.tensor([0, 2]), reduce="sum", **options).sum().backward()
    torch.testing.assert_close(table.grad.to_dense().flatten(), torch.tensor([0.0, 1, 0, 1, 1]))
