import random

import numpy as np
import oracles
import pytest
import torch
from numpy.testing import assert_array_equal
from oracles import bits, doubles

import torch_lookup_ops as tlo

pytestmark = pytest.mark.usefixtures("backend")
OP = torch.ops.torch_lookup_ops.embedding_lookup


def expected_bits(table, rows):
    padded = np.concatenate([bits(table), np.zeros((1, *bits(table).shape[1:]), np.uint8)])
    return padded[rows]


def expected_gradient(shape, rows, upstream):
    gradient = np.zeros((shape[0] + 1, *shape[1:]))
    np.add.at(gradient, rows, doubles(upstream))
    return gradient[:-1]


def draw_call(rng, dtypes, make):
    shape = [
        rng.choice([0, 1, 3, 50, 50]),
        *rng.choices([0, 1, 2, 3, 5, 8, 17], k=rng.randint(0, 2)),
    ]
    policy, offset = rng.choice(oracles.POLICIES), rng.choice([0, 0, 7, -4])
    margin = 0 if policy == "error" and rng.random() < 0.8 else 9
    id_shape = rng.choices([0, 1, 2, 5, 11], [1, 3, 3, 3, 3], k=rng.randint(0, 3))
    ids = oracles.draw_indices(rng, id_shape, offset - margin, offset + shape[0] + margin)
    table = oracles.restrided(make(shape, rng.choice(dtypes)), rng)
    return table, ids, {"row_offset": offset, "out_of_range": policy}


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_copy_the_right_bits(seed):
    rng = random.Random(seed)
    for _ in range(60):
        table, ids, options = draw_call(rng, oracles.ALL_DTYPES, oracles.random_bits)
        call = rng.choice([tlo.embedding_lookup, OP])
        try:
            rows = oracles.resolve(ids, len(table), options["out_of_range"], options["row_offset"])
        except IndexError:
            with pytest.raises(IndexError, match="but the table"):
                call(table, ids, **options)
            continue
        result = call(table, ids, **options)
        assert result.is_contiguous() and result.dtype == table.dtype
        assert_array_equal(bits(result), expected_bits(table, rows), strict=True)
        out = oracles.restrided(torch.empty_like(result), rng)
        assert call(table, ids, **options, out=out) is out
        assert_array_equal(bits(out), bits(result))


@pytest.mark.parametrize("layout", ["dense", "rows", "coo"])
def test_random_calls_give_the_right_gradient(layout):
    rng = random.Random(layout)
    for _ in range(60):
        table, ids, options = draw_call(rng, oracles.FLOAT_DTYPES, oracles.small_integers)
        try:
            rows = oracles.resolve(ids, len(table), options["out_of_range"], options["row_offset"])
        except IndexError:
            continue
        if len(table) and rng.random() < 0.5:
            options["padding_idx"] = -rng.randint(1, len(table))
            padding = options["row_offset"] + len(table) + options["padding_idx"]
            rows[np.array(ids.tolist(), dtype=object).reshape(ids.shape) == padding] = -1
        result = tlo.embedding_lookup(table.requires_grad_(), ids, grad_layout=layout, **options)
        upstream = oracles.restrided(oracles.small_integers(result.shape, table.dtype), rng)
        result.backward(upstream)
        assert isinstance(table.grad, tlo.RowGrad) == (layout == "rows")
        assert table.grad.is_sparse == (layout == "coo")
        expected = oracles.rounded(expected_gradient(table.shape, rows, upstream), table.dtype)
        assert_array_equal(doubles(table.grad), expected)


@pytest.mark.parametrize(
    "width", [*range(1, 20), 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 257, 1000]
)
def test_every_row_size(width):
    table, ids = oracles.random_bits((9, width), torch.uint8), torch.randint(-1, 9, (70,))
    result = tlo.embedding_lookup(table, ids, out_of_range="zero")
    assert_array_equal(bits(result), expected_bits(table, ids.cpu().numpy()))


@pytest.mark.large
@pytest.mark.parametrize(
    "rows, width, count",
    [
        (3, 1, 70_000),
        (3, 40, 30_000),
        (300_000, 1, 50_000),
        (40_000, 3, 50_000),
        (5000, 150, 9000),
        (4, 70_001, 3),
        (140_000, 64, 100),
    ],
)
def test_large_calls_at_any_thread_count(rows, width, count, threads, backend):
    table, upstream = torch.randn(rows, width, requires_grad=True), torch.randn(count, width)
    ids = (rows ** torch.rand(count) - 0.5).long()
    gradients = []
    for number in (1, 2, 5) if backend == "cpu" else (2,):
        threads(number)
        result = tlo.embedding_lookup(table, ids)
        assert_array_equal(doubles(result), doubles(table)[ids.cpu()])
        gradients.append(torch.autograd.grad(result, table, upstream)[0])
        assert torch.equal(gradients[0], gradients[-1])
    expected = expected_gradient(table.shape, ids.cpu().numpy(), upstream)
    np.testing.assert_allclose(doubles(gradients[0]), expected, rtol=1e-5, atol=2e-3)


@pytest.mark.parametrize("policy", oracles.POLICIES)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.uint8, torch.uint64])
def test_index_arithmetic_never_overflows(dtype, policy):
    limits, table = torch.iinfo(dtype), torch.arange(1.0, 8.0)
    edges = [0, 2**31, 2**32, 2**63, 2**64, -(2**31), -(2**63), 128, -128]
    values = {edge + step for edge in edges for step in (-2, -1, 0, 1, 5)}
    ids = torch.tensor(sorted(v for v in values if limits.min <= v <= limits.max), dtype=dtype)
    for offset in (0, -3, 125, 2**32, 2**63 - 3, 2**63 - 1, -(2**63)):
        for some in ids.split(1) if policy == "error" else [ids]:
            try:
                rows = oracles.resolve(some, 7, policy, offset)
            except IndexError:
                with pytest.raises(IndexError, match=rf"ids\[0\] is {some.item()},"):
                    tlo.embedding_lookup(table, some, row_offset=offset)
            else:
                result = tlo.embedding_lookup(table, some, row_offset=offset, out_of_range=policy)
                assert result.tolist() == (rows + 1).tolist()


@pytest.mark.parametrize("layout", ["dense", "rows", "coo"])
@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("dtype, total", [(torch.bfloat16, 19_968), (torch.float16, 20_000)])
def test_a_frequent_id_is_summed_in_float32(dtype, total, width, layout):
    table = torch.zeros(2, width, dtype=dtype, requires_grad=True)
    ids = torch.ones(20_000, dtype=torch.int32)
    tlo.embedding_lookup(table, ids, grad_layout=layout).sum().backward()
    assert table.grad.to_dense().tolist() == [[0] * width, [total] * width]


@pytest.mark.parametrize("layout", ["dense", "rows", "coo"])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn])
def test_gradients_of_complex_and_float8(dtype, layout):
    table = torch.zeros(3, 2).to(dtype).requires_grad_()
    upstream = torch.tensor([[1, 2], [3, 4], [0.5, 2]]) * (1 + 2j if dtype.is_complex else 1)
    result = tlo.embedding_lookup(table, torch.tensor([2, 0, 2]), grad_layout=layout)
    (gradient,) = torch.autograd.grad(result, table, upstream.to(dtype))
    expected = torch.stack([upstream[1], 0 * upstream[0], upstream[0] + upstream[2]])
    assert gradient.dtype == dtype
    assert torch.equal(gradient.to(upstream.dtype).to_dense(), expected)


def test_padding_is_an_id_not_a_row():
    table = torch.ones(3, 1, requires_grad=True)
    ids = torch.tensor([10, 12, 12, 99])
    options = {"row_offset": 10, "out_of_range": "clamp", "padding_idx": 12}
    tlo.embedding_lookup(table, ids, **options).sum().backward()
    assert table.grad.flatten().tolist() == [1, 0, 1]
    _, tangent = torch.func.jvp(
        lambda t: tlo.embedding_lookup(t, ids, **options), (table,), (table,)
    )
    assert tangent.flatten().tolist() == [1, 0, 0, 1]


def test_conjugate_and_negated_views():
    table, ids = torch.randn(4, 3, dtype=torch.complex64), torch.tensor([3, 1])
    for view in (table.conj(), table.conj().imag):
        assert torch.equal(tlo.embedding_lookup(view, ids), view[ids])
    out = torch.empty(2, 3, dtype=torch.complex64).conj()
    assert torch.equal(tlo.embedding_lookup(table, ids, out=out), table[ids])


def test_out_may_share_memory_with_the_inputs():
    table = torch.arange(8).view(4, 2)
    tlo.embedding_lookup(table, torch.tensor([3, 2, 1, 0]), out=table)
    assert table.tolist() == [[6, 7], [4, 5], [2, 3], [0, 1]]
    ids = torch.tensor([1, 0, 1])
    assert tlo.embedding_lookup(torch.tensor([7, 9]), ids, out=ids).tolist() == [9, 7, 9]


def test_out_is_untouched_by_a_call_that_raises():
    out, ids = torch.full((2000, 2), 7.0), torch.zeros(2000, dtype=torch.int64)
    ids[-1] = 4
    with pytest.raises(IndexError):
        tlo.embedding_lookup(torch.zeros(4, 2), ids, out=out)
    assert (out == 7).all()


def test_writing_out_is_seen_by_autograd():
    out, weight = torch.ones(1, 2), torch.ones(2, requires_grad=True)
    loss = (out * weight).sum()
    tlo.embedding_lookup(torch.zeros(4, 2), torch.tensor([1]), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_bad_id_is_named_with_its_position_and_the_range():
    ids = torch.zeros(4, 20, dtype=torch.int32)
    ids[3, 17] = 50
    for call in (tlo.embedding_lookup, OP):
        with pytest.raises(
            IndexError, match=r"ids\[3, 17\] is 50, but the table holds ids 0 to 49"
        ):
            call(torch.zeros(50, 2), ids)


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda: {"table": torch.zeros(())}, ValueError, "table is a scalar"),
        (lambda: {"table": [[1.0]]}, TypeError, "table must be a tensor"),
        (lambda: {"table": torch.zeros(4, 2).to_sparse()}, TypeError, "dense tensor"),
        (lambda: {"ids": torch.zeros(3)}, TypeError, "ids must have an integer dtype"),
        (lambda: {"ids": torch.zeros(3, dtype=torch.bool)}, TypeError, "torch.bool"),
        (
            lambda: {"ids": torch.zeros(3, dtype=torch.int64, device="meta")},
            ValueError,
            "is on meta",
        ),
        (lambda: {"row_offset": 2**63}, ValueError, "row_offset .* int64"),
        (lambda: {"row_offset": 0.5}, TypeError, "row_offset must be an integer"),
        (lambda: {"out_of_range": "clip"}, ValueError, "out_of_range is 'clip'"),
        (lambda: {"grad_layout": "sparse"}, ValueError, "grad_layout is 'sparse'"),
        (lambda: {"padding_idx": 4}, ValueError, "padding_idx is 4"),
        (lambda: {"padding_idx": -5}, ValueError, "padding_idx is -5"),
        (
            lambda: {"out": torch.zeros(3, 3)},
            ValueError,
            r"out has shape \[3, 3\], but needs \[3, 2\]",
        ),
        (lambda: {"out": torch.zeros(3, 2).double()}, TypeError, "out has dtype"),
        (lambda: {"out": torch.zeros(2).expand(3, 2)}, ValueError, "expanded"),
        (lambda: {"out": torch.zeros(3, 2, requires_grad=True)}, ValueError, "for inference"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"table": torch.zeros(4, 2), "ids": torch.tensor([0, 1, 2])} | change()
    with pytest.raises(error, match=message):
        tlo.embedding_lookup(**arguments)


def test_validate_needs_no_data():
    table = torch.empty(10**12, 8, dtype=torch.int8, device="meta")
    result = tlo.validate(tlo.embedding_lookup, table, torch.tensor([[-1, 2]]))
    assert (result.shape, result.dtype, result.is_meta) == ((1, 2, 8), torch.int8, True)
    with pytest.raises(ValueError, match="out has shape"):
        tlo.validate(tlo.embedding_lookup, table, torch.tensor([1]), out=torch.empty(2, 8))


@pytest.mark.parametrize("call", [tlo.embedding_lookup, OP])
def test_jagged_ids(call):
    table = torch.randn(5, 3, requires_grad=True)
    pieces = [torch.tensor([1, 4, 1]), torch.tensor([0])]
    ids = torch.nested.nested_tensor(pieces, layout=torch.jagged)
    result = call(table, ids)
    assert result.shape == (*ids.shape, 3)
    for rows, piece in zip(result.unbind(), pieces, strict=True):
        assert torch.equal(rows, table[piece])
    result.values().sum().backward()
    assert table.grad[:, 0].tolist() == [1, 2, 0, 0, 1]
