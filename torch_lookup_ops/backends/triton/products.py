"""Multiplies each entry's row by its bag's vectors, and keeps the products or their sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..coding import Coding
from ..types import Bags, Factor, accumulator_of
from .bags import bag_terms
from .grouping import judge_ids
from .launch import blocks, constant, empty, launch
from .layouts import block_of, tile_of
from .numbers import float_of
from .pooling import Terms, Tile
from .resolve import Ids, ids_of, require_accepted, rows_of
from .segments import Segments, segment_of
from .tables import Codes, Table, codes_of, read_rows, stored_rows, table_of, write_rows
from .tape import taped


class _Vectors(NamedTuple):
    """Bag b has row ids[b] of `table`, or row b if there are no ids."""

    table: Table | Codes
    ids: Ids | None
    has_ids: tl.constexpr


class _Product(NamedTuple):
    """Entry e stands for its row of `terms`, times the `count` vectors of its bag."""

    terms: Terms
    vectors: Any
    count: tl.constexpr

    @classmethod
    def of(cls, terms: Terms, *vectors: _Vectors) -> "_Product":
        count = constant(len(vectors))
        return cls(terms, (*vectors, count), count)  # Both tuples must end with a constexpr.


def _product_of(factors: Sequence[Factor]) -> tuple[_Product, Tensor | None]:
    """The product of `factors`, the last of which has the entries, and the verdict on all ids."""
    looked_up, verdict = [], None
    entries, bags = factors[-1].ids.numel(), factors[0].ids.numel()
    for data, indices, row_offset, policy, coding in factors:
        table = stored_rows(data, coding)
        ids = ids_of(Bags(indices, None, row_offset, policy), data.shape[0], verdict=verdict)
        verdict = verdict if ids.verdict is None else ids.verdict
        if entries == 0 or table.width == 0:
            judge_ids(ids, indices.numel())
        looked_up.append(_Vectors(table, ids, constant(True)))
    segments = Segments(None, entries // max(bags, 1), bags, entries)
    return _Product.of(Terms(table, ids, None, segments), *looked_up[:-1]), verdict


@triton.jit
def _products(
    product: _Product, entries: tl.tensor, bags: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """A tile of products. An entry without a row gives zeros, whatever its vectors hold."""
    exists = entries < product.terms.segments.entries
    rows = rows_of(product.terms.ids, entries, exists)
    values = tl.full((1, 1), 1, float_of(product.terms.table.precision))
    for at in tl.static_range(product.count):
        own = bags
        if product.vectors[at].has_ids:
            own = rows_of(product.vectors[at].ids, bags, exists)
        own = tl.where(rows >= 0, own, -1)[:, None]
        values = values * read_rows(product.vectors[at].table, own, columns).to(values.dtype)
    return values * read_rows(product.terms.table, rows[:, None], columns)


@triton.jit
def _write_products(
    product: _Product, result: Table, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each bag has one entry."""
    entries, columns = tile_of(result.width, ENTRIES, COLUMNS)
    values = _products(product, entries, entries, columns[None, :])
    entries = tl.where(entries < product.terms.segments.entries, entries, -1)
    write_rows(result, entries[:, None], columns[None, :], values)


@triton.jit
def _write_dots(
    product: _Product, result: tl.tensor, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    entries = block_of(tl.program_id(0), ENTRIES)
    bags = segment_of(product.terms.segments, entries)
    sums = tl.full((ENTRIES, COLUMNS), 0, float_of(product.terms.table.precision))
    done = tl.full((), 0, tl.int64)
    while done < product.terms.table.width:
        sums += _products(product, entries, bags, done + tl.arange(0, COLUMNS)[None, :])
        done += COLUMNS
    tl.store(result + entries, tl.sum(sums, 1), mask=entries < product.terms.segments.entries)


def _elementwise(factors: Sequence[Factor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    product, verdict = _product_of(factors)
    table, entries = product.terms.table, product.terms.segments.entries
    result, tile = empty(table.data, (*shape, table.width), dtype), Tile.of(table.width, 1)
    arguments = product, table_of(result.view(entries, table.width)), tile.segments, tile.columns
    programs = tile.programs(entries, table.width)
    launch(_write_products, programs, *arguments, num_warps=tile.warps)
    require_accepted(verdict)
    return result


def _dots(product: _Product, verdict: Tensor | None, shape: Sequence[int]) -> Tensor:
    table, tile = product.terms.table, Tile.of(product.terms.table.width, 1)
    result = empty(table.data, shape, accumulator_of(table.data.dtype))
    arguments = product, result, tile.segments, tile.columns
    programs = blocks(result.numel(), tile.segments)
    launch(_write_dots, programs, *arguments, num_warps=tile.warps)
    require_accepted(verdict)
    return result


def _bag_dots(table: Table | Codes, vectors: Tensor, bags: Bags) -> Tensor:
    terms = bag_terms(table, None, bags)
    product = _Product.of(terms, _Vectors(table_of(vectors), None, constant(False)))
    return _dots(product, terms.ids.verdict, bags.ids.shape)


@taped
def row_products(factors: Sequence[Factor]) -> Tensor:
    last = factors[-1]
    return _elementwise(factors, [last.ids.numel()], accumulator_of(last.table.dtype))


@taped
def quantized_lookup(
    packed: Tensor, coding: Coding, ids: Tensor, row_offset: int, out_of_range: str
) -> Tensor:
    factor = Factor(packed, ids, row_offset, out_of_range, coding)
    return _elementwise([factor], ids.shape, coding.dtype)


@taped
def product_dots(factors: Sequence[Factor]) -> Tensor:
    return _dots(*_product_of(factors), factors[-1].ids.shape)


@taped
def bag_dots(table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
    return _bag_dots(table_of(table), vectors, bags)


@taped
def quantized_dots(packed: Tensor, coding: Coding, vectors: Tensor, bags: Bags) -> Tensor:
    return _bag_dots(codes_of(packed, coding), vectors, bags)
