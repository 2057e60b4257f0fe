"""The gradient of a table of matrices that were multiplied by vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import holds_data
from ..backends import backend_for
from ..backends.types import Bags, accumulator_of
from ..checks import check_floats, check_shape
from .bag_products import table_gradient
from .bag_rules import BAGS_SCHEMA, BagOperator, check_bags
from .operator import Spec


def outer_gradient(
    left: Tensor, right: Tensor, table: Tensor | Spec, grad_layout: str, bags: Bags
) -> Tensor:
    """Each row gets the outer products of `left[e]` and `right[e]` for the ids `e` that name it.

    Bags hold one id each. The result cannot be differentiated.
    """
    if all(map(holds_data, (left, right, bags.ids))):
        groups = backend_for(right).group(right, None, bags, table.shape[0])
        sums, rows = backend_for(right).outer_sums(left, groups), groups.rows
    else:
        sums, rows = _outer_sums(left, right, table.shape[0], *bags)
    named = Bags(rows.unsqueeze(1), out_of_range="zero")
    sums = sums.view(sums.shape[0], *table.shape[1:])
    return table_gradient(sums, None, table, (grad_layout, False), named)


class OuterSums(BagOperator):
    """For graphs, whose sizes cannot depend on the ids: spare sums are zero, and of row -1."""

    schema = (
        f"_outer_sums(Tensor left, Tensor right, SymInt rows, {BAGS_SCHEMA}) -> (Tensor, Tensor)"
    )
    differentiable = ()

    def table_rows(self, *args: Any) -> int:
        return args[2]

    def check(
        self, left: Tensor, right: Tensor, rows: int, ids: Tensor, *rule: Any
    ) -> Sequence[int]:
        check_bags(right, None, Bags(ids, *rule))
        for vectors in (left, right):
            check_floats("einsum", "a factor", vectors)
            check_shape("einsum", "a factor", vectors, (ids.numel(), vectors.shape[-1]))
        return torch.sym_min(rows, ids.numel()), left.shape[1], right.shape[1]

    def fake(self, *args: Any) -> tuple[Tensor, Tensor]:
        sums = args[1].new_empty(self.check(*args), dtype=accumulator_of(args[1].dtype))
        return sums, sums.new_empty(sums.shape[0], dtype=torch.int64)

    def compute(self, left: Tensor, right: Tensor, rows: int, *args: Any) -> tuple[Tensor, Tensor]:
        backend, bags = backend_for(right), Bags(*args)
        groups = backend.group(right, None, bags, rows)
        spare = (0, min(rows, bags.ids.numel()) - groups.rows.shape[0])
        starts = pad(groups.starts, spare, value=groups.sources.shape[0])
        groups = groups._replace(rows=pad(groups.rows, spare, value=-1), starts=starts)
        return backend.outer_sums(left, groups), groups.rows


_outer_sums = OuterSums()
