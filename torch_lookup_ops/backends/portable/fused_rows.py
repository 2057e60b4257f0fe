"""Products of looked-up rows and of looked-up matrices."""

import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..types import Bags, Factor, RowSums, accumulator_of
from .quantized import decoded_entries
from .rows import accepted_rows, bag_of_entries, read_rows, weighted_rows

# Matrices are copied, or outer products formed, about this many elements at a time.
_PIECE = 1 << 20


def _pieces(count: int, elements: int) -> Iterator[slice]:
    step = max(1, _PIECE // max(elements, 1))
    return (slice(first, first + step) for first in range(0, count, step))


def _rows(factor: Factor, weights: Tensor | None = None) -> Tensor:
    table, bags = factor.table, Bags(factor.ids, None, *factor[2:4])
    if factor.coding is not None:
        table, bags = decoded_entries(table, factor.coding, bags)
    return weighted_rows(table, accepted_rows(bags, table.shape[0]), weights)


def row_products(factors: Sequence[Factor]) -> Tensor:
    return functools.reduce(Tensor.mul_, map(_rows, factors))


def product_dots(factors: Sequence[Factor]) -> Tensor:
    vectors, rows = row_products(factors[:-1]), _rows(factors[-1])
    bags, width = vectors.shape
    products = rows.view(bags, rows.shape[0] // max(bags, 1), width).mul_(vectors.unsqueeze(1))
    return products.sum(2).view(factors[-1].ids.shape).detach()


def weighted_sums(factor: Factor, weights: Tensor | None) -> Tensor:
    rows = _rows(factor, weights)
    return rows.view(Bags(factor.ids).total, factor.ids.shape[-1], rows.shape[1]).sum(1)


def matrix_products(table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
    rows, vectors = accepted_rows(bags, table.shape[0]), vectors.to(accumulator_of(table.dtype))
    result = vectors.new_empty(vectors.shape[0], table.shape[1])
    for piece in _pieces(rows.shape[0], table.shape[1] * table.shape[2]):
        result[piece] = (read_rows(table, rows[piece]) * vectors[piece, None]).sum(2)
    return result


def outer_sums(left: Tensor, groups: RowSums) -> Tensor:
    right = groups.values.to(accumulator_of(groups.values.dtype))
    sums = right.new_zeros(groups.starts.shape[0] - 1, left.shape[1], right.shape[1])
    targets = bag_of_entries(groups.starts, groups.sources.shape[0])
    for piece in _pieces(targets.shape[0], left.shape[1] * right.shape[1]):
        sources = groups.sources[piece]
        products = left[sources].to(right.dtype).unsqueeze(2) * right[sources].unsqueeze(1)
        sums.index_put_((targets[piece],), products, accumulate=True)
    return sums
