"""Pooling, and its transpose."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...indexing import PADDING, resolve
from ..types import Bags, RowSums, accumulator_of
from .rows import (
    accepted,
    accepted_rows,
    bag_of_entries,
    gather,
    sum_into,
    weighted_rows,
)


def bag_numbers(bags: Bags) -> Tensor:
    """The bag of each entry."""
    entries, starts = bags.ids.numel(), bags.starts
    if starts is None:
        starts = torch.arange(bags.total + 1, device=bags.ids.device) * bags.ids.shape[-1]
    elif bool((starts[0] != 0) | (starts[-1] != entries) | (starts[1:] < starts[:-1]).any()):
        raise ValueError("offsets must rise from 0 to the number of ids")
    return bag_of_entries(starts.contiguous(), entries)


def _entries(bags: Bags, size: int) -> tuple[Tensor, Tensor]:
    """The row and the bag of each entry."""
    bag_of = bag_numbers(bags)
    return accepted_rows(bags, size), bag_of


def bag_sum(table: Tensor, weights: Tensor | None, mean: bool, bags: Bags) -> Tensor:
    rows, bag_of = _entries(bags, table.shape[0])
    sums = sum_into(bags.total, bag_of, weighted_rows(table, rows, weights))
    if mean:
        counts = sum_into(bags.total, bag_of, (rows != PADDING).to(sums.dtype))
        sums = sums / counts.clamp(min=1).unsqueeze(1)
    return sums.to(table.dtype)


def bag_max(
    table: Tensor, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    rows, bag_of = _entries(bags, table.shape[0])
    values = weighted_rows(table, rows, weights)
    entries, width = values.shape
    # Padding goes to one bag past the last.
    targets = bag_of.masked_fill(rows == PADDING, bags.total).unsqueeze(1).expand(-1, width)
    best = values.new_full((bags.total + 1, width), -math.inf)
    best.scatter_reduce_(0, targets, values, "amax")
    wins = (values == best.gather(0, targets)) | values.isnan()
    places = torch.arange(entries, device=table.device).unsqueeze(1).masked_fill(~wins, entries)
    winners = torch.full_like(best, entries, dtype=torch.int64)
    winners = winners.scatter_reduce_(0, targets, places, "amin")[:-1]
    winners = winners.masked_fill(winners == entries, -1)
    return gather(values, 0, winners).to(table.dtype), winners if with_winners else winners[:0]


def bag_dots(table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
    rows, bag_of = _entries(bags, table.shape[0])
    values = weighted_rows(table, rows, None)
    dots = (values * vectors.to(values.dtype)[bag_of]).sum(1).view(bags.ids.shape)
    return dots.masked_fill(rows.view(dots.shape) < 0, 0)


def resolve_in_own_tables(bags: Bags, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For stack_ids: each entry's row within its table, and that table's number."""
    tables = bag_numbers(bags).view(bags.ids.shape) % len(sizes)
    size = torch.tensor(sizes, device=tables.device)[tables]
    padding = bags.padding if bags.padding is None or bags.padding >= 0 else size + bags.padding
    return resolve(bags.ids, size, bags.out_of_range, 0, padding), tables


def stack_ids(bags: Bags, sizes: Sequence[int]) -> Tensor:
    rows, tables = resolve_in_own_tables(bags, sizes)
    accepted(rows, 1, bags.out_of_range)
    firsts = torch.tensor([0, *sizes], device=rows.device).cumsum(0)
    stacked = torch.where(rows < 0, rows, rows + firsts[tables])
    return stacked.masked_fill(rows == PADDING, sum(sizes)).contiguous()


def group(values: Tensor, weights: Tensor | None, bags: Bags, rows: int) -> RowSums:
    named, bag_of = _entries(bags, rows)
    named, order = named.sort(stable=True)
    order = order[named >= 0]
    distinct, counts = named[named >= 0].unique_consecutive(return_counts=True)
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    if weights is not None:
        weights = weights.reshape(-1)[order].to(accumulator_of(values.dtype))
    return RowSums(distinct, starts, bag_of[order], weights, values)
