"""Lookups and bags of quantized tables, against NumPy."""

import numpy as np
import pytest
import torch
from membership import Membership, Sample, gradients
from torch.testing import assert_close

import torch_lookup_ops as tlo

EXACT = {"rtol": 0, "atol": 0}


def draw(shape, bits=8, signed=False, per="row", group_size=None, dtype=torch.float32):
    """A table, and its float32 values by the documented formula."""
    rng = np.random.default_rng(sum(shape) + bits)
    rows, width, low = shape[0], int(np.prod(shape[1:])), -(2 ** (bits - 1)) * signed
    codes = rng.integers(low, low + 2**bits, (rows, width)).astype(np.int8 if signed else np.uint8)
    size = (rows, -(-width // group_size)) if group_size else (rows,) if per == "row" else (1,)
    scale = (rng.uniform(-1, 2, size) / 2**bits).astype(np.float32)
    zero = rng.uniform(-5, 20, size).astype(np.float32)

    def spread(value):
        return value.repeat(group_size, 1)[:, :width] if group_size else value[:, None]

    values = (codes.astype(np.float32) - spread(zero)) * spread(scale)
    codes, scale, zero, values = map(torch.from_numpy, (codes, scale, zero, values))
    table = tlo.QuantizedTable.from_codes(
        codes.view(shape), scale, zero, bits=bits, group_size=group_size, dtype=dtype
    )
    return table, values.view(shape)


def pooled(values, ids, starts, reduce, weights=None, padding=None):
    result = np.zeros((len(starts) - 1, *values.shape[1:]))
    for bag in range(len(result)):
        entries = [at for at in range(starts[bag], starts[bag + 1]) if ids[at] != padding]
        rows = [values[ids[at]].double().numpy() for at in entries]
        if weights is not None:
            rows = [row * float(weights[at]) for row, at in zip(rows, entries, strict=True)]
        if rows:
            result[bag] = getattr(np, reduce)(rows, axis=0)
    return torch.from_numpy(result)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("groups", ["table", "row", 1, 5, 16, 32])
def test_every_width(backend, bits, signed, groups):
    ids, starts, weights = torch.randint(7, (12,)), [0, 0, 1, 5, 12], torch.randn(12)
    options = {"per": groups} if isinstance(groups, str) else {"group_size": groups}
    for width in (1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 64, 127, 128, 129, 143, 300):
        table, values = draw((7, width), bits, signed, **options)
        assert_close(tlo.embedding_lookup(table, ids), values[ids], **EXACT)
        for reduce in ("sum", "max"):
            factors = weights.clone().requires_grad_()
            result = tlo.embedding_bag(
                table, ids, torch.tensor(starts[:-1]), reduce=reduce, weights=factors
            )
            assert_close(result, pooled(values, ids, starts, reduce, weights).float())
            if reduce == "sum":
                result.sum().backward()
                assert_close(
                    factors.grad, values[ids].double().sum(1).float(), rtol=1e-5, atol=1e-4
                )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.half, torch.bfloat16])
@pytest.mark.parametrize("shape", [(6,), (6, 19), (6, 3, 7), (6, 2, 3, 5), (6, 0)], ids=str)
def test_ranks_and_dtypes(backend, shape, dtype):
    table, values = draw(shape, 4, dtype=dtype)
    assert (table.shape, table.dtype) == (shape, dtype)
    assert_close(table.dequantize(), values.to(dtype), **EXACT)
    for ids in (torch.tensor(2), torch.randint(6, (4, 3)).t(), torch.zeros(0, 2, dtype=torch.long)):
        assert_close(
            tlo.embedding_lookup(table, ids.to(torch.uint8)), values[ids].to(dtype), **EXACT
        )
    ids = torch.randint(6, (3, 4))
    tolerance = {"rtol": 1e-5, "atol": 1e-6} if dtype == torch.float64 else {}  # Sums are float32.
    for reduce in ("sum", "mean", "max"):
        expected = pooled(values, ids.view(-1), [0, 4, 8, 12], reduce, padding=1).to(dtype)
        result = tlo.embedding_bag(table, ids, reduce=reduce, padding_idx=1)
        assert_close(result, expected, **tolerance)


@pytest.mark.parametrize("policy", ["zero", "clamp", "wrap"])
def test_index_rule(backend, policy):
    table, values = draw((5, 20))
    ids = torch.tensor([[100, 104, 105], [99, -7, 2**40]])
    local = ids - 100
    rows = values[local % 5 if policy == "wrap" else local.clamp(0, 4)]
    if policy == "zero":
        rows[(local < 0) | (local > 4)] = 0
    options = {"row_offset": 100, "out_of_range": policy}
    assert_close(tlo.embedding_lookup(table, ids, **options), rows, **EXACT)
    assert_close(tlo.embedding_bag(table, ids, reduce="mean", **options), rows.mean(1))
    assert_close(tlo.embedding_bag(table, ids, reduce="max", **options), rows.amax(1))


def test_large_calls_do_not_depend_on_threads(threads):
    table, values = draw((300, 72), 4)
    ids, offsets = torch.randint(300, (9000,)), torch.tensor([0, 3, 3, 5000, 5600])
    results = []
    for count in (1, 3):
        threads(count)
        assert_close(tlo.embedding_lookup(table, ids), values[ids], **EXACT)
        results.append(tlo.embedding_bag(table, ids, offsets, reduce="mean"))
    assert_close(*results, **EXACT)
    assert_close(results[0], pooled(values, ids, [*offsets.tolist(), 9000], "mean").float())


@pytest.mark.parametrize("bits, group_size", [(8, None), (4, None), (4, 32)])
def test_the_ids_dtype_does_not_change_a_sum(bits, group_size):
    table, ids = tlo.quantize(torch.randn(99, 200), bits, group_size), torch.randint(99, (150, 9))
    narrow, wide = (tlo.embedding_bag(table, x, reduce="sum") for x in (ids.short(), ids))
    assert torch.equal(narrow, wide)


def test_out_and_jagged_ids():
    table, values = draw((5, 6))
    ids, out = torch.tensor([4, 0, 2]), torch.zeros(3, 6)
    assert tlo.embedding_lookup(table, ids, out=out) is out
    assert_close(out, values[ids], **EXACT)
    with pytest.raises(IndexError):
        tlo.embedding_lookup(table, torch.tensor([1, 1, 5]), out=out)
    assert_close(out, values[ids], **EXACT)
    with pytest.raises(TypeError, match="out has dtype"):
        tlo.embedding_lookup(table, ids, out=out.double())
    jagged = torch.nested.nested_tensor_from_jagged(ids, torch.tensor([0, 1, 3]))
    assert_close(tlo.embedding_lookup(table, jagged).values(), values[ids], **EXACT)
    assert_close(
        tlo.embedding_bag(table, jagged, reduce="sum"),
        pooled(values, ids, [0, 1, 3], "sum").float(),
    )


def test_bad_calls_are_explained(backend):
    table, _ = draw((5, 6))
    ids = torch.tensor([0, 5, 1])
    with pytest.raises(IndexError, match=r"embedding_lookup: ids\[1\] is 5, .* ids 0 to 4"):
        tlo.embedding_lookup(table, ids)
    for reduce in ("sum", "max"):
        with pytest.raises(IndexError, match=r"embedding_bag: ids\[1\] is 5"):
            tlo.embedding_bag(table, ids, reduce=reduce)
        for offsets in ([0, 2, 1], [1], [0, 4], []):
            with pytest.raises(ValueError, match="offsets"):
                tlo.embedding_bag(table, ids % 5, torch.tensor(offsets).long(), reduce=reduce)
    for call in (tlo.embedding_lookup, lambda *a, **k: tlo.embedding_bag(*a, reduce="sum", **k)):
        with pytest.raises(TypeError, match="integer dtype"):
            call(table, ids.float())
        for name, value in {"padding_idx": 5, "grad_layout": "x", "out_of_range": "x"}.items():
            with pytest.raises(ValueError, match=name):
                call(table, ids % 5, **{name: value})
    with pytest.raises(ValueError, match="weights has shape"):
        tlo.embedding_bag(table, (ids % 5).view(1, 3), reduce="sum", weights=torch.ones(3))
    table.packed = table.packed[:, :-4]
    with pytest.raises(ValueError, match="packed rows"):
        tlo.embedding_lookup(table, ids % 5)


def test_validate():
    table, _ = draw((5, 2, 3), dtype=torch.half)
    result = tlo.validate(tlo.embedding_bag, table, torch.full((4, 2), 99), reduce="max")
    assert (result.is_meta, result.shape, result.dtype) == (True, (4, 2, 3), torch.half)
    assert tlo.validate(tlo.embedding_lookup, table, torch.tensor([7])).shape == (1, 2, 3)


def test_compile(fresh_compiler):
    def call(table, ids, weights):
        rows = tlo.embedding_lookup(table, ids).sum(1)
        return rows + tlo.embedding_bag(table, ids, reduce="mean", weights=weights)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for table, values in (draw((5, 6)), draw((9, 8), 4, True, group_size=4)):
        ids, weights = torch.randint(5, (3, 4)), torch.randn(3, 4, requires_grad=True)
        expected = values[ids].sum(1) + (values[ids] * weights[..., None]).mean(1)
        result = compiled(table, ids, weights)
        assert_close(result, expected)
        assert_close(gradients(result, [weights]), gradients(expected, [weights]))
    with pytest.raises(IndexError, match="is 99"):
        compiled(table, torch.full((3, 4), 99), weights)


def weighted_bags(reduce):

    codes = torch.arange(-21, 21, dtype=torch.int8).view(7, 2, 3) * 5 % 13 - 6
    table = tlo.QuantizedTable.from_codes(codes, 0.25, bits=4)

    def call(ids, weights):
        mine = table.to("meta") if ids.is_meta else table
        return tlo.embedding_bag(mine, ids, reduce=reduce, weights=weights, padding_idx=3)

    def reference(ids, weights):
        return tlo.embedding_bag(codes * 0.25, ids, reduce=reduce, weights=weights, padding_idx=3)

    return Sample(reduce, lambda n: (torch.randint(7, (n, 4)), torch.randn(n, 4)), call), reference


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_derivatives_of_weights_match_a_float_table(backend, reduce):
    sample, reference = weighted_bags(reduce)
    ids, weights = sample.make(3)

    def derivatives(call):
        def loss(weights, ids=ids):
            return call(ids, weights).sin().sum()

        return (
            torch.func.grad(loss)(weights),
            torch.func.jacfwd(loss)(weights),
            torch.func.hessian(loss)(weights),
            torch.autograd.functional.hessian(loss, weights),
            torch.vmap(torch.func.grad(loss))(weights, ids),
        )

    assert_close(derivatives(sample.call), derivatives(reference))


@Membership.of([weighted_bags("mean")[0], weighted_bags("max")[0]])
class TestMembership:
    test_opcheck = Membership.test_opcheck
    test_inference_mode = Membership.test_inference_mode
    test_result_can_be_changed_in_place = Membership.test_result_can_be_changed_in_place


ROWS_EQUATIONS = {
    "bd,bkd->bk": lambda rows, x: (rows((19,), (5,)), rows((19,), (5, 4))),
    "bd,bkd->b": lambda rows, x: (x(5, 19), rows((19,), (5, 4))),
    "bk,bkij->bji": lambda rows, x: (x(5, 4), rows((3, 6), (5, 4))),
    "bd,bd,bd->bd": lambda rows, x: (rows((19,), (5,)), x(5, 19), rows((19,), (5,))),
    "bj,bij->bi": lambda rows, x: (x(50, 6), rows((3, 6), (50,))),
    "bd,nd->bn": lambda rows, x: (rows((19,), (5,)), x(3, 19)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("equation", ROWS_EQUATIONS)
def test_rows(backend, equation, dtype):
    def rows(row_shape, id_shape):
        table, values = draw((7, *row_shape), 4, group_size=8, dtype=dtype)
        ids = torch.randint(-1, 7, id_shape)
        expected = torch.cat([values, 0 * values[:1]])[ids].to(dtype)
        return tlo.Rows(table, ids + 3, row_offset=3, out_of_range="zero"), expected

    def x(*shape):
        return (torch.randn(shape, dtype=dtype, requires_grad=True),) * 2

    ours, plain = zip(*ROWS_EQUATIONS[equation](rows, x), strict=True)
    result, expected = tlo.einsum(equation, *ours), torch.einsum(equation, *plain)
    assert_close(result, expected)
    if expected.requires_grad:
        assert_close(gradients(result, plain), gradients(expected, plain))


def test_rows_compile_and_explain(fresh_compiler):
    def call(table, ids, x):
        return tlo.einsum("bd,bkd->bk", x, tlo.Rows(table, ids))

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for table, values in (draw((5, 6)), draw((9, 8), 4)):
        ids, x = torch.randint(5, (3, 4)), torch.randn(3, table.shape[1], requires_grad=True)
        result, expected = compiled(table, ids, x), torch.einsum("bd,bkd->bk", x, values[ids])
        assert_close((result, gradients(result, [x])), (expected, gradients(expected, [x])))
    assert tlo.validate(tlo.einsum, "bkd->bd", tlo.Rows(table, ids)).shape == (3, 8)
    with pytest.raises(IndexError, match="is 9, but the table holds ids 0 to 8"):
        call(table, torch.full((3, 4), 9), x)


def test_other_functions_see_the_values():
    table, values = draw((5, 6), 4)
    x = torch.randn(2, 6)
    for use in (
        lambda w: torch.nn.functional.linear(x, w),
        lambda w: x @ w.T,
        lambda w: torch.cat([w, x]),
        lambda w: w[1:4],
        lambda w: w[-2, 1:],
        lambda w: w[1::2, None, 3],
        lambda w: w[torch.tensor([[4], [-1]]), ..., :2],
        lambda w: w[torch.tensor([4, 1]), torch.tensor([0, 5])],
        lambda w: w[values[:, 0] > 0],
        lambda w: w[None, :0],
        lambda w: w[:0],
        lambda w: 1 - w * 2 + w / w.norm(),
        lambda w: w.unsqueeze(0).repeat(w.ndim, w.numel(), 1),
        lambda w: w.to(x.double())[0],
    ):
        assert_close(use(table), use(values))
    with pytest.raises(TypeError, match="read-only"):
        torch.nn.init.normal_(table)


def test_indexing_reads_only_the_rows_it_names():
    table, values = draw((1, 6))
    huge = tlo.QuantizedTable(table.packed.expand(2**50, -1), torch.Size([2**50, 6]), table.coding)
    for index in (0, (slice(1), slice(3)), torch.tensor([0, 0])):
        assert_close(huge[index], values[index])
