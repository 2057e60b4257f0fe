"""Groups entries by the row that they name, without the host learning how many rows there are."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Bags, RowSums, accumulator_of
from .launch import blocks, in_memory, launch
from .layouts import Layout, block_of, offset_of
from .numbers import widened
from .resolve import Ids, ids_of, require_accepted, rows_of
from .segments import Segments, segment_of, segments_of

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


def check_ids(ids: Ids, count: int) -> None:
    """For calls that must refuse before they write, or that have nothing to write."""
    if ids.verdict is not None:
        programs, device = blocks(count, _BLOCK), ids.data.device
        launch(_write_keys, programs, device, ids, count, None, *Targets(None), _BLOCK)
        require_accepted(ids.verdict)


@triton.jit
def _write_groups(
    keys: tl.tensor,
    order: tl.tensor,
    changes: tl.tensor,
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
    """`keys` are sorted, and `changes[e]` says how often they change up to entry e + 1."""
    places, count = block_of(tl.program_id(0), BLOCK), segments.entries
    exists = places < count
    key = tl.load(keys + places, mask=exists, other=0).to(tl.int64)
    entry = tl.load(order + places, mask=exists, other=0)
    tl.store(sources + places, tl.where(key == no_row, -1, segment_of(segments, entry)), exists)
    if weights is not None:
        weight = widened(tl.load(weights + entry, mask=exists, other=0.0))
        tl.store(sorted_weights + places, weight, mask=exists)

    follows = exists & (places > 0)
    opens = exists & (key != tl.load(keys + places - 1, mask=follows, other=-1))
    group = tl.load(changes + places - 1, mask=follows, other=0)
    tl.store(rows + group, tl.where(key == no_row, -1, key), mask=opens)
    tl.store(starts + group, places, mask=opens)

    last = tl.cast(count, tl.int64) - 2
    spare = places > tl.load(changes + last, mask=last >= 0, other=0)
    tl.store(rows + places, -1, mask=spare & (places < slots))
    tl.store(starts + places, count, mask=spare & (places <= slots))


def group_entries(
    values: Tensor, weights: Tensor | None, ids: Ids, segments: Segments, targets: Targets
) -> RowSums:
    """Each entry adds the row of `values` for its segment, times its weight, to its target."""
    count, device = segments.entries, values.device
    if count == 0:
        return RowSums.of_rows(torch.empty(0, dtype=torch.int64, device=device), values)
    # The radix sort makes a pass for each byte of a key.
    key_dtype = next(
        dtype
        for dtype in (torch.int16, torch.int32, torch.int64)
        if targets.rows <= torch.iinfo(dtype).max
    )
    keys = torch.empty(count, dtype=key_dtype, device=device)
    launch(_write_keys, blocks(count, _BLOCK), device, ids, count, keys, *targets, _BLOCK)
    keys, order = keys.sort(stable=True)
    changes = (keys[1:] != keys[:-1]).cumsum(0)

    slots = min(count, targets.rows + 1)
    rows, starts, sources = (order.new_empty(size) for size in (slots, slots + 1, count))
    sorted_weights = None
    if weights is not None:
        weights = in_memory(weights).contiguous()
        sorted_weights = weights.new_empty(count, dtype=accumulator_of(values.dtype))
    inputs = keys, order, changes, targets.rows, segments, weights, slots
    outputs = rows, starts, sources, sorted_weights
    launch(_write_groups, blocks(count + 1, _BLOCK), device, *inputs, *outputs, _BLOCK)
    require_accepted(ids.verdict)
    return RowSums(*outputs, values, padded=True)


def group(values: Tensor, weights: Tensor | None, bags: Bags, rows: int) -> RowSums:
    segments = segments_of(bags)
    return group_entries(values, weights, ids_of(bags, rows), segments, Targets(rows))
