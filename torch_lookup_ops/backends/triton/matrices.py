"""Multiplies looked-up matrices by vectors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..types import Bags, accumulator_of
from .grouping import judge_ids
from .launch import blocks, empty, in_memory, launch, power_of_two
from .layouts import tile_of
from .numbers import float_of, widened
from .resolve import Ids, ids_of, require_accepted, rows_of
from .tables import Table, read_rows, table_of, write_rows
from .tape import taped

# Sixteen values for each of a program's 128 threads. Not tuned on a GPU.
_TILE_ELEMENTS = 2048
_TILE_ALONG_MEMORY = 128
_TILE_ENTRIES = 256


class _Matrices(NamedTuple):
    data: Any
    matrix_stride: Any
    output_stride: Any
    input_stride: Any


@triton.jit
def _multiply_matrices(
    matrices: _Matrices,
    ids: Ids,
    count: tl.tensor,
    vectors: Table,
    result: Table,
    ENTRIES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    entries, outputs = tile_of(result.width, ENTRIES, OUTPUTS)
    rows = rows_of(ids, entries, entries < count)[:, None]
    entries, outputs = tl.where(entries < count, entries, -1)[:, None], outputs[None, :]
    starts = matrices.data + rows * matrices.matrix_stride + outputs * matrices.output_stride
    wanted, own = (rows >= 0) & (outputs < result.width), tl.where(rows >= 0, entries, -1)
    sums = tl.full((ENTRIES, OUTPUTS, INPUTS), 0, float_of(result.precision))
    done = tl.full((), 0, tl.int64)
    while done < vectors.width:
        inputs = done + tl.arange(0, INPUTS)[None, None, :]
        cells = starts[:, :, None] + inputs * matrices.input_stride
        values = tl.load(cells, mask=wanted[:, :, None] & (inputs < vectors.width), other=0.0)
        sums += widened(values) * read_rows(vectors, own[:, :, None], inputs).to(sums.dtype)
        done += INPUTS
    write_rows(result, entries, outputs, tl.sum(sums, 2))


def _tile_sides(near: int, far: int) -> tuple[int, int]:
    """For a matrix whose `near` axis has the smaller stride."""
    along = power_of_two(near, _TILE_ALONG_MEMORY)
    return along, power_of_two(far, _TILE_ELEMENTS // along)


@taped
def matrix_products(table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
    table, count = in_memory(table), vectors.shape[0]
    (height, width), ids = table.shape[1:], ids_of(bags, table.shape[0])
    result = empty(table, (count, height), accumulator_of(table.dtype))
    if height == 0:
        judge_ids(ids, count)
    if table.stride(1) < table.stride(2):
        outputs, inputs = _tile_sides(height, width)
    else:
        inputs, outputs = _tile_sides(width, height)
    entries = min(_TILE_ELEMENTS // (outputs * inputs), _TILE_ENTRIES)
    launch(
        _multiply_matrices,
        blocks(count, entries) * blocks(height, outputs),
        *(_Matrices(table, *table.stride()), ids, count, table_of(vectors), table_of(result)),
        *(entries, outputs, inputs),
    )
    require_accepted(ids.verdict)
    return result
