"""Reads rows of a matrix as floats, and writes the rows of a result."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import accumulator_of
from .launch import constant
from .layouts import multiple, vector_length
from .numbers import rounded, widened

_ACCUMULATORS = {torch.float32: tl.constexpr(tl.float32), torch.float64: tl.constexpr(tl.float64)}


class Table(NamedTuple):
    """`vector` divides `width` and `row_stride`."""

    data: Any
    row_stride: Any
    column_stride: Any
    width: Any
    vector: tl.constexpr
    accumulator: tl.constexpr


def table_of(matrix: Tensor) -> Table:
    matrix = matrix.resolve_neg()
    width, (row_stride, column_stride) = matrix.shape[1], matrix.stride()
    vector = constant(vector_length(matrix.element_size(), width, row_stride))
    accumulator = _ACCUMULATORS[accumulator_of(matrix.dtype)]
    return Table(matrix, row_stride, column_stride, width, vector, accumulator)


@triton.jit
def cells_of(table: Table, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """Pointers and their mask, for rows and columns that broadcast. Negative rows are masked."""
    offsets = rows * multiple(table.row_stride, table.vector) + columns * table.column_stride
    return table.data + offsets, (rows >= 0) & (columns < multiple(table.width, table.vector))


@triton.jit
def read_rows(table: Table, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In the accumulator dtype, with zeros for a negative row and past the last column."""
    cells, mask = cells_of(table, rows, columns)
    return widened(tl.load(cells, mask=mask, other=0.0))


@triton.jit
def write_rows(table: Table, rows: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    cells, mask = cells_of(table, rows, columns)
    tl.store(cells, rounded(values, table.data.dtype.element_ty), mask=mask)
