"""Lookups and takes, in torch operators that ONNX has.

An ONNX graph cannot raise. So an index that we refuse becomes one past the end, for which the
standard requires Gather to fail. Left as it is, a negative id would count from the end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.coding import decode, pairs_by_arithmetic
from ..backends.types import Bags, accumulator_of
from ..indexing import MISSING, can_refuse, resolve
from ..ops.quantized import coding_of
from ..ops.take import taken_shape

# Gives the rows at int64 places of any shape.
Read = Callable[[Tensor], Tensor]


def reader_of(table: Tensor) -> Read:
    return lambda rows: (
        torch.ops.aten.embedding(table, rows) if table.dim() == 2 else _rows(table, rows)
    )


def _rows(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *table.shape[1:]))


def reader_of_codes(packed: Tensor, format: Sequence[int], dtype: torch.dtype) -> Read:
    coding = coding_of(format, dtype)

    def read(rows: Tensor) -> Tensor:
        named = packed.index_select(0, rows.reshape(-1))
        values = decode(named, pairs_by_arithmetic(named, coding), coding)
        return values.reshape((*rows.shape, *format[3:]))

    return read


def per_row(marks: Tensor, values: Tensor) -> Tensor:
    """`marks` with axes of 1 at the end, to broadcast against `values`."""
    return marks.reshape((*marks.shape, *[1] * (values.dim() - marks.dim())))


def _zero_where(absent: Tensor, values: Tensor) -> Tensor:
    if values.dtype == torch.bool:  # ONNX Runtime's Where takes only the common numeric types.
        return values & ~absent
    if not values.is_floating_point() and values.element_size() < 8:
        return values.long().masked_fill(absent, 0).to(values.dtype)
    return values.masked_fill(absent, 0)


def _read_resolved(read: Read, rows: Tensor, size: int, policy: str, has_padding: bool) -> Tensor:
    places = rows.masked_fill(rows == MISSING, size) if can_refuse(size, policy) else rows
    if policy != "zero" and not has_padding:
        return read(places)
    values = read(places.clamp(min=0))
    return _zero_where(per_row(rows < 0, values), values)


def _readable(tensor: Tensor, axis: int, policy: str) -> Tensor:
    """Under "zero", even an empty axis needs a place to read."""
    if policy != "zero" or tensor.shape[axis] != 0:
        return tensor
    return tensor.new_zeros([1 if at == axis else size for at, size in enumerate(tensor.shape)])


def entries_of(make_reader: Callable[..., Read], table: Tensor, bags: Bags, *format: Any) -> Tensor:
    """Each id's row, or zeros."""
    ids, size, policy = bags.ids, table.shape[0], bags.out_of_range
    read = make_reader(_readable(table, 0, policy), *format)
    if policy == "error" and bags.row_offset == 0 and bags.padding is None:
        return read(ids.long().masked_fill(ids.long() < 0, size))
    rows = resolve(ids, size, policy, bags.row_offset, bags.padding)
    return _read_resolved(read, rows, size, policy, bags.padding is not None)


def lookup(table: Tensor, ids: Tensor, row_offset: int, policy: str, *_: Any) -> Tensor:
    return entries_of(reader_of, table, Bags(ids, None, row_offset, policy))


def quantized_lookup(packed: Tensor, ids: Tensor, format: Any, dtype: Any, *rule: Any) -> Tensor:
    return entries_of(reader_of_codes, packed, Bags(ids, None, *rule), format, dtype).to(dtype)


def _reader_along(x: Tensor, axis: int, broadcast: bool) -> Read:
    def read(places: Tensor) -> Tensor:
        if not broadcast:
            return x.gather(axis, places)
        shape = taken_shape("take_along_axis", x.shape, places.shape, axis, True)
        sizes = [-1 if at == axis else size for at, size in enumerate(shape)]
        return x.expand(sizes).gather(axis, places.expand(shape))

    return read


def take(x: Tensor, indices: Tensor, axis: int | None, broadcast: bool, policy: str) -> Tensor:
    if axis is None:
        x, indices, axis = x.reshape(-1), indices.reshape(-1), 0
    axis, size = axis % x.dim(), x.shape[axis]
    read = _reader_along(_readable(x, axis, policy), axis, broadcast)
    if policy == "error" and indices.dtype != torch.uint64:
        return read(indices.long())  # GatherElements has our rule.
    rows = resolve(indices, size, policy, counts_from_end=True)
    return _read_resolved(read, rows, size, policy, False)


def log_softmax_take(
    logits: Tensor, indices: Tensor, axis: int, temperature: float, ignore_index: int
) -> tuple[Tensor, None]:
    axis, size = axis % logits.dim(), logits.shape[axis]
    has_axis = indices.dim() == logits.dim()
    wide = logits.to(accumulator_of(logits.dtype))
    logs = (wide if temperature == 1 else wide / wide.new_full((), temperature)).log_softmax(axis)
    classes = resolve(
        indices if has_axis else indices.unsqueeze(axis), size, "error", 0, ignore_index
    )
    result = _read_resolved(_reader_along(logs, axis, True), classes, size, "error", True)
    return result if has_axis else result.squeeze(axis), None


def renorm_rows_(
    table: Tensor, ids: Tensor, max_norm: float, norm_type: float, row_offset: int, policy: str
) -> None:
    """An ONNX graph keeps no state, so each run starts from the exported table."""
    size = table.shape[0]
    rows = resolve(ids, size, policy, row_offset).reshape(-1)
    rows = rows.masked_fill(rows < 0, size)
    uses = rows.new_zeros(size + 1).scatter_add(0, rows, torch.ones_like(rows))[:size, None]
    precise = table.to(accumulator_of(table.dtype))
    norms = torch.linalg.vector_norm(precise, norm_type, dim=1, keepdim=True)
    scaled = torch.where(
        (uses > 0) & (norms > max_norm), precise * (max_norm / (norms + 1e-7)), precise
    )
    table.copy_(scaled.to(table.dtype))
