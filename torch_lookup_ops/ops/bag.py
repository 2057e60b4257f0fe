"""embedding_bag: the sum, mean or maximum of each bag of looked-up rows."""

from typing import Any

import torch
from torch import Tensor

from ..backends.types import Bags
from ..checks import check_choice, check_floats, check_is_tensor
from ..gradients.layouts import check_grad_layout, layout_for_graph
from ..indexing import check_table_and_ids, padding_id
from ..quantized.table import QuantizedTable
from .bag_max import bag_max
from .bag_products import bag_sum
from .bag_rules import NAME, starts_of
from .bag_shortcut import bag_shortcut
from .operator import Operator, define_composite
from .quantized import format_of, quantized_max, quantized_sum, rows_tensor

REDUCTIONS = ("sum", "mean", "max")


def embedding_bag(
    table: Tensor | QuantizedTable,
    ids: Tensor,
    offsets: Tensor | None = None,
    *,
    reduce: str,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    row_offset: int = 0,
    out_of_range: str = "error",
    padding_idx: int | None = None,
    grad_layout: str = "dense",
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """Reduces each bag of the rows that `ids` name, without storing those rows.

    Args:
        table: A float32, float64, float16 or bfloat16 tensor of rank 1 or more, or a
            QuantizedTable.
        ids: Bags along the last axis, one axis cut at `offsets`, or a jagged nested tensor.
        offsets: Where each bag starts. They begin at 0 and never decrease.
        reduce: "sum", "mean" or "max". An empty bag gives zeros.
        weights: A factor for each id's row. "mean" still divides by the number of ids.
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: An id that is left out of its bag, and of the count of "mean".

    The other arguments are those of embedding_lookup.
    """
    result = bag_shortcut(
        table,
        ids,
        offsets,
        reduce,
        weights,
        include_last_offset,
        row_offset,
        out_of_range,
        padding_idx,
        grad_layout,
        scale_grad_by_freq,
    )
    if result is not None:
        return result
    check_is_tensor(NAME, table=rows_tensor(table), ids=ids)
    if weights is not None:
        check_is_tensor(NAME, weights=weights)
    call: Any = _OP if isinstance(ids, torch.fx.Proxy) else _embedding_bag
    return call(
        table,
        ids,
        offsets,
        reduce=reduce,
        weights=weights,
        include_last_offset=include_last_offset,
        row_offset=row_offset,
        out_of_range=out_of_range,
        padding_idx=padding_idx,
        grad_layout=layout_for_graph(grad_layout, table),
        scale_grad_by_freq=scale_grad_by_freq,
    )


def _unpack_jagged(ids: Any, offsets: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    if (
        ids.layout != torch.jagged
        or ids.dim() != 2
        or ids.lengths() is not None
        or offsets is not None
    ):
        raise ValueError(
            f"{NAME}: nested ids must be a contiguous jagged tensor of shape [bags, ragged], "
            "and offsets must then be None."
        )
    if weights is not None and (not weights.is_nested or weights.shape != ids.shape):
        raise ValueError(f"{NAME}: with nested ids, weights must be nested with the same offsets.")
    return ids.values(), ids.offsets(), None if weights is None else weights.values()


def _embedding_bag(
    table: Tensor | QuantizedTable,
    ids: Tensor,
    offsets: Tensor | None = None,
    *,
    reduce: str,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    row_offset: int = 0,
    out_of_range: str = "error",
    padding_idx: int | None = None,
    grad_layout: str = "dense",
    scale_grad_by_freq: bool = False,
) -> Tensor:
    if ids.is_nested:
        ids, offsets, weights = _unpack_jagged(ids, offsets, weights)
        include_last_offset = True
    data = rows_tensor(table)
    check_table_and_ids(NAME, data, ids, row_offset, out_of_range)
    check_choice(NAME, "reduce", reduce, REDUCTIONS)
    check_grad_layout(NAME, grad_layout)
    padding = padding_id(NAME, padding_idx, table.shape[0], row_offset, out_of_range)
    starts = starts_of(NAME, ids, offsets, include_last_offset)
    bags = Bags(ids, starts, row_offset, out_of_range, padding)
    summing: Operator
    maximum: Operator
    if isinstance(table, QuantizedTable):
        summing, maximum, rest = quantized_sum, quantized_max, (*format_of(table), *bags)
    else:
        check_floats(NAME, "table", table)
        summing, maximum, rest = bag_sum, bag_max, (grad_layout, scale_grad_by_freq, *bags)
    if reduce != "max":
        return summing(data, weights, reduce == "mean", *rest)
    trains = table.requires_grad or (weights is not None and weights.requires_grad)
    return maximum(data, weights, trains and torch.is_grad_enabled(), *rest)[0]


_OP = define_composite(
    "embedding_bag(Tensor table, Tensor ids, Tensor? offsets=None, *, str reduce, "
    "Tensor? weights=None, bool include_last_offset=False, SymInt row_offset=0, "
    "str out_of_range='error', SymInt? padding_idx=None, str grad_layout='dense', "
    "bool scale_grad_by_freq=False) -> Tensor",
    _embedding_bag,
    bag_shortcut,
)
