"""Sums the weighted rows of each segment, in a fixed order and without atomics.

One program sums a few segments, so a long one would keep the whole device waiting. Therefore every
aligned run of RUN entries that lies inside one segment is summed beforehand, in parallel, then
every run of RUN such sums, and so on. A segment adds the few items at its two ends on each level.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..types import accumulator_of
from .launch import blocks, constant, empty, launch, power_of_two
from .layouts import tile_of
from .numbers import float_of, widened
from .resolve import PADDING, Ids, rows_of
from .segments import Segments, bounds_of, segment_of
from .tables import Codes, Outers, Table, read_rows, table_of, write_rows

RUN = tl.constexpr(64)
# The most items that one program may have to add on the top level.
_LONGEST_LOOP = 128
# These follow from the register file and the limit of 32 programs per multiprocessor of an H100.
# They have not been tuned on one.
_WARPS = 2
_TILE_ELEMENTS = 1024
_TILE_ENTRIES = 256
_TILE_COLUMNS = 256


class Terms(NamedTuple):
    """Entry e stands for weights[e] * table[ids[e]]. `run_sums` stacks so many `levels`."""

    table: Table | Codes | Outers
    ids: Ids
    weights: Any
    segments: Segments
    run_sums: Any = None
    levels: tl.constexpr = constant(0)


class Tile(NamedTuple):
    """A program takes so many segments and columns, and so many entries of each in one step."""

    segments: int
    entries: int
    columns: int

    @classmethod
    def of(cls, width: int, length: int, most_columns: int = _TILE_COLUMNS) -> "Tile":
        """For segments of about `length` entries."""
        columns = power_of_two(width, most_columns)
        rows = min(max(_TILE_ELEMENTS // columns, 4), _TILE_ENTRIES)
        entries = power_of_two(length, min(rows, 16))
        return cls(rows // entries, entries, columns)

    def programs(self, count: int, width: int) -> int:
        return blocks(count, self.segments) * blocks(width, self.columns)

    @property
    def warps(self) -> int:
        return _WARPS * max(self.columns // _TILE_COLUMNS, 1)

    @property
    def options(self) -> dict[str, int]:
        return {
            "SEGMENTS": self.segments,
            "ENTRIES": self.entries,
            "COLUMNS": self.columns,
            "num_warps": self.warps,
        }


@triton.jit
def weighted_rows(
    terms: Terms, entries: tl.tensor, mask: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The values that a matrix of entries stands for, along one more axis, and their rows."""
    # Given that axis before the load, an id would be read once for each column of a thread.
    rows = rows_of(terms.ids, entries, mask)
    values = read_rows(terms.table, rows[:, :, None], columns[None, None, :])
    if terms.weights is not None:
        weights = widened(tl.load(terms.weights + entries, mask=mask, other=0.0))
        values *= tl.where(rows >= 0, weights.to(values.dtype), 0.0)[:, :, None]
    return values, rows


@triton.jit
def _run_rows(terms: Terms, runs: tl.tensor, mask: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Where the run sums of a level are stored."""
    for below in tl.static_range(1, LEVEL):
        runs += terms.segments.entries // RUN**below
    return tl.where(mask, runs, -1)


@triton.jit
def _add_items(
    sums: tl.tensor,
    counts: tl.tensor,
    terms: Terms,
    begin: tl.tensor,
    end: tl.tensor,
    gap_begin: tl.tensor,
    gap_end: tl.tensor,
    columns: tl.tensor,
    LEVEL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds a level's items from `begin` to `end`, but for a gap. Level 0 is the entries."""
    ENTRIES: tl.constexpr = sums.shape[1]
    gap = gap_end - gap_begin
    longest = tl.max(end - begin - gap)
    done = tl.full((), 0, tl.int64)
    while done < longest:
        items = begin[:, None] + done + tl.arange(0, ENTRIES)[None, :]
        items += tl.where(items >= gap_begin[:, None], gap[:, None], 0)
        mask = items < end[:, None]
        if LEVEL == 0:
            values, rows = weighted_rows(terms, items, mask, columns)
            counts += (rows != PADDING).to(tl.int64)
        else:
            rows = _run_rows(terms, items, mask, LEVEL)
            values = read_rows(terms.run_sums, rows[:, :, None], columns[None, None, :])
        sums += values
        done += ENTRIES
    return sums, counts


@triton.jit
def sum_segments(
    terms: Terms, begin: tl.tensor, end: tl.tensor, columns: tl.tensor, ENTRIES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A [segments, columns] tile of sums, and how many entries other than padding were read."""
    sums = tl.full((begin.shape[0], ENTRIES, columns.shape[0]), 0, float_of(terms.table.precision))
    counts = tl.full((begin.shape[0], ENTRIES), 0, tl.int64)
    for level in tl.static_range(terms.levels):
        first_run = (begin + RUN - 1) // RUN
        last_run = tl.maximum(end // RUN, first_run)
        sums, counts = _add_items(
            sums, counts, terms, begin, end, first_run * RUN, last_run * RUN, columns, level
        )
        begin, end = first_run, last_run
    sums, counts = _add_items(sums, counts, terms, begin, end, end, end, columns, terms.levels)
    return tl.sum(sums, 1), tl.sum(counts, 1)


@triton.jit
def _sum_runs(
    terms: Terms,
    LEVEL: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills one level of terms.run_sums from the level below."""
    SPAN: tl.constexpr = RUN**LEVEL
    runs, columns = tile_of(terms.run_sums.width, SEGMENTS, COLUMNS)
    first, segments = runs * SPAN, terms.segments
    exists = first + SPAN <= segments.entries
    _, segment_end = bounds_of(segments, segment_of(segments, first), exists)
    wanted = first + SPAN <= segment_end
    begin = runs * RUN
    end = tl.where(wanted, begin + RUN, begin)
    sums = tl.full((SEGMENTS, ENTRIES, COLUMNS), 0, float_of(terms.table.precision))
    counts = tl.full((SEGMENTS, ENTRIES), 0, tl.int64)
    sums, _ = _add_items(sums, counts, terms, begin, end, end, end, columns, LEVEL - 1)
    rows = _run_rows(terms, runs, wanted, LEVEL)
    write_rows(terms.run_sums, rows[:, None], columns[None, :], tl.sum(sums, 1))


def with_run_sums(terms: Terms, longest: int) -> Terms:
    """Prepares for segments of up to `longest` entries."""
    counts: list[int] = []
    while longest // RUN.value ** len(counts) > _LONGEST_LOOP:
        counts.append(terms.segments.entries // RUN.value ** (len(counts) + 1))
    if not counts:
        return terms
    width, tile = terms.table.width, Tile.of(terms.table.width, RUN.value)
    like = terms.table.data
    sums = empty(like, (sum(counts), width), accumulator_of(like.dtype))
    terms = terms._replace(run_sums=table_of(sums))
    for level, runs in enumerate(counts, 1):
        launch(_sum_runs, tile.programs(runs, width), terms, level, **tile.options)
    return terms._replace(levels=constant(len(counts)))
