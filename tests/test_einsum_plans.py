"""The order of the steps, and the printed plan."""

import math

import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops.contraction.parse import LETTERS


def equations(*arguments):
    return [step.equation for step in tlo.einsum_plan(*arguments).steps]


def test_three_matrices_are_multiplied_in_the_cheap_order():
    plan = tlo.einsum_plan("ij,jk,kl->il", (4096, 32), (32, 4096), (4096, 32))
    assert [step.shape for step in plan.steps] == [(32, 32), (4096, 32)]


def test_an_elementwise_product_is_not_stored():
    assert len(equations("bd,bd,bd->b", *[(1000, 64)] * 3)) == 1
    assert len(equations("bnd,bnd,d->bn", (10, 20, 64), (10, 20, 64), (64,))) == 1


def test_a_label_of_one_operand_is_summed_first():
    assert equations("ij,kl->ik", (9, 9), (9, 9)) == ["ij->i", "kl->k", "i,k->ik"]


def test_printed_plan():
    assert str(tlo.einsum_plan("ij,jk,k->i", torch.ones(30, 40), (40, 50), (50,))).splitlines() == [
        "ij,jk,k->i in torch.float32",
        "value  from  equation  shape  terms  engine",
        "3      1, 2  jk,k->j   [40]   2,000  kernel",
        "4      0, 3  ij,j->i   [30]   1,200  kernel",
    ]


def test_a_plan_shows_what_is_fused():
    ids = torch.full((8,), 99)  # Never read.
    vectors, matrices = (tlo.Rows(torch.ones(shape), ids) for shape in ((5, 4), (5, 4, 4)))
    plan = tlo.einsum_plan("bi,bij,bj->b", vectors, matrices, (8, 4))
    assert [(step.sources, step.equation, step.engine) for step in plan.steps] == [
        ((0,), "bi->bi", "lookup"),
        ((3, 1), "bi,bij->bj", "fused matrix"),
        ((4, 2), "bj,bj->b", "einsum"),
    ]
    integers = tlo.Rows(torch.ones(5, 4, dtype=torch.int32), ids)
    assert [x.engine for x in tlo.einsum_plan("bi,bi->b", integers, (8, 4)).steps] == ["einsum"]


@pytest.mark.parametrize(
    "shape, error", [(3, TypeError), ([2.0], TypeError), ("a", TypeError), ([-1], ValueError)]
)
def test_a_bad_shape_is_refused(shape, error):
    with pytest.raises(error, match="einsum_plan"):
        tlo.einsum_plan("i", shape)


def test_dozens_of_operands_get_a_cheap_order():
    """A lattice with a tensor at each point and a label on each edge, and its mirror image."""
    side = 5
    edges = {}
    terms = []
    for point in [(i, j) for i in range(side) for j in range(side)]:
        i, j = point
        around = [(i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
        links = [frozenset([point, other]) for other in around if set(other) <= set(range(side))]
        terms.append("".join(edges.setdefault(link, LETTERS[len(edges)]) for link in links))
    terms += terms
    operands = [torch.ones([2] * len(term), dtype=torch.float64) for term in terms]
    plan = tlo.einsum_plan(",".join(terms) + "->", *operands)
    assert max(math.prod(step.shape) for step in plan.steps) <= 2**12
    assert tlo.einsum(",".join(terms) + "->", *operands).item() == 2 ** len(edges)


def test_a_long_chain_of_matrices():
    matrices = [torch.randn(3, 3, dtype=torch.float64) / 1.5 for _ in range(40)]
    equation = ",".join(LETTERS[at : at + 2] for at in range(40))
    assert_close(tlo.einsum(equation, *matrices), torch.linalg.multi_dot(matrices))
