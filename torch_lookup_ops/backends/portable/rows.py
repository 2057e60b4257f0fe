"""Reading and summing rows: the steps that the other primitives are made of."""

import torch
from torch import Tensor

from ...indexing import MISSING, can_refuse, resolve
from ..types import Bags, accumulator_of

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def accepted(rows: Tensor, size: int, out_of_range: str) -> Tensor:
    if can_refuse(size, out_of_range) and bool((rows == MISSING).any()):
        raise IndexError("an index is out of range")
    return rows


def accepted_rows(bags: Bags, size: int) -> Tensor:
    rows = resolve(bags.ids, size, bags.out_of_range, bags.row_offset, bags.padding)
    return accepted(rows, size, bags.out_of_range).reshape(-1)


def bag_of_entries(starts: Tensor, entries: int) -> Tensor:
    return torch.searchsorted(starts[1:], torch.arange(entries, device=starts.device), right=True)


def gather(x: Tensor, axis: int, rows: Tensor) -> Tensor:
    """torch.gather for any dtype, with zeros where `rows` is negative."""
    if x.shape[axis] == 0:
        return x.new_zeros(rows.shape)
    bits = x.resolve_conj().resolve_neg().view(_SAME_SIZE.get(x.element_size(), x.dtype))
    taken = bits.gather(axis, rows.clamp(min=0)).masked_fill(rows < 0, 0)
    return taken.contiguous().view(x.dtype)


def read_rows(table: Tensor, rows: Tensor) -> Tensor:
    spread = rows.view(-1, *[1] * (table.dim() - 1)).expand(-1, *table.shape[1:])
    return gather(table, 0, spread)


def weighted_rows(table: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    values = read_rows(table, rows).to(accumulator_of(table.dtype))
    if weights is None:
        return values
    return values * weights.reshape(-1).to(values.dtype).masked_fill(rows < 0, 0).unsqueeze(1)


def sum_into(count: int, targets: Tensor, values: Tensor) -> Tensor:
    """Sums `values` by target, dropping negative targets."""
    sums = values.new_zeros((count + 1, *values.shape[1:]), dtype=accumulator_of(values.dtype))
    # Unlike index_add_, this is deterministic on GPUs.
    sums.index_put_(
        (targets.masked_fill(targets < 0, count),), values.to(sums.dtype), accumulate=True
    )
    return sums[:count].detach()
