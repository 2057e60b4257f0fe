"""Products of looked-up rows and of looked-up matrices."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...indexing import POLICIES
from ..types import Bags, Factor, RowSums
from .bags import group
from .calls import coding_number, native, summable

_row_products = native("row_products")
_product_dots = native("product_dots")
_weighted_sums = native("weighted_sums")
_matrix_products = native("matrix_products")
_outer_sums = native("outer_sums")


def _factor_arguments(factors: Sequence[Factor]) -> tuple[Any, ...]:
    tables, ids, row_offsets, policies, codings = zip(*factors, strict=True)
    numbers = [0 if coding is None else coding_number(coding) for coding in codings]
    return tables, numbers, ids, row_offsets, [POLICIES[policy] for policy in policies]


def row_products(factors: Sequence[Factor]) -> Tensor:
    return _row_products(*_factor_arguments(factors))


def product_dots(factors: Sequence[Factor]) -> Tensor:
    return _product_dots(*_factor_arguments(factors))


def weighted_sums(factor: Factor, weights: Tensor | None) -> Tensor:
    count = Bags(factor.ids).total
    return _weighted_sums(*_factor_arguments([factor]), summable(weights, factor.table), count)


def matrix_products(table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
    groups = group(summable(vectors, table), None, bags, table.shape[0])
    return _matrix_products(table, groups.values, groups.rows, groups.starts, groups.sources)


def outer_sums(left: Tensor, groups: RowSums) -> Tensor:
    right = groups.values
    return _outer_sums(summable(left, right), summable(right, right), groups.starts, groups.sources)
