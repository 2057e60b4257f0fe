"""Common embedding_bag calls on the CPU, with as little Python as they allow."""

from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager
from ..backends import BY_DEVICE, cpu
from ..backends.cpu.calls import ABSENT, coding_number
from ..backends.types import accumulator_of
from ..gradients.layouts import GRAD_LAYOUTS
from ..indexing import POLICIES
from ..quantized.table import QuantizedTable
from .bag_products import bag_sum
from .bag_rules import NAME, starts_of
from .operator import REFUSALS

_IS_MEAN = {"sum": False, "mean": True}


def bag_shortcut(
    table: Any,
    ids: Tensor,
    offsets: Tensor | None = None,
    reduce: str = "",
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    row_offset: int = 0,
    out_of_range: str = "error",
    padding_idx: int | None = None,
    grad_layout: str = "dense",
    scale_grad_by_freq: bool = False,
) -> Tensor | None:
    """Gives None for other calls. The kernel refuses every bad one, so checks can wait for that."""
    quantized = type(table) is QuantizedTable
    data = table.packed if quantized else table
    if not (is_eager(data, ids) and data.is_cpu and BY_DEVICE["cpu"] is cpu) or reduce == "max":
        return None
    trains = data.requires_grad
    try:
        if len(table.shape) != 2 or (quantized and table.coding.dtype is torch.float64):
            return None
        if weights is not None:
            if not is_eager(weights, weights) or weights.shape != ids.shape:
                return None
            if weights.dtype is not accumulator_of(data.dtype):
                return None
            trains |= weights.requires_grad
        if grad_layout not in GRAD_LAYOUTS or not (offsets is None or type(offsets) is Tensor):
            return None
        if type(row_offset) is not int:
            return None
        if padding_idx is not None and (type(padding_idx) is not int or padding_idx < 0):
            return None

        def pool(*_: Any) -> Tensor:
            return cpu.sum_given_bags(
                data,
                coding_number(table.coding) if quantized else 0,
                ids,
                ABSENT if offsets is None else offsets,
                -1 if offsets is None else 1 if include_last_offset else 0,
                ABSENT if weights is None else weights,
                _IS_MEAN[reduce],
                row_offset,
                POLICIES[out_of_range],
                -1 if padding_idx is None else padding_idx,
            )

        if not (trains and torch.is_grad_enabled()):
            return pool()
        if quantized:
            return None
        starts = starts_of(NAME, ids, offsets, include_last_offset)
        options = (_IS_MEAN[reduce], grad_layout, scale_grad_by_freq)
        rule = (row_offset, out_of_range, padding_idx)
        return bag_sum.function.apply(table, weights, *options, ids, starts, *rule, pool)
    except REFUSALS:
        return None
