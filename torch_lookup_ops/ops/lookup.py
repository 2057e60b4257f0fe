"""embedding_lookup: the rows of a table that ids name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager, never_compiled, same_raggedness
from ..backends import BY_DEVICE, backend_for, cpu
from ..backends.types import Bags
from ..checks import FLOAT_DTYPES, check_is_tensor, check_out
from ..gradients.layouts import ALL_LAYOUTS, check_grad_layout, layout_for_graph
from ..indexing import POLICIES, bad_id_error, check_table_and_ids, padding_id
from ..quantized.table import QuantizedTable
from ..shards import is_dtensor
from .bag_products import bag_sum, table_gradient
from .operator import LIBRARY, REFUSALS, Operator, Spec, define_composite, is_final
from .out import write_out
from .quantized import format_of, lookup_shortcut, quantized_lookup

_NAME = "embedding_lookup"
_ARGUMENTS = (
    "Tensor table, Tensor ids, SymInt row_offset=0, str out_of_range='error', "
    "SymInt? padding_idx=None, str grad_layout='dense', bool scale_grad_by_freq=False"
)
FEW_IDS = 500  # From kPiece in csrc/kernels/pool.cpp on, the kernels add in another order.
_FEW_VALUES = 1 << 18
_SMALL_TABLE_BYTES = 4 << 20  # A larger gradient gains from huge pages.


def embedding_lookup(
    table: Tensor | QuantizedTable,
    ids: Tensor,
    *,
    row_offset: int = 0,
    out_of_range: str = "error",
    padding_idx: int | None = None,
    grad_layout: str = "dense",
    scale_grad_by_freq: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the rows of `table` that `ids` name, with shape `ids.shape + table.shape[1:]`.

    Args:
        table: A tensor of rank 1 or more, of any dtype and strides, or a QuantizedTable.
        ids: Integers of any dtype, rank and strides, or a jagged nested tensor of them.
        row_offset: The id of the table's first row.
        out_of_range: What other ids give: "error", "zero", "clamp" or "wrap".
        padding_idx: An id that gets no gradient. A negative one counts back from the table's end.
        grad_layout: What arrives in `table.grad`: "dense", "rows" (a RowGrad) or "coo".
        scale_grad_by_freq: Divides each row's gradient by the number of times it was looked up.
        out: A tensor to write the result to, for inference.
    """
    if out is None:
        result = lookup.shortcut(
            table, ids, row_offset, out_of_range, padding_idx, grad_layout, scale_grad_by_freq
        )
        if result is not None:
            return result
    if isinstance(table, QuantizedTable):
        return _lookup_quantized(
            table, ids, row_offset, out_of_range, padding_idx, grad_layout, out
        )
    check_is_tensor(_NAME, table=table, ids=ids)
    if is_dtensor(table) and out is None:
        from . import lookup_sharded  # noqa: F401

        if grad_layout != "dense":  # A graph cannot return a DTensor of rows.
            options = (row_offset, out_of_range, padding_idx, grad_layout, scale_grad_by_freq)
            return _lookup_uncompiled(table, ids, *options)
    layout = layout_for_graph(grad_layout, table)
    options = (row_offset, out_of_range, padding_idx, layout, scale_grad_by_freq)
    if out is not None:
        return _lookup_out(table, ids, *options, out=out)
    if isinstance(ids, Tensor) and ids.is_nested:
        return _lookup_jagged(table, ids, *options)
    return lookup(table, ids, *options)


def _as_bags(table: Tensor | Spec, ids: Tensor, row_offset: int, policy: str, padding: Any) -> Bags:
    padding = padding_id(_NAME, padding, table.shape[0], row_offset, policy)
    return Bags(ids, None, row_offset, policy, padding)


def _one_bag_per_id(bags: Bags) -> Bags:
    """For derivatives, a lookup is a sum over bags of one id."""
    return Bags(bags.ids.unsqueeze(-1), *bags[1:])


def _suits_torch(table: Tensor, ids: Tensor) -> bool:
    """Whether torch's own lookup gives the same gradient sooner: its backward needs no Python."""
    return (
        0 < (count := ids.numel()) <= FEW_IDS
        and table.dtype in (torch.float32, torch.float64)  # It sums half types as they are.
        and ids.dtype in (torch.int64, torch.int32)
        and table.dim() == 2
        and 0 < table.nbytes <= _SMALL_TABLE_BYTES
        and count * table.shape[1] <= _FEW_VALUES
        and _is_whole(table)
        and _is_whole(ids)
    )


def _is_whole(tensor: Tensor) -> bool:
    """Unlike the kernels, torch would read storage that has been freed or shrunk."""
    if tensor.is_nested or not (tensor.is_cpu and tensor.is_contiguous()):
        return False
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    return end <= tensor.untyped_storage().nbytes()


class EmbeddingLookup(Operator):
    schema = f"embedding_lookup({_ARGUMENTS}) -> Tensor"

    def check(
        self,
        table: Tensor,
        ids: Tensor,
        row_offset: int,
        out_of_range: str,
        padding_idx: int | None,
        grad_layout: str,
        by_frequency: bool,
    ) -> Sequence[int]:
        check_table_and_ids(_NAME, table, ids, row_offset, out_of_range)
        padding_id(_NAME, padding_idx, table.shape[0], row_offset, out_of_range)
        check_grad_layout(_NAME, grad_layout)
        return (*ids.shape, *table.shape[1:])

    def compute(self, table: Tensor, ids: Tensor, row_offset: int, policy: str, *_: Any) -> Tensor:
        return backend_for(table).lookup(table, ids, row_offset, policy)

    def shortcut(  # type: ignore[override]
        self,
        table: Any,
        ids: Tensor,
        row_offset: int = 0,
        out_of_range: str = "error",
        padding_idx: int | None = None,
        grad_layout: str = "dense",
        scale_grad_by_freq: bool = False,
    ) -> Tensor | None:
        if not (is_eager(table, ids) and table.is_cpu and BY_DEVICE["cpu"] is cpu):
            return None
        if type(row_offset) is not int:  # The binding would truncate some kinds of float.
            return None
        try:
            if grad_layout not in ALL_LAYOUTS:
                return None
            padding: Any = -1
            if padding_idx is not None:
                padding = padding_id(_NAME, padding_idx, len(table), row_offset, out_of_range)
            if table.requires_grad and torch.is_grad_enabled():
                rule = row_offset, out_of_range, grad_layout, scale_grad_by_freq
                if rule == (0, "error", "dense", False) and _suits_torch(table, ids):
                    return torch.embedding(table, ids, padding)
                options = (row_offset, out_of_range, padding_idx, grad_layout, scale_grad_by_freq)
                return self.function.apply(table, ids, *options, self.compute)
            return cpu.lookup_kernel(table, ids, row_offset, POLICIES[out_of_range])
        except REFUSALS:
            return None

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        table, ids, row_offset = args[:3]
        if isinstance(error, IndexError):
            return bad_id_error(_NAME, ids, table.shape[0], row_offset)
        return error

    def backward(
        self, grad: Tensor, needs: Sequence[bool], table: Spec, ids: Tensor, *args: Any
    ) -> list[Tensor]:
        bags, options = _as_bags(table, ids, *args[:3]), args[3:]
        if options == ("dense", False) and grad.dtype in FLOAT_DTYPES and is_final(grad, ids):
            return [backend_for(grad).lookup_transpose(grad, bags, table.shape[0])]
        return [table_gradient(grad, None, table, options, _one_bag_per_id(bags))]

    def jvp(self, tangents: Sequence[Any], result: Tensor, *args: Any) -> Tensor:
        bags = _as_bags(*args[:5])
        if bags.padding is None:
            return self(tangents[0], *args[1:])
        return bag_sum(tangents[0], None, False, *args[5:], *_one_bag_per_id(bags))

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        table, ids, *options = args
        if dims[0] is None:
            return self(*args), dims[1]
        if dims[1] is None and table.dim() > 1:
            return self(table.movedim(dims[0], 1), ids, *options), ids.dim()
        return super().vmap(size, dims, *args)

    def on_shards(self, *args: Any) -> Tensor | None:
        if is_dtensor(args[0]) or is_dtensor(args[1]):
            from .lookup_sharded import sharded_lookup

            return sharded_lookup(*args)
        return None


lookup = EmbeddingLookup()


@never_compiled
def _lookup_uncompiled(*args: Any) -> Tensor:
    return lookup(*args)


def _lookup_out(table: Tensor, ids: Tensor, *options: Any, out: Tensor) -> Tensor:
    def compute_into(table: Tensor, ids: Tensor, row_offset: int, policy: str, *_: Any) -> bool:
        return backend_for(table).lookup_into(table, ids, row_offset, policy, out)

    return write_out(_NAME, lookup, compute_into, out, *lookup.all_arguments(table, ids, *options))


def _jagged_values(table: Tensor, ids: Any) -> Tensor:
    if ids.layout != torch.jagged or not ids.is_nested or table.is_nested:
        raise TypeError(f"{_NAME}: only ids may be nested, and they must have layout=torch.jagged.")
    return ids.values()


def _lookup_jagged(table: Tensor, ids: Any, *options: Any) -> Tensor:
    values = _jagged_values(table, ids)
    return same_raggedness(ids, lookup(*lookup.all_arguments(table, values, *options)))


def _lookup_quantized(
    table: QuantizedTable,
    ids: Tensor,
    row_offset: int,
    policy: str,
    padding_idx: int | None,
    grad_layout: str,
    out: Tensor | None,
) -> Tensor:
    if padding_idx is not None or grad_layout != "dense":  # Without a gradient, neither matters.
        padding_id(_NAME, padding_idx, len(table), row_offset, policy)
        check_grad_layout(_NAME, grad_layout)
    rows = lookup_shortcut(table, ids, row_offset, policy)
    if rows is None:
        check_is_tensor(_NAME, ids=ids)
        jagged = isinstance(ids, Tensor) and ids.is_nested
        values = _jagged_values(table.packed, ids) if jagged else ids
        rows = quantized_lookup(table.packed, values, *format_of(table), row_offset, policy)
        rows = same_raggedness(ids, rows) if jagged else rows
    if out is None:
        return rows
    check_is_tensor(_NAME, out=out)
    check_out(_NAME, out, rows, rows.shape)
    return out.copy_(rows)


define_composite(
    f"embedding_lookup.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)", _lookup_out
)
LIBRARY.impl(lookup.op, _lookup_jagged, "AutogradNestedTensor")
