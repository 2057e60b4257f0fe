"""Small calls that are left to torch must mean what the kernels' do."""

import random

import numpy as np
import oracles
import pytest
import torch
from oracles import doubles
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops.ops import lookup


def test_a_lookup_has_the_kernels_bits(monkeypatch):
    rng, nodes = random.Random(0), set()
    for _ in range(200):
        rows, width = rng.choice([1, 3, 50]), rng.choice([0, 1, 7, 40])
        data = torch.randn(rows, width).to(rng.choice(oracles.FLOAT_DTYPES))
        table = oracles.restrided(data, rng).requires_grad_()
        ids = oracles.draw_indices(rng, rng.choice([(), (0,), (9,), (4, 125), (501,)]), 0, rows)
        padding, upstream = rng.choice([None, 0, -1]), torch.randn(*ids.shape, width).to(data.dtype)
        result = tlo.embedding_lookup(table, ids, padding_idx=padding)
        with monkeypatch.context() as patch:
            patch.setattr(lookup, "FEW_IDS", -1)
            expected = tlo.embedding_lookup(table, ids, padding_idx=padding)
        nodes.add(result.grad_fn.name())
        assert torch.equal(result, expected) and result.is_contiguous()
        grads = [torch.autograd.grad(y.mul_(2), table, upstream)[0] for y in (result, expected)]
        assert torch.equal(*grads)
    assert nodes == {"EmbeddingBackward0", "EmbeddingLookupBackward"}


@pytest.mark.parametrize("width", [0, 1, 3])
@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_a_bad_id_is_named(bad, width):
    with pytest.raises(IndexError, match=rf"ids\[1\] is {bad}, but the table holds ids 0 to 3"):
        tlo.embedding_lookup(torch.zeros(4, width, requires_grad=True), torch.tensor([0, bad]))


@pytest.mark.parametrize("kept", [0, 256])
@pytest.mark.parametrize("part", [slice(-4, None), slice(None, None, 300)])
@pytest.mark.parametrize("freed", [0, 1])
def test_freed_or_shrunk_storage_is_refused(freed, part, kept):
    tensors = torch.zeros(999, 3)[part].requires_grad_(), torch.zeros(999, dtype=torch.int64)[part]
    tensors[freed].untyped_storage().resize_(kept)
    with pytest.raises(ValueError, match="freed"):
        tlo.embedding_lookup(*tensors)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_ids_are_refused():
    ids = torch.nested.nested_tensor([torch.tensor([0, 1]), torch.tensor([1])])
    with pytest.raises(TypeError, match="jagged"):
        tlo.embedding_lookup(torch.zeros(3, 2, requires_grad=True), ids)


def test_the_table_may_change_before_backward():
    table = torch.zeros(3, 2, requires_grad=True)
    rows = tlo.embedding_lookup(table, torch.tensor([2, 2]))
    table.detach().add_(1)
    rows.sum().backward()
    assert table.grad.tolist() == [[0, 0], [0, 0], [2, 2]]


def own_operators(function, *args):
    """Those in the forward graph."""
    found = set()

    def note(graph, _):
        targets = [node.target for node in graph.graph.nodes]
        found.update(x.name() for x in targets if getattr(x, "namespace", "") == "torch_lookup_ops")
        return graph

    torch.compile(function, backend=aot_autograd(fw_compiler=note), dynamic=False)(*args)
    return {name.partition("::")[2] for name in found}


@pytest.mark.parametrize("count, expected", [(8, "embedding_lookup"), (9000, "_contract_rows")])
def test_a_graph_keeps_only_the_lookup_of_a_small_call(count, expected, fresh_compiler):
    def scores(vectors, table, ids):
        return tlo.einsum("bd,bkd->bk", vectors, tlo.Rows(table, ids))

    args = torch.randn(2, 16), torch.randn(5, 16), torch.randint(5, (2, count))
    assert own_operators(scores, *args) == {expected}


@pytest.mark.parametrize(
    "equation, shapes",
    [("i,i->", [[257], [257]]), ("ij->j", [[257, 2]]), ("i,j->ij", [[2], [257]])],
)
def test_long_sums_stay_on_the_kernels(equation, shapes, fresh_compiler):
    operands = [torch.ones(shape) for shape in shapes]
    assert own_operators(lambda *xs: tlo.einsum(equation, *xs), *operands) == {"_contract"}


def test_a_compiled_half_gradient_is_summed_in_float32(fresh_compiler):
    a, b = torch.ones(2, dtype=torch.half, requires_grad=True), torch.tensor([300, -300]).half()
    outer = torch.compile(lambda: tlo.einsum("i,j->ij", a, b), backend="aot_eager")()
    outer.backward(torch.full_like(outer, 300))
    assert a.grad.tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_compiled_steps_against_numpy(dtype, backend_name, fresh_compiler):
    def steps(a, b):
        return [tlo.einsum(equation, *(a, b)[: equation.count(",") + 1]) for equation in equations]

    equations = ["ij,jk->ki", "ij,jk->", "ij->ij", "ij->ji", "ij,jj->i"]
    a, b = (oracles.small_integers((rows, 90), dtype).requires_grad_() for rows in (3, 90))
    results = torch.compile(steps, backend=backend_name, fullgraph=True)(a, b)
    for equation, result in zip(equations, results, strict=True):
        expected = np.einsum(equation, *map(doubles, (a, b)[: equation.count(",") + 1]))
        assert torch.equal(result, torch.as_tensor(expected).to(dtype))
        assert result.is_contiguous() and result.data_ptr() != a.data_ptr()
    upstream = oracles.small_integers(results[0].shape, dtype)
    (grad,) = torch.autograd.grad(results[0], a, upstream)
    assert_close(
        grad, torch.from_numpy(doubles(upstream).T @ doubles(b).T).to(dtype), rtol=0, atol=0
    )


def test_a_compiled_call_keeps_row_gradients_and_errors(fresh_compiler):
    @torch.compile(fullgraph=True)
    def loss(ids):
        return tlo.einsum("d,kd->", torch.ones(4), tlo.Rows(table, ids, grad_layout="rows"))

    table = torch.nn.Parameter(torch.zeros(3, 4))
    loss(torch.tensor([2, 2])).backward()
    assert isinstance(table.grad, tlo.RowGrad) and table.grad.to_dense()[:, 0].tolist() == [0, 0, 2]
    with pytest.raises(IndexError, match=r"ids\[1\] is 3"):
        loss(torch.tensor([2, 3]))
