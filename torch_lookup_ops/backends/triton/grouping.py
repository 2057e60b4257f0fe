"""Groups entries by the row that they name, without the host learning how many rows there are."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Bags, RowSums, accumulator_of
from .launch import blocks, contiguous, empty, launch
from .layouts import Layout, block_of, offset_of
from .numbers import widened
from .resolve import Ids, ids_of, require_accepted, rows_of
from .segments import Segments, segment_of, segments_of
from .tape import on_tape, taped

_BLOCK = 512


class Targets(NamedTuple):
    """Entry e with index i goes to row `layout(e) + i * stride` of a matrix of `rows` rows."""

    rows: Any
    layout: Layout | None = None
    stride: Any = 1


@triton.jit
def _write_keys(
    ids: Ids,
    count: tl.tensor,
    keys: tl.tensor,
    no_row: tl.tensor,
    layout: Layout,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """An entry's key is its row. Entries without one get the key that sorts last."""
    entries = block_of(tl.program_id(0), BLOCK)
    rows = rows_of(ids, entries, entries < count)
    if keys is not None:
        key = rows * stride
        if layout is not None:
            key += offset_of(layout, entries)
        tl.store(keys + entries, tl.where(rows < 0, no_row, key), mask=entries < count)


def judge_ids(ids: Ids, count: int) -> None:
    """Gives the verdict on ids that no other kernel will read in time."""
    if ids.verdict is not None:
        launch(_write_keys, blocks(count, _BLOCK), ids, count, None, *Targets(None), _BLOCK)


def check_ids(ids: Ids, count: int) -> None:
    judge_ids(ids, count)
    require_accepted(ids.verdict)


@triton.jit
def _sorted_keys(keys: tl.tensor, places: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """The keys at `places`, and whether each opens a group."""
    exists = places < count
    key = tl.load(keys + places, mask=exists, other=0)
    before = tl.load(keys + places - 1, mask=exists & (places > 0), other=-1)
    return key.to(tl.int64), exists & (key != before)


@triton.jit
def _count_groups(
    keys: tl.tensor, count: tl.tensor, opened: tl.tensor, BLOCK: tl.constexpr
) -> None:
    _, opens = _sorted_keys(keys, block_of(tl.program_id(0), BLOCK), count)
    tl.store(opened + tl.program_id(0), tl.sum(opens.to(tl.int32)))


@triton.jit
def _write_groups(
    keys: tl.tensor,
    order: tl.tensor,
    opened: tl.tensor,
    no_row: tl.tensor,
    segments: Segments,
    weights: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    sorted_weights: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`keys` are sorted, and `opened[b]` is the number of groups that open in blocks 0 to b."""
    places, count = block_of(tl.program_id(0), BLOCK), segments.entries
    exists = places < count
    key, opens = _sorted_keys(keys, places, count)
    entry = tl.load(order + places, mask=exists, other=0)
    tl.store(sources + places, tl.where(key == no_row, -1, segment_of(segments, entry)), exists)
    if weights is not None:
        weight = widened(tl.load(weights + entry, mask=exists, other=0.0))
        tl.store(sorted_weights + places, weight, mask=exists)

    group = tl.load(opened + tl.program_id(0)) - tl.cumsum(opens.to(tl.int32), 0, reverse=True)
    tl.store(rows + group, tl.where(key == no_row, -1, key), mask=opens)
    tl.store(starts + group, places, mask=opens)

    spare = places >= tl.load(opened + tl.num_programs(0) - 1)
    tl.store(rows + places, -1, mask=spare & (places < slots))
    tl.store(starts + places, count, mask=spare & (places <= slots))


def group_entries(
    values: Tensor, weights: Tensor | None, ids: Ids, segments: Segments, targets: Targets
) -> RowSums:
    """Each entry adds the row of `values` for its segment, times its weight, to its target."""
    count = segments.entries
    if count == 0:
        return RowSums.of_rows(values.new_empty(0, dtype=torch.int64), values)
    # The radix sort makes a pass for each byte of a key.
    key_dtype = next(
        dtype
        for dtype in (torch.int16, torch.int32, torch.int64)
        if targets.rows <= torch.iinfo(dtype).max
    )
    keys = empty(values, [count], key_dtype)
    launch(_write_keys, blocks(count, _BLOCK), ids, count, keys, *targets, _BLOCK)
    keys, order = on_tape(functools.partial(torch.sort, stable=True), keys)
    programs = blocks(count + 1, _BLOCK)
    opened = empty(values, [programs], torch.int64)
    launch(_count_groups, programs, keys, count, opened, _BLOCK)
    opened = on_tape(torch.cumsum, opened, 0)

    slots = min(count, targets.rows + 1)
    rows, starts, sources = (empty(order, [n], order.dtype) for n in (slots, slots + 1, count))
    sorted_weights = None
    if weights is not None:
        weights = contiguous(weights)
        sorted_weights = empty(weights, [count], accumulator_of(values.dtype))
    inputs = keys, order, opened, targets.rows, segments, weights, slots
    outputs = rows, starts, sources, sorted_weights
    launch(_write_groups, programs, *inputs, *outputs, _BLOCK)
    require_accepted(ids.verdict)
    return RowSums(*outputs, values, padded=True)


@taped
def group(values: Tensor, weights: Tensor | None, bags: Bags, rows: int) -> RowSums:
    segments = segments_of(bags)
    return group_entries(values, weights, ids_of(bags, rows), segments, Targets(rows))
