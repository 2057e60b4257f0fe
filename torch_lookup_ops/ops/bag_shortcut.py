"""Common embedding_bag calls that need no gradient, in one call of a CPU kernel."""

from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager
from ..backends import BY_DEVICE, cpu
from ..backends.cpu.calls import ABSENT, coding_number
from ..gradients.layouts import GRAD_LAYOUTS
from ..indexing import POLICIES
from ..quantized.table import QuantizedTable
from .operator import REFUSALS

_IS_MEAN = {"sum": False, "mean": True}


def bag_shortcut(
    table: Any,
    ids: Tensor,
    offsets: Tensor | None,
    reduce: str,
    weights: Tensor | None,
    has_last: bool,
    row_offset: int,
    policy: str,
    padding: int | None,
    grad_layout: str,
) -> Tensor | None:
    """Gives None for other calls. The kernel refuses every bad one, so checks can wait for that."""
    quantized = type(table) is QuantizedTable
    data = table.packed if quantized else table
    if not (is_eager(data, ids) and data.is_cpu and BY_DEVICE["cpu"] is cpu):
        return None
    if reduce == "max" or (data.requires_grad and torch.is_grad_enabled()):
        return None
    if quantized and (len(table.shape) != 2 or table.coding.dtype is torch.float64):
        return None
    if weights is not None and not (
        is_eager(weights, weights)
        and weights.shape == ids.shape
        and weights.dtype is torch.float32
        and not (weights.requires_grad and torch.is_grad_enabled())
    ):
        return None
    try:
        if grad_layout not in GRAD_LAYOUTS or not (offsets is None or type(offsets) is Tensor):
            return None
        if type(row_offset) is not int:
            return None
        if padding is not None and (type(padding) is not int or padding < 0):
            return None
        return cpu.sum_given_bags(
            data,
            coding_number(table.coding) if quantized else 0,
            ids,
            ABSENT if offsets is None else offsets,
            -1 if offsets is None else 1 if has_last else 0,
            ABSENT if weights is None else weights,
            _IS_MEAN[reduce],
            row_offset,
            POLICIES[policy],
            -1 if padding is None else padding,
        )
    except REFUSALS:
        return None
