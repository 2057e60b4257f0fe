"""Bags, in torch operators that ONNX has."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..backends.types import Bags, accumulator_of
from ..indexing import MISSING, PADDING, resolve
from ..ops.bag_rules import rows_of
from .select import entries_of, per_row, reader_of, reader_of_codes


def _bag_numbers(bags: Bags) -> Tensor:
    """The bag of each entry. Bad offsets give a bag past the last, on which a runtime fails."""
    starts, entries = bags.starts, bags.ids.shape[0]
    assert starts is not None
    ends = starts[1:]
    marks = starts.new_zeros(entries + 1).scatter_add(0, ends, torch.ones_like(ends))
    faults = (ends < starts[:-1]).long().sum() + starts[:1].abs() + (starts[-1:] - entries).abs()
    return marks.cumsum(0)[:entries].masked_fill(faults != 0, bags.total)


def _reduce(values: Tensor, bags: Bags, maximum: bool = False) -> Tensor:
    if bags.starts is None:
        axis = bags.ids.dim() - 1
        if maximum and values.shape[axis] != 0:
            return values.amax(axis)
        return values.sum(axis)
    targets = per_row(_bag_numbers(bags), values).expand(values.shape)
    shape = (bags.total, *values.shape[1:])
    if maximum:
        return values.new_full(shape, -math.inf).scatter_reduce(0, targets, values, "amax")
    return values.new_zeros(shape).scatter_add(0, targets, values)


def _pool(values: Tensor, weights: Tensor | None, reduce: str, bags: Bags, size: int) -> Tensor:
    values, rows = values.to(accumulator_of(values.dtype)), rows_of(bags, size)
    if weights is not None:
        values = values * per_row(weights.to(values.dtype).masked_fill(rows < 0, 0), values)
    if reduce == "sum":
        return _reduce(values, bags)
    counted = per_row(rows != PADDING, values)
    counts = _reduce(counted.to(values.dtype), bags)
    if reduce == "mean":
        return _reduce(values, bags) / counts.clamp(min=1)
    best = _reduce(values.masked_fill(~counted, -math.inf), bags, maximum=True)
    # Runtimes differ on whether a NaN wins a maximum.
    has_nan = _reduce(values.isnan().to(values.dtype), bags) > 0
    return best.masked_fill(counts == 0, 0).masked_fill(has_nan, math.nan)


def _of_floats(table: Tensor, weights: Tensor | None, reduce: str, *args: Any) -> Tensor:
    bags = Bags(*args[2:])
    values = entries_of(reader_of, table, bags)
    return _pool(values, weights, reduce, bags, table.shape[0]).to(table.dtype)


def _of_codes(packed: Tensor, weights: Tensor | None, reduce: str, *args: Any) -> Tensor:
    (format, dtype), bags = args[:2], Bags(*args[2:])
    values = entries_of(reader_of_codes, packed, bags, format, dtype)
    return _pool(values, weights, reduce, bags, packed.shape[0]).to(dtype)


def bag_sum(table: Tensor, weights: Tensor | None, mean: bool, *args: Any) -> Tensor:
    return _of_floats(table, weights, "mean" if mean else "sum", *args)


def bag_max(table: Tensor, weights: Tensor | None, _: bool, *args: Any) -> tuple[Tensor, None]:
    return _of_floats(table, weights, "max", *args), None


def quantized_sum(packed: Tensor, weights: Tensor | None, mean: bool, *args: Any) -> Tensor:
    return _of_codes(packed, weights, "mean" if mean else "sum", *args)


def quantized_max(
    packed: Tensor, weights: Tensor | None, _: bool, *args: Any
) -> tuple[Tensor, None]:
    return _of_codes(packed, weights, "max", *args), None


def stack_ids(*args: Any) -> Tensor:
    bags, sizes = Bags(*args[:-1]), args[-1]
    ids, count = bags.ids, len(sizes)
    if bags.starts is None:
        tables = torch.arange(count, device=ids.device).view(count, *[1] * (ids.dim() - 2))
    else:
        tables = _bag_numbers(bags) % count
    # A graph can gain no constant tensors at this stage. The exporter folds these into one.
    sums = itertools.accumulate(sizes, initial=0)
    firsts = torch.cat([ids.new_full((1,), first, dtype=torch.int64) for first in sums])
    read_first = reader_of(firsts)
    size = read_first(tables + 1) - read_first(tables)
    padding = bags.padding if bags.padding is None or bags.padding >= 0 else size + bags.padding
    rows = resolve(ids, size, bags.out_of_range, 0, padding)
    if bags.out_of_range == "error":
        tables = torch.where(rows == MISSING, count + 1, tables)  # Gather then fails.
    stacked = torch.where(rows < 0, rows, rows + read_first(tables))
    return stacked.masked_fill(rows == PADDING, sum(sizes))
