"""Sums a grouped gradient into a tensor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Bags, RowSums, accumulator_of
from .grouping import group
from .launch import contiguous, empty, launch, zeros
from .layouts import tile_of
from .pooling import Terms, Tile, sum_segments, with_run_sums
from .resolve import resolved_ids
from .segments import Segments, bounds_of
from .tables import Outers, Table, outers_of, table_of, write_rows
from .tape import taped


def terms_of(sums: RowSums, values: Table | Outers) -> tuple[Terms, int]:
    """The terms of the sums, and the length of a group that a program should be ready for."""
    entries = sums.sources.shape[0]
    segments = Segments(sums.starts, None, sums.rows.shape[0], entries)
    weights = None if sums.weights is None else contiguous(sums.weights)
    terms = Terms(values, resolved_ids(sums.sources), weights, segments)
    # RowSums.of_rows has one entry in each group, and its sources are a view of its starts.
    if entries == 0 or segments.total == 0 or sums.sources.data_ptr() == sums.starts.data_ptr():
        return terms, 1
    return with_run_sums(terms, entries), max(entries // segments.total, 4)


@triton.jit
def groups_of(terms: Terms, rows: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row of each group, and its bounds. A spare group has row -1, and counts as empty."""
    targets = tl.load(rows + groups, mask=groups < terms.segments.total, other=-1)
    begin, end = bounds_of(terms.segments, groups, targets >= 0)
    return targets, begin, end


@triton.jit
def _sum_groups(
    terms: Terms,
    rows: tl.tensor,
    result: Table,
    COMPACT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    groups, columns = tile_of(result.width, SEGMENTS, COLUMNS)
    targets, begin, end = groups_of(terms, rows, groups)
    if COMPACT:
        targets = tl.where(groups < terms.segments.total, groups, -1)
    sums, _ = sum_segments(terms, begin, end, columns, ENTRIES)
    write_rows(result, targets[:, None], columns[None, :], sums)


def _sum_into(result: Tensor, sums: RowSums, values: Table | Outers, compact: bool) -> Tensor:
    terms, length = terms_of(sums, values)
    tile = Tile.of(values.width, length)
    programs = tile.programs(sums.rows.shape[0], values.width)
    arguments = terms, contiguous(sums.rows), table_of(result.flatten(1)), compact
    launch(_sum_groups, programs, *arguments, **tile.options)
    return result


def _one_per_group(sums: RowSums, *shape: int) -> Tensor:
    dtype = accumulator_of(sums.values.dtype)
    return empty(sums.values, (sums.rows.shape[0], *shape), dtype)


@taped
def sums_compact(sums: RowSums) -> Tensor:
    return _sum_into(_one_per_group(sums, sums.values.shape[1]), sums, table_of(sums.values), True)


def sums_norm(sums: RowSums) -> Tensor:
    return torch.linalg.vector_norm(sums_compact(sums))


@taped
def sums_dense(sums: RowSums, rows: int, dtype: torch.dtype) -> Tensor:
    result = zeros(sums.values, (rows, sums.values.shape[1]), dtype)
    return _sum_into(result, sums, table_of(sums.values), False)


@taped
def bag_transpose(
    values: Tensor, weights: Tensor | None, bags: Bags, rows: int, dtype: torch.dtype
) -> Tensor:
    return sums_dense(group(values, weights, bags, rows), rows, dtype)


@taped
def outer_sums(left: Tensor, groups: RowSums) -> Tensor:
    result = _one_per_group(groups, left.shape[1], groups.values.shape[1])
    return _sum_into(result, groups, outers_of(left, groups.values), True)
