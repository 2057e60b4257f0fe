"""The sum and the maximum of each bag."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..coding import Coding
from ..types import Bags, Factor, accumulator_of
from .grouping import judge_ids
from .launch import blocks, contiguous, empty, launch
from .layouts import tile_of
from .numbers import divided, float_of
from .pooling import RUN, Terms, Tile, sum_segments, weighted_rows, with_run_sums
from .resolve import PADDING, ids_of, require_accepted
from .segments import bounds_of, segments_of
from .tables import Codes, Table, cells_of, codes_of, stored_rows, table_of, write_rows
from .tape import taped

_NO_ENTRY = tl.constexpr(2**63 - 1)


def bag_terms(table: Table | Codes, weights: Tensor | None, bags: Bags) -> Terms:
    segments, ids = segments_of(bags), ids_of(bags, table.data.shape[0])
    if table.width == 0:
        judge_ids(ids, segments.entries)
    flat_weights = None if weights is None else contiguous(weights)
    return Terms(table, ids, flat_weights, segments)


def _mean_length(terms: Terms) -> int:
    return blocks(terms.segments.entries, max(terms.segments.total, 1))


@triton.jit
def _sum_bags(
    terms: Terms,
    result: Table,
    MEAN: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bags, columns = tile_of(result.width, SEGMENTS, COLUMNS)
    exists = bags < terms.segments.total
    begin, end = bounds_of(terms.segments, bags, exists)
    sums, counts = sum_segments(terms, begin, end, columns, ENTRIES)
    if MEAN:
        if terms.ids.padding is None:
            counts = end - begin
        sums = divided(sums, tl.maximum(counts, 1)[:, None])
    write_rows(result, tl.where(exists, bags, -1)[:, None], columns[None, :], sums)


def _sum_terms(terms: Terms, mean: bool, dtype: torch.dtype) -> Tensor:
    count, width, length = terms.segments.total, terms.table.width, _mean_length(terms)
    result = empty(terms.table.data, (count, width), dtype)
    # Run sums cost a launch, and do not count padding.
    if length > 8 * RUN.value and not (mean and terms.ids.padding is not None):
        terms = with_run_sums(terms, length)
    tile = Tile.of(width, length)
    programs = tile.programs(count, width)
    launch(_sum_bags, programs, terms, table_of(result), mean, **tile.options)
    require_accepted(terms.ids.verdict)
    return result


@triton.jit
def _max_bags(
    terms: Terms,
    result: Table,
    winners: Table,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bags, columns = tile_of(result.width, SEGMENTS, COLUMNS)
    exists = bags < terms.segments.total
    begin, end = bounds_of(terms.segments, bags, exists)
    best = tl.full((SEGMENTS, ENTRIES, COLUMNS), 0, float_of(terms.table.precision))
    places = tl.full(best.shape, _NO_ENTRY, tl.int64)
    longest, done = tl.max(end - begin), tl.full((), 0, tl.int64)
    while done < longest:
        entries = begin[:, None] + done + tl.arange(0, ENTRIES)[None, :]
        values, rows = weighted_rows(terms, entries, entries < end[:, None], columns)
        # A NaN beats every number and is never beaten.
        beats = (best == best) & ((values > best) | (values != values))
        wins = (rows != PADDING)[:, :, None] & (beats | (places == _NO_ENTRY))
        best, places = tl.where(wins, values, best), tl.where(wins, entries[:, :, None], places)
        done += ENTRIES

    # Each of the ENTRIES lanes has its own winner. The first of the best of them is the bag's.
    is_nan = best != best
    has_nan = tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0
    top = tl.max(tl.where(is_nan | (places == _NO_ENTRY), -float("inf"), best), 1, keep_dims=True)
    place = tl.min(tl.where(tl.where(has_nan, is_nan, best == top), places, _NO_ENTRY), 1)
    maxima = tl.sum(tl.where(places == place[:, None, :], best, -0.0), 1)
    bags = tl.where(exists, bags, -1)[:, None]
    write_rows(result, bags, columns[None, :], maxima)
    if winners is not None:
        cells, stored = cells_of(winners, bags, columns[None, :])
        tl.store(cells, tl.where(place == _NO_ENTRY, -1, place), mask=stored)


def _max_terms(terms: Terms, with_winners: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    count, width = terms.segments.total, terms.table.width
    result = empty(terms.table.data, (count, width), dtype)
    winners = empty(result, (count if with_winners else 0, width), torch.int64)
    tile = Tile.of(width, _mean_length(terms))
    results = table_of(result), table_of(winners) if with_winners else None
    launch(_max_bags, tile.programs(count, width), terms, *results, **tile.options)
    require_accepted(terms.ids.verdict)
    return result, winners


@taped
def bag_sum(table: Tensor, weights: Tensor | None, mean: bool, bags: Bags) -> Tensor:
    return _sum_terms(bag_terms(table_of(table), weights, bags), mean, table.dtype)


@taped
def bag_max(
    table: Tensor, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    return _max_terms(bag_terms(table_of(table), weights, bags), with_winners, table.dtype)


@taped
def quantized_sum(
    packed: Tensor, coding: Coding, weights: Tensor | None, mean: bool, bags: Bags
) -> Tensor:
    return _sum_terms(bag_terms(codes_of(packed, coding), weights, bags), mean, coding.dtype)


@taped
def quantized_max(
    packed: Tensor, coding: Coding, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    return _max_terms(
        bag_terms(codes_of(packed, coding), weights, bags), with_winners, coding.dtype
    )


@taped
def weighted_sums(factor: Factor, weights: Tensor | None) -> Tensor:
    table, ids, row_offset, policy, coding = factor
    terms = bag_terms(stored_rows(table, coding), weights, Bags(ids, None, row_offset, policy))
    return _sum_terms(terms, False, accumulator_of(table.dtype))
