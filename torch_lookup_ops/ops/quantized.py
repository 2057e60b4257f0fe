"""Lookups and bags of a QuantizedTable. Only weights and vectors have derivatives.

Each operator is laid out like its namesake for floats, with the table's packed rows in the
table's place and its format in the place of the gradient options.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager
from ..backends import BY_DEVICE, backend_for, cpu
from ..backends.coding import MAX_WIDTH, Coding
from ..backends.cpu.calls import coding_number
from ..backends.matrices import as_matrix, from_summable
from ..backends.types import Bags
from ..checks import check_dense, check_floats, check_shape
from ..indexing import POLICIES, bad_id_error, check_table_and_ids
from ..quantized.stored import DTYPES
from ..quantized.table import QuantizedTable
from .bag_max import BagMax
from .bag_products import BagDots, BagSum, mean_share, with_batched_entries
from .bag_rules import BAGS_SCHEMA, NAME, are_padded_bags, check_bags
from .operator import REFUSALS, Operator

# `format` is bits, group_size, signed, and then the shape of a row.
_FORMAT_SCHEMA = "int[] format, ScalarType dtype"
QUANTIZED = "quantized"  # How a format_text starts.


def rows_tensor(table: Tensor | QuantizedTable) -> Tensor:
    """The tensor that has a row for each id."""
    return table.packed if isinstance(table, QuantizedTable) else table


def format_of(table: QuantizedTable) -> tuple[Any, Any]:
    coding = table.coding
    return [coding.bits, coding.group_size, int(coding.signed), *table.shape[1:]], coding.dtype


def coding_of(format: Sequence[int], dtype: torch.dtype) -> Coding:
    return Coding(math.prod(format[3:]), format[0], format[1], bool(format[2]), dtype)


def format_text(table: QuantizedTable) -> str:
    """The format, for an operator that has room for one string beside a table."""
    format, dtype = format_of(table)
    return " ".join([QUANTIZED, *[f"{int(field)}" for field in (DTYPES.index(dtype), *format)]])


def table_from_text(packed: Tensor, text: str) -> QuantizedTable:
    coding, row_shape = _parsed(text)
    return QuantizedTable(packed, torch.Size((packed.shape[0], *row_shape)), coding)


@functools.cache
def _parsed(text: str) -> tuple[Coding, Sequence[int]]:
    dtype, *format = map(int, text.split()[1:])
    return coding_of(format, DTYPES[dtype]), format[3:]


def _row_shape(packed: Tensor, format: Sequence[int], dtype: torch.dtype) -> Sequence[int]:
    if dtype not in DTYPES:
        raise TypeError(f"packed rows cannot be read as {dtype}.")
    if not (
        len(format) >= 3
        and format[0] in (8, 4)
        and 0 < format[1] <= MAX_WIDTH
        and math.prod(format[3:]) <= MAX_WIDTH
        and packed.dtype == torch.uint8
        and packed.shape[1:] == (coding_of(format, dtype).row_bytes,)
    ):
        raise ValueError(f"packed rows of shape {list(packed.shape)} do not have format {format}.")
    return format[3:]


def lookup_shortcut(table: QuantizedTable, ids: Tensor, row_offset: int, policy: str) -> Any:
    """Computes a common call, or gives None. Checks can wait until the kernel refuses a call."""
    packed, coding = table.packed, table.coding
    if not (is_eager(packed, ids) and packed.is_cpu and BY_DEVICE["cpu"] is cpu):
        return None
    try:
        rows = cpu.quantized_lookup_kernel(
            packed, coding_number(coding), ids, row_offset, POLICIES[policy]
        )
    except REFUSALS:
        return None
    if len(table.shape) == 2 and coding.dtype is not torch.float64:
        return rows
    return from_summable(rows, ids.shape + table.shape[1:], coding.dtype)


class QuantizedLookup(Operator):
    schema = (
        f"_quantized_lookup(Tensor packed, Tensor ids, {_FORMAT_SCHEMA}, SymInt row_offset, "
        "str out_of_range) -> Tensor"
    )
    differentiable = ()

    def check(self, packed: Tensor, ids: Tensor, *args: Any) -> Sequence[int]:
        check_table_and_ids("embedding_lookup", packed, ids, *args[2:])
        return (*ids.shape, *_row_shape(packed, *args[:2]))

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=args[3])

    def compute(self, packed: Tensor, ids: Tensor, format: Any, dtype: Any, *rule: Any) -> Tensor:
        rows = backend_for(packed).quantized_lookup(packed, coding_of(format, dtype), ids, *rule)
        return from_summable(rows, (*ids.shape, *format[3:]), dtype)

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        if isinstance(error, IndexError):
            return bad_id_error("embedding_lookup", args[1], args[0].shape[0], args[4])
        return error

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return (self(*args), dims[1]) if dims[0] is None else super().vmap(size, dims, *args)


class QuantizedSum(BagSum):
    schema = (
        f"_quantized_sum(Tensor packed, Tensor? weights, bool mean, {_FORMAT_SCHEMA}, "
        f"{BAGS_SCHEMA}) -> Tensor"
    )
    differentiable = (1,)

    def check(self, packed: Tensor, weights: Tensor | None, *args: Any) -> Sequence[int]:
        bags = Bags(*args[3:])
        check_bags(packed, weights, bags)
        return (*bags.shape, *_row_shape(packed, *args[1:3]))

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=args[4])

    def compute(self, packed: Tensor, weights: Tensor | None, mean: bool, *args: Any) -> Tensor:
        (format, dtype), bags = args[:2], Bags(*args[2:])
        coding = coding_of(format, dtype)
        sums = backend_for(packed).quantized_sum(packed, coding, weights, mean, bags)
        return from_summable(sums, (*bags.shape, *format[3:]), dtype)

    def backward(
        self, grad: Tensor, needs: Sequence[bool], packed: Any, weights: Any, mean: bool, *args: Any
    ) -> list[Tensor | None]:
        if mean:
            grad = mean_share(grad, Bags(*args[2:]), packed.shape[0])
        return [None, quantized_dots(packed, grad, *args).to(weights.dtype)]

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        if dims[0] is None and are_padded_bags(dims, args):
            return self(*with_batched_entries(size, dims, args)), 0
        return Operator.vmap(self, size, dims, *args)


class QuantizedDots(BagDots):
    schema = (
        f"_quantized_dots(Tensor packed, Tensor vectors, {_FORMAT_SCHEMA}, {BAGS_SCHEMA}) -> Tensor"
    )
    differentiable = (1,)

    def check(self, packed: Tensor, vectors: Tensor, *args: Any) -> Sequence[int]:
        bags = Bags(*args[2:])
        check_bags(packed, None, bags)
        check_dense(NAME, "vectors", vectors, packed)
        check_floats(NAME, "vectors", vectors)
        check_shape(NAME, "vectors", vectors, (*bags.shape, *_row_shape(packed, *args[:2])))
        return bags.ids.shape

    def compute(self, packed: Tensor, vectors: Tensor, *args: Any) -> Tensor:
        bags = Bags(*args[2:])
        matrix = as_matrix(vectors, len(bags.shape))
        return backend_for(packed).quantized_dots(packed, coding_of(*args[:2]), matrix, bags)

    def backward(
        self, grad: Tensor, needs: Sequence[bool], packed: Any, vectors: Any, *args: Any
    ) -> list[Tensor | None]:
        sums = quantized_sum(packed, grad, False, args[0], torch.float32, *args[2:])
        return [None, sums.to(vectors.dtype)]


quantized_lookup = QuantizedLookup()
quantized_sum = QuantizedSum()
quantized_dots = QuantizedDots()


class QuantizedMax(BagMax):
    schema = (
        f"_quantized_max(Tensor packed, Tensor? weights, bool with_winners, {_FORMAT_SCHEMA}, "
        f"{BAGS_SCHEMA}) -> (Tensor, Tensor)"
    )
    differentiable = (1,)
    summing = quantized_sum

    def check(self, packed: Tensor, weights: Tensor | None, *args: Any) -> Sequence[int]:
        return quantized_sum.check(packed, weights, *args)

    def fake(self, *args: Any) -> tuple[Tensor, Tensor]:
        winners = (Bags(*args[5:]).total if args[2] else 0, *args[3][3:])
        return quantized_sum.fake(*args), args[0].new_empty(winners, dtype=torch.int64)

    def compute(
        self, packed: Tensor, weights: Tensor | None, with_winners: bool, *args: Any
    ) -> tuple[Tensor, Tensor]:
        (format, dtype), bags = args[:2], Bags(*args[2:])
        coding = coding_of(format, dtype)
        best, winners = backend_for(packed).quantized_max(
            packed, coding, weights, with_winners, bags
        )
        return (
            from_summable(best, (*bags.shape, *format[3:]), dtype),
            winners.view(winners.shape[0], *format[3:]),
        )


quantized_max = QuantizedMax()
