"""What is done with a grouped gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import portable
from ..matrices import converted
from ..types import RowSums, Update
from .calls import ABSENT, native, summable

_PIECE = 4096

_sums_compact = native("sums_compact")
_sums_squared = native("sums_squared")
_sums_dense = native("sums_dense")
_sums_update = native("sums_update")
_use_huge_pages = native("use_huge_pages")


def _sums_arguments(sums: RowSums) -> tuple[Tensor, ...]:
    return sums.values, sums.starts, sums.sources, summable(sums.weights, sums.values)


def sums_compact(sums: RowSums) -> Tensor:
    return _sums_compact(*_sums_arguments(sums))


def sums_norm(sums: RowSums) -> Tensor:
    # Unlike sum, cumsum adds a row up in one order at any thread count.
    squares = _sums_squared(*_sums_arguments(sums))
    if squares.numel() > 16 * _PIECE:
        padded = torch.nn.functional.pad(squares, (0, -squares.numel() % _PIECE))
        squares = padded.view(-1, _PIECE).cumsum_(1)[:, -1]
    return squares.cumsum(0)[-1].sqrt() if squares.numel() else squares.sum()


def sums_dense(sums: RowSums, rows: int, dtype: torch.dtype) -> Tensor:
    return _sums_dense(*_sums_arguments(sums), sums.rows, rows, converted(ABSENT, dtype))


def sums_update(sums: RowSums, table: Tensor, states: Sequence[Tensor], update: Update) -> None:
    if not (table.is_contiguous() and all(state.is_contiguous() for state in states)):
        return portable.update_copied_rows(sums, table, states, update, sums_update)
    matrix = table.view(table.shape[0], sums.values.shape[1])
    slots = (*states, ABSENT, ABSENT, ABSENT)[:3]
    _sums_update(*_sums_arguments(sums), sums.rows, matrix, *slots, *update)


def empty_table(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    table = torch.empty(shape, dtype=dtype, device=device)
    if type(table) is Tensor:  # Not a fake tensor.
        _use_huge_pages(table)
    return table
