"""An operand of a fused einsum, in the one form that tensors and Rows share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._compat import is_eager
from ..backends import BY_DEVICE, cpu
from ..checks import FLOAT_DTYPES, check_dense
from ..gradients.layouts import ALL_LAYOUTS
from ..indexing import padding_id
from ..quantized.table import QuantizedTable
from .lookup import lookup
from .quantized import (
    QUANTIZED,
    format_of,
    format_text,
    quantized_lookup,
    rows_tensor,
    table_from_text,
)

_Result = TypeVar("_Result")


class Operand(NamedTuple):
    """The arguments of a lookup. A tensor that is not looked up is a `table` without `ids`."""

    table: Any
    ids: Any = None
    row_offset: int = 0
    out_of_range: str = "error"
    padding_idx: int | None = None
    grad_layout: str = "dense"
    scale_grad_by_freq: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.table.shape if self.ids is None else self.ids.shape + self.table.shape[1:]

    @property
    def is_quantized(self) -> bool:
        return type(self.table) is QuantizedTable

    def values(self) -> Tensor:
        if self.ids is None:
            return self.table
        if self.is_quantized:
            return quantized_lookup(self.table.packed, self.ids, *format_of(self.table), *self[2:4])
        return lookup(*self)

    def for_schema(self) -> "Operand":
        """A quantized table has no gradient, so its format travels in the place of the layout."""
        if not self.is_quantized:
            return self
        return Operand(self.table.packed, self.ids, *self[2:5], format_text(self.table), False)

    @classmethod
    def from_schema(cls, table: Any, *rest: Any) -> "Operand":
        if rest[4].startswith(QUANTIZED):
            return cls(table_from_text(table, rest[4]), *rest[:4])
        return cls(table, *rest)


def check_operands(operands: Sequence[Operand]) -> None:
    for at, operand in enumerate(operands):
        data = rows_tensor(operand.table)
        check_dense("einsum", f"operand {at}", data, rows_tensor(operands[0].table))
        if operand.ids is not None:
            lookup.check(data, *operand[1:])


def are_eager(operands: Sequence[Operand]) -> bool:
    return all([is_eager(x.table, x.table if x.ids is None else x.ids) for x in operands])


def are_ordinary(operands: Sequence[Operand]) -> bool:
    """Whether they are eager floats of one dtype, whose every fault a CPU kernel would refuse."""
    dtype = operands[0].table.dtype
    if dtype not in FLOAT_DTYPES or BY_DEVICE["cpu"] is not cpu:
        return False
    for table, ids, row_offset, policy, padding_idx, layout, _ in operands:
        if not (is_eager(table, table if ids is None else ids) and table.is_cpu):
            return False
        # The kernels would take a tensor for the offset too.
        if table.dtype != dtype or layout not in ALL_LAYOUTS or type(row_offset) is not int:
            return False
        if padding_idx is not None:
            padding_id("einsum", padding_idx, table.shape[0], row_offset, policy)
    return True


def cached_by_shapes(
    function: Callable[[Any, Any, Any], _Result],
) -> Callable[[Any, Sequence[Operand]], _Result]:
    """Makes `function(key, shapes, ranks of the ids)` a cached function of a key and operands."""
    cached = functools.lru_cache(maxsize=4096)(function)

    def call(key: Any, operands: Sequence[Operand]) -> _Result:
        shapes = tuple([operand.shape for operand in operands])
        ranks = tuple([None if operand.ids is None else operand.ids.dim() for operand in operands])
        try:
            return cached(key, shapes, ranks)
        except TypeError:  # Symbolic sizes have no hash.
            return function(key, shapes, ranks)

    return call
