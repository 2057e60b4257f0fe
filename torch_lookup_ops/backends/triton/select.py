"""Lookup and take, and their transposes."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..matrices import as_matrix, from_summable
from ..types import Bags
from .grouping import Targets, check_ids, group_entries
from .launch import blocks, empty, in_memory, launch, power_of_two
from .layouts import Layout, merged_layout, multiple, offset_of, tile_of, vector_length
from .resolve import Ids, ids_of, require_accepted, rows_of
from .row_sums import bag_transpose, sums_dense
from .segments import Segments
from .tape import taped

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Four 16-byte loads in flight for each of a program's 128 threads. Not tuned on a GPU.
_TILE_BYTES = 8192
_TILE_ROW_BYTES = 1024
_TILE_ROWS = 1024


class _Selection(NamedTuple):
    """The result's shape, with each axis's stride in the indices and in the array.

    An index adds its multiple of `axis_stride` to the offset in the array.
    """

    sizes: tuple[int, ...]
    index_strides: tuple[int, ...]
    array_strides: tuple[int, ...]
    axis_stride: int


class _Copy(NamedTuple):
    """A selection as `runs` runs of `width` elements, each of which has one index."""

    runs: int
    width: int
    index_layout: Layout
    run_layout: Layout
    element_layout: Layout
    vector: int


def _lookup_selection(table: Tensor, ids: Tensor) -> _Selection:
    strides = table.stride()
    return _Selection(
        (*ids.shape, *table.shape[1:]),
        ids.stride() + (0,) * (table.dim() - 1),
        (0,) * ids.dim() + strides[1:],
        strides[0],
    )


def _take_selection(
    shape: Sequence[int], strides: Sequence[int], indices: Tensor, axis: int, broadcast: bool
) -> _Selection:
    axes = []
    for at, (have, want) in enumerate(zip(shape, indices.shape, strict=True)):
        if at == axis or (broadcast and have == 1):
            axes.append((want, indices.stride(at), 0))
        elif broadcast and want == 1:
            axes.append((have, 0, strides[at]))
        else:
            axes.append((want, indices.stride(at), strides[at]))
    sizes, index_strides, array_strides = zip(*axes, strict=True)
    return _Selection(sizes, index_strides, array_strides, strides[axis])


def _first_axis_of_runs(selection: _Selection) -> int:
    """From this axis on, the index does not change."""
    first = len(selection.sizes)
    while first and (selection.index_strides[first - 1] == 0 or selection.sizes[first - 1] == 1):
        first -= 1
    return first


@functools.lru_cache(maxsize=1024)
def _plan_copy(selection: _Selection, element_bytes: int) -> _Copy:
    sizes, index_strides, array_strides, axis_stride = selection
    if element_bytes not in _BITS:  # complex128, as two words.
        words = (*(2 * stride for stride in array_strides), 1)
        return _plan_copy(_Selection((*sizes, 2), (*index_strides, 0), words, 2 * axis_stride), 8)
    cut = _first_axis_of_runs(selection)
    width, runs = math.prod(sizes[cut:]), merged_layout(sizes[:cut], array_strides[:cut])
    return _Copy(
        math.prod(sizes[:cut]),
        width,
        merged_layout(sizes[:cut], index_strides[:cut]),
        runs,
        merged_layout(sizes[cut:], array_strides[cut:]),
        vector_length(element_bytes, width, axis_stride, *runs.strides),
    )


@triton.jit
def _copy_runs(
    array: tl.tensor,
    ids: Ids,
    axis_stride: tl.tensor,
    run_layout: Layout,
    element_layout: Layout,
    result: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    VECTOR: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    runs, columns = tile_of(width, RUNS, COLUMNS)
    rows = rows_of(ids, runs, runs < count)[:, None]
    runs, columns, width = runs[:, None], columns[None, :], multiple(width, VECTOR)
    starts = multiple(offset_of(run_layout, runs) + rows * axis_stride, VECTOR)
    sources = array + starts + offset_of(element_layout, columns)
    bits = tl.load(sources, mask=(rows >= 0) & (columns < width), other=0)
    tl.store(result + runs * width + columns, bits, mask=(runs < count) & (columns < width))


def _as_bits(tensor: Tensor) -> Tensor:
    size = tensor.element_size()
    return tensor.view(_BITS[size]) if size in _BITS else torch.view_as_real(tensor).view(_BITS[8])


def _gather(
    array: Tensor, axis: int, selection: _Selection, rule: Bags, from_end: bool, out: Tensor | None
) -> Tensor:
    size = array.shape[axis]
    result = empty(array, selection.sizes, array.dtype) if out is None else out
    if out is not None or result.numel() == 0:
        check_ids(ids_of(rule, size, None, from_end), rule.ids.numel())
        if result.numel() == 0:
            return result
    copy, bits = _plan_copy(selection, array.element_size()), _as_bits(array)
    ids = ids_of(rule, size, copy.index_layout, from_end)
    element_bytes = bits.element_size()
    columns = power_of_two(copy.width, _TILE_ROW_BYTES // element_bytes)
    runs = min(_TILE_BYTES // element_bytes // columns, _TILE_ROWS)
    launch(
        _copy_runs,
        blocks(copy.runs, runs) * blocks(copy.width, columns),
        *(bits, ids, bits.stride(axis), copy.run_layout, copy.element_layout),
        *(_as_bits(result), copy.runs, copy.width, copy.vector, runs, columns),
    )
    if out is None:
        require_accepted(ids.verdict)
    return result


def _can_write(out: Tensor, *inputs: Tensor) -> bool:
    storage = out.untyped_storage().data_ptr()
    return out.is_contiguous() and all(t.untyped_storage().data_ptr() != storage for t in inputs)


@taped
def lookup(
    table: Tensor, ids: Tensor, row_offset: int, out_of_range: str, out: Tensor | None = None
) -> Tensor:
    table, ids = in_memory(table), in_memory(ids)
    rule = Bags(ids, None, row_offset, out_of_range)
    return _gather(table, 0, _lookup_selection(table, ids), rule, False, out)


def lookup_into(
    table: Tensor, ids: Tensor, row_offset: int, out_of_range: str, out: Tensor
) -> bool:
    return _can_write(out, table, ids) and lookup(table, ids, row_offset, out_of_range, out) is out


@taped
def take(
    x: Tensor,
    indices: Tensor,
    axis: int,
    broadcast: bool,
    out_of_range: str,
    out: Tensor | None = None,
) -> Tensor:
    x, indices, axis = in_memory(x), in_memory(indices), axis % x.dim()
    selection = _take_selection(x.shape, x.stride(), indices, axis, broadcast)
    return _gather(x, axis, selection, Bags(indices, None, 0, out_of_range), True, out)


def take_into(
    x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str, out: Tensor
) -> bool:
    return (
        _can_write(out, x, indices) and take(x, indices, axis, broadcast, out_of_range, out) is out
    )


def lookup_transpose(values: Tensor, bags: Bags, rows: int) -> Tensor:
    leading = bags.ids.dim()
    singles = bags._replace(ids=bags.ids.unsqueeze(-1))
    sums = bag_transpose(as_matrix(values, leading), None, singles, rows, values.dtype)
    return from_summable(sums, (rows, *values.shape[leading:]), values.dtype)


@taped
def _taken_sums(
    values: Tensor, rule: Bags, shape: Sequence[int], axis: int, broadcast: bool
) -> Tensor:
    if values.numel() == 0 or not 0 < math.prod(shape) < 2**63:  # torch refuses such a size.
        check_ids(ids_of(rule, shape[axis], None, True), rule.ids.numel())
        return values.new_zeros(shape)
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    selection = _take_selection(shape, strides, rule.ids, axis, broadcast)
    sizes, index_strides, array_strides, axis_stride = selection
    # The result is a matrix whose rows are the trailing axes that one index covers in full.
    cut = max(_first_axis_of_runs(selection), axis + 1)
    while sizes[cut:] != tuple(shape[cut:]):
        cut += 1
    count, width, rows = math.prod(sizes[:cut]), math.prod(shape[cut:]), math.prod(shape[:cut])
    layout = merged_layout(sizes[:cut], tuple(stride // width for stride in array_strides[:cut]))
    ids = ids_of(rule, shape[axis], merged_layout(sizes[:cut], index_strides[:cut]), True)
    targets, singles = Targets(rows, layout, axis_stride // width), Segments(None, 1, count, count)
    sums = group_entries(values.reshape(count, width), None, ids, singles, targets)
    return sums_dense(sums, rows, values.dtype)


def take_transpose(
    values: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    axis: int,
    broadcast: bool,
    out_of_range: str,
) -> Tensor:
    rule = Bags(in_memory(indices), None, 0, out_of_range)
    sums = _taken_sums(values, rule, shape, axis % len(shape), broadcast)
    return from_summable(sums, shape, values.dtype)
