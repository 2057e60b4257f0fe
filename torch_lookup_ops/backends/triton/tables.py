"""Reads rows of floats, codes or outer products as floats, and writes the rows of a result."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..coding import Coding
from ..types import accumulator_of
from .launch import constant, in_memory
from .layouts import multiple, vector_length
from .numbers import float_of, rounded, widened

_FLOATS, _CODES, _OUTERS = map(tl.constexpr, range(3))


class Table(NamedTuple):
    """`vector` divides `width` and `row_stride`. Rows are read as floats of `precision` bits."""

    data: Any
    row_stride: Any
    column_stride: Any
    width: Any
    vector: tl.constexpr
    precision: tl.constexpr
    kind: tl.constexpr = _FLOATS


def table_of(matrix: Tensor) -> Table:
    matrix = in_memory(matrix)
    width, (row_stride, column_stride) = matrix.shape[1], matrix.stride()
    vector = constant(vector_length(matrix.element_size(), width, row_stride))
    precision = constant(8 * accumulator_of(matrix.dtype).itemsize)
    return Table(matrix, row_stride, column_stride, width, vector, precision)


class Codes(NamedTuple):
    """Rows as backends/coding.py lays them out. Scales and zero points follow the `code_words`."""

    data: Any
    code_words: Any
    row_words: Any
    width: Any
    bits: tl.constexpr
    bias: tl.constexpr
    group_size: tl.constexpr  # 0 where a row is one group.
    precision: tl.constexpr = constant(32)
    kind: tl.constexpr = _CODES


def codes_of(packed: Tensor, coding: Coding) -> Codes:
    if packed.stride(1) != 1 or packed.stride(0) % 4 or packed.data_ptr() % 4:
        packed = packed.clone(memory_format=torch.contiguous_format)
    return Codes(
        packed,
        coding.code_bytes // 4,
        packed.stride(0) // 4,
        coding.width,
        constant(coding.bits),
        constant(coding.bias),
        constant(coding.group_size if coding.groups > 1 else 0),
    )


def stored_rows(data: Tensor, coding: Coding | None) -> Table | Codes:
    return table_of(data) if coding is None else codes_of(data, coding)


class Outers(NamedTuple):
    """Row r is the outer product of left[r] and right[r], flattened. It is never stored."""

    left: Table
    right: Table
    width: Any
    precision: tl.constexpr
    kind: tl.constexpr = _OUTERS

    @property
    def data(self) -> Tensor:
        """For the device and the dtype of results."""
        return self.right.data


def outers_of(left: Tensor, right: Tensor) -> Outers:
    tables = table_of(left), table_of(right)
    return Outers(*tables, left.shape[1] * right.shape[1], tables[1].precision)


@triton.jit
def _decoded(codes: Codes, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    words, inside = rows * codes.row_words, (rows >= 0) & (columns < codes.width)
    if codes.bits == 8:
        # The codes are padded to whole words, so that four can be read at once.
        padded = (rows >= 0) & (columns < (codes.width + 3) // 4 * 4)
        stored = tl.load(codes.data + words * 4 + columns, mask=padded, other=0).to(tl.int32)
    else:
        both = tl.load(codes.data + words * 4 + (columns >> 1), mask=inside, other=0)
        stored = both.to(tl.int32) >> (columns & 1).to(tl.int32) * 4 & 15
    pairs = codes.data.to(tl.pointer_type(tl.float32)) + words + codes.code_words
    if codes.group_size == 0:
        has_pair = rows >= 0
    else:
        pairs, has_pair = pairs + columns // codes.group_size * 2, inside
    scale = tl.load(pairs, mask=has_pair, other=0.0)
    zero_point = tl.load(pairs + 1, mask=has_pair, other=0.0)
    return tl.where(inside, ((stored - codes.bias).to(tl.float32) - zero_point) * scale, 0.0)


@triton.jit
def cells_of(table: Table, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """Pointers and their mask, for rows and columns that broadcast. Negative rows are masked."""
    offsets = rows * multiple(table.row_stride, table.vector) + columns * table.column_stride
    return table.data + offsets, (rows >= 0) & (columns < multiple(table.width, table.vector))


@triton.jit
def _loaded(table: Table, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    cells, mask = cells_of(table, rows, columns)
    return widened(tl.load(cells, mask=mask, other=0.0))


@triton.jit
def read_rows(table: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In the accumulator dtype, with zeros for a negative row and past the last column."""
    if table.kind == _CODES:
        values = _decoded(table, rows, columns)
    elif table.kind == _OUTERS:
        rows = tl.where(columns < multiple(table.width, table.right.vector), rows, -1)
        width = multiple(table.right.width, table.right.vector)
        left = _loaded(table.left, rows, columns // width).to(float_of(table.precision))
        values = left * _loaded(table.right, rows, columns % width)
    else:
        values = _loaded(table, rows, columns)
    return values


@triton.jit
def write_rows(table: Table, rows: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    cells, mask = cells_of(table, rows, columns)
    tl.store(cells, rounded(values, table.data.dtype.element_ty), mask=mask)
