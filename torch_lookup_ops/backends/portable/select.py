"""Lookup and take, and their transposes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...indexing import resolve
from ..types import Bags
from .rows import (
    accepted,
    accepted_rows,
    gather,
    read_rows,
    sum_into,
)


def lookup(table: Tensor, ids: Tensor, row_offset: int, out_of_range: str) -> Tensor:
    rows = accepted_rows(Bags(ids, None, row_offset, out_of_range), table.shape[0])
    return read_rows(table, rows).view(ids.shape + table.shape[1:]).detach()


def lookup_into(
    table: Tensor, ids: Tensor, row_offset: int, out_of_range: str, out: Tensor
) -> bool:
    return False


def lookup_transpose(values: Tensor, bags: Bags, rows: int) -> Tensor:
    flat = values.reshape(bags.ids.numel(), *values.shape[bags.ids.dim() :])
    return sum_into(rows, accepted_rows(bags, rows), flat).to(values.dtype)


def _take_rows(
    shape: Sequence[int], indices: Tensor, axis: int, broadcast: bool, out_of_range: str
) -> tuple[Tensor, list[int]]:
    """The resolved indices at the result's shape, and `shape` broadcast against them."""
    size = shape[axis]
    rows = accepted(resolve(indices, size, out_of_range, counts_from_end=True), size, out_of_range)
    if not broadcast:
        return rows, list(shape)
    sizes = [want if have == 1 else have for have, want in zip(shape, rows.shape, strict=True)]
    sizes[axis] = rows.shape[axis]
    rows = rows.expand(sizes)
    sizes[axis] = size
    return rows, sizes


def take(x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str) -> Tensor:
    rows, shape = _take_rows(x.shape, indices, axis, broadcast, out_of_range)
    return gather(x.expand(shape), axis, rows)


def take_into(
    x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str, out: Tensor
) -> bool:
    return False


def take_transpose(
    values: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    axis: int,
    broadcast: bool,
    out_of_range: str,
) -> Tensor:
    count = math.prod(shape)
    numbers = torch.arange(1, count + 1, device=values.device).view(tuple(shape))
    targets = take(numbers, indices, axis, broadcast, out_of_range).view(-1) - 1
    sums = sum_into(count, targets, values.reshape(-1))
    return sums.to(values.dtype).view(tuple(shape)).detach()
