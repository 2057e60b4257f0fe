"""Lookups and bags of quantized rows: the float primitives, on the rows that ids name."""

import torch
from torch import Tensor

from ...indexing import PADDING
from ..coding import Coding, decode, pairs_of
from ..types import Bags
from .bags import bag_dots, bag_max, bag_sum
from .rows import accepted_rows, read_rows


def decoded_entries(packed: Tensor, coding: Coding, bags: Bags) -> tuple[Tensor, Bags]:
    """A float32 row for each entry, and the same bags over those rows."""
    rows = accepted_rows(bags, packed.shape[0])
    named = read_rows(packed, rows)
    values = decode(named, pairs_of(named, coding), coding).masked_fill(rows[:, None] < 0, 0)
    entries = torch.where(rows < 0, rows, torch.arange(rows.shape[0], device=rows.device))
    return values, Bags(entries.view(bags.ids.shape), bags.starts, 0, "zero", PADDING)


def quantized_lookup(
    packed: Tensor, coding: Coding, ids: Tensor, row_offset: int, out_of_range: str
) -> Tensor:
    values, _ = decoded_entries(packed, coding, Bags(ids, None, row_offset, out_of_range))
    return values.to(coding.dtype).view(*ids.shape, coding.width).detach()


def quantized_sum(
    packed: Tensor, coding: Coding, weights: Tensor | None, mean: bool, bags: Bags
) -> Tensor:
    values, entries = decoded_entries(packed, coding, bags)
    return bag_sum(values, weights, mean, entries).to(coding.dtype)


def quantized_max(
    packed: Tensor, coding: Coding, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    values, entries = decoded_entries(packed, coding, bags)
    best, winners = bag_max(values, weights, with_winners, entries)
    return best.to(coding.dtype), winners


def quantized_dots(packed: Tensor, coding: Coding, vectors: Tensor, bags: Bags) -> Tensor:
    values, entries = decoded_entries(packed, coding, bags)
    return bag_dots(values, vectors, entries)
