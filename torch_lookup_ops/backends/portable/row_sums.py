"""What is done with a grouped gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..types import Bags, RowSums, Update
from .bags import group
from .rows import (
    bag_of_entries,
    sum_into,
    weighted_rows,
)
from .update import apply_update


def sums_compact(sums: RowSums) -> Tensor:
    groups = bag_of_entries(sums.starts, sums.sources.shape[0])
    values = weighted_rows(sums.values, sums.sources, sums.weights)
    return sum_into(sums.rows.shape[0], groups, values)


def sums_norm(sums: RowSums) -> Tensor:
    return torch.linalg.vector_norm(sums_compact(sums))


def sums_dense(sums: RowSums, rows: int, dtype: torch.dtype) -> Tensor:
    dense = sums.values.new_zeros((rows, sums.values.shape[1]), dtype=dtype)
    return dense.index_copy_(0, sums.rows, sums_compact(sums).to(dtype))


def bag_transpose(
    values: Tensor, weights: Tensor | None, bags: Bags, rows: int, dtype: torch.dtype
) -> Tensor:
    return sums_dense(group(values, weights, bags, rows), rows, dtype)


def update_copied_rows(
    sums: RowSums,
    table: Tensor,
    states: Sequence[Tensor],
    update: Update,
    update_all: Callable[[RowSums, Tensor, Sequence[Tensor], Update], None],
) -> None:
    """Has `update_all` update contiguous copies of the touched rows, and writes them back."""
    tensors = (table, *states)
    copies = [tensor.index_select(0, sums.rows).contiguous() for tensor in tensors]
    every_row = torch.arange(sums.rows.shape[0], device=table.device)
    update_all(sums._replace(rows=every_row), copies[0], copies[1:], update)
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.index_copy_(0, sums.rows, copy)


def sums_update(sums: RowSums, table: Tensor, states: Sequence[Tensor], update: Update) -> None:
    def update_all(sums: RowSums, rows: Tensor, states: Sequence[Tensor], update: Update) -> None:
        gradient = sums_compact(sums)
        if gradient.numel():
            matrices = [state.view(gradient.shape[0], -1) for state in states]
            apply_update(gradient, rows.view(gradient.shape), matrices, update)

    update_copied_rows(sums, table, states, update, update_all)


def empty_table(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
