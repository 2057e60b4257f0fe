import random

import numpy as np
import pytest
import torch
from oracles import (
    FLOAT_DTYPES,
    POLICIES,
    doubles,
    draw_indices,
    resolve,
    restrided,
    rounded,
    small_integers,
)
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops import Rows

pytestmark = pytest.mark.usefixtures("always_fused")
ROWS = 7
# A looked-up operand is written ids|row.
FUSED = [
    "b|d,b|d->b",
    "bd,bk|d->bk",
    "b|d,bk|d->bk",
    "kb|d,db->kb",
    "d,bk|d->kb",
    "b|d,b|d,b|d->b",
    "b|d,b|d,bk|d->bk",
    "b|d,b|d,d,bk|d->bk",
    "b|hd,bk|hd->bk",
    "bd,bk,bk|d->bk",
    "be,ed,bk|d->bk",
    "bd,bk|d->b",
    "bk,bk|d->bd",
    "k,kb|hd->bhd",
    "bk|d->bd",
    "bk,bk|d,de->be",
    "b|ij,bj->bi",
    "bi,b|ij->bj",
    "btj,b|ij->bti",
    "bj,bk|ij->bki",
    "b|hij,bij->bh",
    "b|i,b|ij,b|j->b",
    "b|i,b|ij,bk|j->bk",
    "bi,b|ir,b|rj->bj",
]
OTHERS = [
    "b|d,bk|d->bkd",
    "b|d,b|d,b|d,b|d,b|d->b",
    "b|d,k|d->bk",
    "b|hd,b|dh->b",
    "bk|d->bkd",
    "b|ii->b",
    "bk|,bk|d->bd",
    "|d,b|d->bb",
    "b|d,bk|d->",
]


def terms_of(equation):
    inputs, output = equation.split("->")
    return inputs.split(","), output


def plain(equation):
    return equation.replace("|", "")


def draw_operand(rng, term, sizes, dtype):
    """A tensor or Rows of small integers, with random options, strides and broadcast axes."""
    sizes = {label: 1 if rng.random() < 0.05 else size for label, size in sizes.items()}
    *entry, row = [[sizes[label] for label in labels] for labels in term.split("|")]
    if not entry:
        return restrided(small_integers(row, dtype), rng).requires_grad_(rng.random() < 0.8)
    table = restrided(small_integers([ROWS, *row], dtype), rng).requires_grad_(rng.random() < 0.8)
    policy, offset = rng.choice(POLICIES), rng.choice([0, 0, 3])
    beyond = 0 if policy == "error" else 2
    return Rows(
        table,
        draw_indices(rng, entry[0], offset - beyond, offset + ROWS + beyond),
        row_offset=offset,
        out_of_range=policy,
        padding_idx=rng.choice([None, offset + 1]),
        grad_layout=rng.choice(["dense", "rows", "coo"]),
        scale_grad_by_freq=dtype == torch.float64 and rng.random() < 0.3,
    )


def named_rows(rows):
    return resolve(rows.ids, ROWS, rows.options["out_of_range"], rows.options["row_offset"])


def as_array(operand):
    if not isinstance(operand, Rows):
        return doubles(operand)
    table = doubles(operand.table)
    return np.concatenate([table, np.zeros_like(table[:1])])[named_rows(operand)]


def numpy_einsum(inputs, output, arrays):
    """A repeated output label becomes a product with the identity."""
    inputs, arrays, labels = list(inputs), list(arrays), ""
    for label in output:
        if label in labels:
            size = max(
                a.shape[t.index(label)] for t, a in zip(inputs, arrays, strict=True) if label in t
            )
            inputs.append(label + label.upper())
            arrays.append(np.eye(size))
        labels += label.upper() if label in labels else label
    return np.einsum(f"{','.join(inputs)}->{labels}", *arrays)


def numpy_gradient(inputs, output, arrays, upstream, at, operand):
    term, shape = inputs[at], arrays[at].shape
    arrays = [*arrays[:at], np.ones(shape), *arrays[at + 1 :], upstream]
    gradient = numpy_einsum([*inputs, output], term, arrays)
    gradient = gradient.sum(tuple(a for a, n in enumerate(shape) if n == 1), keepdims=True)
    if not isinstance(operand, Rows):
        return gradient
    named, ids = named_rows(operand), operand.ids.numpy()
    kept = (named >= 0) & (ids != operand.options["padding_idx"])
    sums = np.zeros(operand.table.shape)
    np.add.at(sums, named[kept], gradient[kept])
    if operand.options["scale_grad_by_freq"]:
        sums = (sums.T / np.maximum(np.bincount(named[kept], minlength=ROWS), 1)).T
    return sums


def check(equation, operands):
    """Sums of small integers are exact, so half types must give the answer rounded once."""
    inputs, output = terms_of(plain(equation))
    arrays = list(map(as_array, operands))
    result = tlo.einsum(plain(equation), *operands)
    assert result.is_contiguous()
    expected = rounded(numpy_einsum(inputs, output, arrays), result.dtype)
    np.testing.assert_array_equal(doubles(result), expected, equation, strict=True)
    upstream = small_integers(result.shape, result.dtype)
    for at, operand in enumerate(operands):
        leaf = operand.table if isinstance(operand, Rows) else operand
        if leaf.requires_grad:
            (gradient,) = torch.autograd.grad(result, leaf, upstream, retain_graph=True)
            expected = numpy_gradient(inputs, output, arrays, doubles(upstream), at, operand)
            # A step that looks up first rounds the gradient of its rows, as a lookup does.
            slack = torch.finfo(leaf.dtype).eps * np.abs(expected).max(initial=1) * 2
            np.testing.assert_allclose(doubles(gradient), expected, 0, slack, err_msg=equation)
            if isinstance(operand, Rows):
                layout = "rows" if isinstance(gradient, tlo.RowGrad) else "dense"
                assert ("coo" if gradient.is_sparse else layout) == operand.options["grad_layout"]
    return result


@pytest.mark.parametrize("equation", FUSED + OTHERS)
def test_each_class_against_numpy(equation, backend):
    rng = random.Random(equation)
    for dtype in FLOAT_DTYPES:
        sizes = {label: rng.choice([2, 3, 5]) for label in "bkhter"}
        sizes |= {label: rng.choice([3, 6, 8, 16, 21, 70]) for label in "dij"}
        operands = [draw_operand(rng, term, sizes, dtype) for term in terms_of(equation)[0]]
        assert check(equation, operands).dtype == dtype


@pytest.mark.parametrize("equation", FUSED + OTHERS)
def test_small_calls_which_look_up_first(equation, monkeypatch):
    monkeypatch.undo()
    test_each_class_against_numpy(equation, "cpu")


def test_random_equations_against_numpy(backend):
    rng = random.Random(0)
    for _ in range(400):
        terms = []
        for _ in range(rng.randint(1, 4)):
            entry, row = (rng.sample(labels, rng.choice([0, 1, 1, 2])) for labels in ("bk", "de"))
            labels = "".join(entry + row)
            if rng.random() < 0.2:
                labels = "".join(rng.choices("bkde", k=len(labels)))
            cut = "|" if rng.random() < 0.6 else ""
            terms.append(labels[: len(entry)] + cut + labels[len(entry) :])
        used = sorted(set("".join(terms)) - {"|"})
        output = "".join(rng.sample(used, rng.randint(0, len(used))))
        sizes = {label: rng.choices([0, 1, 2, 3, 5], [1, 2, 9, 9, 9])[0] for label in "bkde"}
        if any(len(set(term)) < len(term) - 1 for term in terms):
            continue
        dtypes = rng.choices(FLOAT_DTYPES, [6, 2, 1, 1], k=len(terms))
        operands = [draw_operand(rng, t, sizes, d) for t, d in zip(terms, dtypes, strict=True)]
        check(f"{','.join(terms)}->{output}", operands)


def simple_operands(equation, sizes, rows=ROWS, make=torch.randn, **options):
    operands = []
    for term in terms_of(equation)[0]:
        *entry, row = [[sizes[label] for label in labels] for labels in term.split("|")]
        leaf = make([rows] * len(entry) + row).requires_grad_()
        operands.append(Rows(leaf, torch.randint(rows, entry[0]), **options) if entry else leaf)
    return operands


def leaves_of(operands):
    return [each.table if isinstance(each, Rows) else each for each in operands]


LONG = [
    ("b|d,b|d,bk|d->bk", {"b": 701, "k": 3, "d": 40}),
    ("b|d,bk|d->bk", {"b": 3, "k": 1500, "d": 40}),
    ("b|d,b|d,b|d->b", {"b": 1301, "d": 1100}),
    ("b|ij,bj->bi", {"b": 1500, "i": 9, "j": 70}),
    ("b|ji,bj->bi", {"b": 41, "i": 67, "j": 300}),
    ("b|ij,bj->bi", {"b": 9, "i": 3, "j": 8195}),
    ("b|d,bk|d->bk", {"b": 3, "k": 2, "d": 20001}),
]


@pytest.mark.parametrize("equation, sizes", LONG)
def test_many_blocks_and_threads(equation, sizes, threads):
    threads(4)
    check(equation, simple_operands(equation, sizes, make=lambda s: small_integers(s, torch.float)))
    operands, runs = simple_operands(equation, sizes), []
    for count in (1, 4):
        threads(count)
        result = tlo.einsum(plain(equation), *operands)
        runs.append((result, *torch.autograd.grad(result.sum(), leaves_of(operands))))
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("equation", ["bd,bd->b", "bid,bd->bi", "bdi,bd->bi"])
@pytest.mark.parametrize("step", [1, 2])
def test_long_rows_are_summed_accurately(equation, step):
    sizes = {"b": 2, "i": 2, "d": 1_000_000}
    *shape, last = [sizes[label] for label in equation.partition(",")[0]]
    rows = Rows(torch.ones(*shape, last * step)[..., ::step], torch.tensor([1, 0]))
    result = tlo.einsum(equation, rows, torch.full((2, sizes["d"]), 0.1))
    assert_close(result, torch.full_like(result, 100_000), rtol=3e-6, atol=0)


@pytest.mark.parametrize("equation", ["bij,bj->bi", "bji,bj->bi"])
def test_a_matrix_of_several_blocks_each_way(equation):
    shape = [{"b": 1, "i": 514, "j": 4099}[label] for label in equation[:3]]
    rows = Rows(small_integers(shape, torch.float), torch.zeros(5, dtype=torch.int64))
    check(equation, [rows, small_integers((5, 4099), torch.float)])


def largest_allocation(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


SIZES = {"b": 64, "k": 16, "t": 2, "h": 2, "e": 2, "r": 8, "d": 64, "i": 32, "j": 32}


@pytest.mark.parametrize("equation", FUSED)
def test_forward_stores_no_rows(equation):
    operands = simple_operands(equation, SIZES)
    rows_bytes = max(each.shape.numel() * 4 for each in operands if isinstance(each, Rows))
    assert largest_allocation(lambda: tlo.einsum(plain(equation), *operands)) <= rows_bytes / 8


def test_neither_direction_copies_a_matrix_per_vector():
    table, x = torch.zeros(2000, 64, 64, requires_grad=True), torch.randn(8192, 64)
    matrices = Rows(table, torch.randint(16, (8192,)), grad_layout="rows")
    largest = largest_allocation(lambda: tlo.einsum("bij,bj->bi", matrices, x).sum().backward())
    assert largest <= matrices.shape.numel() * 4 / 8


CLASSES = ["b|d,b|d,bk|d->bk", "bk,bk|d->bd", "b|i,b|ij,b|j->b", "b|d,k|d->bk"]


def looked_up(operands):
    return [each.lookup() if isinstance(each, Rows) else each for each in operands]


@pytest.mark.parametrize("equation", CLASSES)
def test_autocast_and_validate(equation):
    operands = simple_operands(equation, SIZES, make=lambda s: small_integers(s, torch.float))
    with torch.autocast("cpu"):
        assert check(equation, operands).dtype == torch.bfloat16
    meta = tlo.validate(tlo.einsum, plain(equation), *operands)
    expected = torch.einsum(plain(equation), *looked_up(operands))
    assert (meta.is_meta, meta.shape, meta.dtype) == (True, expected.shape, expected.dtype)


@pytest.mark.parametrize("equation", ["bd,bk|d->bk", "bk,bk|d->bd", "bj,b|ij->bi"])
@pytest.mark.parametrize(
    "other, table, promoted",
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float64, torch.float32, torch.float64),
        (torch.bool, torch.float16, torch.float16),
        (torch.int32, torch.int8, torch.int32),
        (torch.float32, torch.complex64, torch.complex64),
    ],
)
def test_dtypes_promote(equation, other, table, promoted, backend):
    x, rows = simple_operands(equation, SIZES, make=lambda s: torch.randint(20, s).float())
    x, rows = x.detach().to(other), Rows(rows.table.detach().to(table), rows.ids)
    expected = torch.einsum(plain(equation), x.to(promoted), rows.lookup().to(promoted))
    assert_close(tlo.einsum(plain(equation), x, rows), expected, rtol=0, atol=0)


def test_a_frequent_id_is_summed_in_float32(backend):
    for equation, shape in (("bd,bd->b", (2, 2)), ("bij,bj->bi", (2, 2, 2))):
        table = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
        rows = Rows(table, torch.zeros(20_000, dtype=torch.uint8))
        tlo.einsum(equation, rows, torch.ones(20_000, 2, dtype=torch.bfloat16)).sum().backward()
        assert (table.grad[0] == 19_968).all()


@pytest.mark.parametrize("equation", [*CLASSES, "bk|d,kb|d->bk"])
def test_a_bad_id_is_named_where_the_caller_put_it(equation, backend):
    operands = simple_operands(equation, SIZES)
    for rows in (each for each in operands if isinstance(each, Rows)):
        rows.ids.view(-1)[5] = 2**32 + 1
        with pytest.raises(IndexError, match=r"ids\[(0, )?5\] is 4294967297, .* ids 0 to 6"):
            tlo.einsum(plain(equation), *operands)
        rows.ids.view(-1)[5] = 0


def test_ids_are_checked_when_they_broadcast_or_the_result_is_empty(backend):
    table = torch.randn(4, 3)
    for length in (0, 5):
        others = Rows(table, torch.zeros(2, length, dtype=torch.int64))
        with pytest.raises(IndexError, match=r"ids\[1, 0\] is 4"):
            tlo.einsum("bkd,bkd->bk", Rows(table, torch.tensor([[0], [4]])), others)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"table": [[1.0]]}, TypeError, "table must be a tensor"),
        ({"table": torch.zeros(4, 2)}, ValueError, "label 'd' has size 2 .* size 3"),
        ({"ids": torch.zeros(2)}, TypeError, "ids must have an integer dtype"),
        ({"ids": torch.zeros(2, 2, dtype=torch.int64)}, ValueError, "needs rank 2"),
        ({"out_of_range": "skip"}, ValueError, "out_of_range is 'skip'"),
        ({"padding_idx": 4}, ValueError, "padding_idx is 4"),
        ({"row_offset": 0.0}, TypeError, "row_offset must be an integer"),
        ({"row_offset": torch.tensor(0)}, TypeError, "row_offset must be an integer"),
        ({"grad_layout": "csr"}, ValueError, "grad_layout is 'csr'"),
    ],
)
def test_bad_arguments(change, error, message, monkeypatch):
    monkeypatch.undo()  # A small call tries both shortcuts.
    good = {"table": torch.zeros(4, 3), "ids": torch.tensor([0, 1])}
    tlo.einsum("bd,bd->b", Rows(**good), torch.zeros(2, 3))
    with pytest.raises(error, match=message):
        tlo.einsum("bd,bd->b", Rows(**good | change), torch.zeros(2, 3))
    with pytest.raises(error, match=message):
        tlo.validate(tlo.einsum, "bd,bd->b", Rows(**good | change), torch.zeros(2, 3))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"kind": "lookup"}, ValueError, "kind is 'lookup'"),
        ({"kind": "sum"}, ValueError, "form of a 'sum' step"),
        ({"kind": "product"}, ValueError, "form of a 'product' step"),
        ({"kind": "matrix"}, ValueError, "form of a 'matrix' step"),
        ({"equation": "bd,bkd->kb"}, ValueError, "form of a 'dots' step"),
        ({"equation": "bd,bkd->bx"}, ValueError, "do not fit the labels"),
        ({"equation": "kd,bkd->kb"}, ValueError, "do not fit the labels"),
        ({"policy": "skip"}, ValueError, "out_of_range is 'skip'"),
        ({"dtype": torch.complex64}, TypeError, "cannot give torch.complex64"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_operator_of_a_step_checks_it(change, error, message, device):
    def step(kind="dots", equation="bd,bkd->bk", policy="error", dtype=torch.float32):
        x, table = torch.ones(2, 3, device=device), torch.ones(4, 3, device=device)
        ids = torch.zeros(2, 5, dtype=torch.int64, device=device)
        pairs = [(x, None), (table, ids), (None, None), (None, None)]
        slots = [each for pair in pairs for each in (*pair, 0, policy, None, "dense", False)]
        return torch.ops.torch_lookup_ops._contract_rows(*slots, kind, equation, dtype)

    assert step().shape == (2, 5)
    with pytest.raises(error, match=message):
        step(**change)


@pytest.mark.parametrize(
    "equation, layout, compiler",
    [
        ("b|i,b|ij,bk|j->bk", "rows", "inductor"),
        ("b|d,b|d,bk|d->bk", "coo", "aot_eager"),
        ("bk,bk|d->bd", "rows", "aot_eager"),
    ],
)
def test_compiled_gradients_stay_sparse(equation, layout, compiler, fresh_compiler):
    operands = simple_operands(equation, SIZES, 100, grad_layout=layout, padding_idx=-1)
    module, leaves = tlo.nn.Einsum(plain(equation)), leaves_of(operands)
    compiled = torch.compile(module, fullgraph=True, backend=compiler)
    ours, eager = (torch.autograd.grad(f(*operands).sum(), leaves) for f in (compiled, module))
    for gradient, expected in zip(ours, eager, strict=True):
        assert (type(gradient), gradient.layout) == (type(expected), expected.layout)
        assert_close(gradient.to_dense(), expected.to_dense())
    operands[-1].ids[2, 3] = 100
    with pytest.raises(IndexError, match=r"ids\[2, 3\] is 100"):
        compiled(*operands)


def test_padding_gives_its_row_but_has_no_derivative():
    table, ids, x = torch.ones(3, 2), torch.tensor([0, 1]), torch.ones(2, 2)

    def score(table):
        return tlo.einsum("bd,bd->b", Rows(table, ids, padding_idx=1), x)

    value, slope = torch.func.jvp(score, (table,), (table,))
    assert (value.tolist(), slope.tolist()) == ([2, 2], [2, 0])


@pytest.mark.filterwarnings("ignore:`torch.jit.trace`")
def test_other_forms_of_call():
    def score(table, ids, x):
        return tlo.einsum(Rows(table, ids), [0, 1], x, [0, 1], [0])

    table, ids, x = torch.randn(4, 3), torch.tensor([3, 1]), torch.randn(2, 3)
    expected = (table[ids] * x).sum(1)
    assert_close(score(table, ids, x), expected)
    assert_close(torch.fx.symbolic_trace(score)(table, ids, x), expected)
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.trace(score, (table, ids[:1], x[:1]))(table, ids, x), expected)
    assert_close(tlo.einsum("bd,bd->b", [Rows(table, ids), x]), expected)
