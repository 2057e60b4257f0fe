"""embedding_lookup on DTensors, as a lookup in each rank's part of the table.

Along each dimension of the mesh:

    table      ids        result            gradient of the table
    Shard(0)   Replicate  Partial           Shard(0)
    Shard(k)   Replicate  Shard, that axis  Shard(k)
    Replicate  Shard(k)   Shard(k)          Partial
    Replicate  Replicate  Replicate         Replicate

Anything else is first redistributed to one of these. A sharding strategy could not express the
first rule, which gives each rank an offset of its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._compat import dispatch_dtensors, group_named
from ..indexing import MISSING, PADDING, padding_id, resolve
from ..shards import from_local, splitting_dims
from .lookup import lookup
from .operator import NAMESPACE

_NAME = "embedding_lookup"


@torch.library.custom_op(f"{NAMESPACE}::_group_rank", mutates_args=())
def _group_rank(beside: Tensor, group: str) -> Tensor:
    """Ranks share torch.compile's cache, so a rank's number must not be a constant in a graph."""
    return beside.new_full((), group_named(group).rank(), dtype=torch.int64)


_group_rank.register_fake(lambda beside, _: beside.new_empty((), dtype=torch.int64))


def _first_row(table: DTensor, beside: Tensor) -> Tensor:
    first, rows = beside.new_zeros(()), beside.new_full((), table.shape[0])
    for dim in splitting_dims(table, [0]):
        group = table.device_mesh.get_group(dim)
        step = (rows + group.size() - 1) // group.size()
        before = torch.minimum(step * _group_rank(beside, group.group_name), rows)
        first, rows = first + before, torch.minimum(step, rows - before)
    return first


def _rule(table: Any, ids: Any, ids_axes: int, by_frequency: bool) -> tuple[Any, ...]:
    """One row of the table above."""
    if type(table) is Shard:
        return (
            table,
            Replicate(),
            Shard(ids_axes + table.dim - 1) if table.dim else Partial(),
            table,
        )
    if type(ids) is Shard and not by_frequency:
        return Replicate(), ids, ids, Partial()
    return (Replicate(),) * 4


def _check_operands(table: Any, ids: Any, grad_layout: str) -> None:
    if not (isinstance(table, DTensor) and isinstance(ids, DTensor)):
        raise TypeError(
            f"{_NAME}: table and ids must both be DTensors, or neither. If all ranks have the same "
            "ids, pass DTensor.from_local(ids, mesh). If not, use tlo.distributed.ShardedEmbedding."
        )
    if table.device_mesh != ids.device_mesh:
        raise ValueError(f"{_NAME}: table is on {table.device_mesh}, but ids on {ids.device_mesh}.")
    if grad_layout.endswith("coo"):
        raise ValueError(f"{_NAME}: a DTensor cannot have a COO gradient. Use grad_layout='rows'.")


def sharded_lookup(*args: Any) -> Tensor:
    table, ids, row_offset, policy, padding_idx, *options = args = lookup.all_arguments(*args)
    _check_operands(table, ids, options[0])
    shape, mesh, size = lookup.check(*args), table.device_mesh, table.shape[0]
    rules = [
        _rule(*placed, ids.dim(), options[1])
        for placed in zip(table.placements, ids.placements, strict=True)
    ]
    table_layout, ids_layout, result_layout, grad_layout = zip(*rules, strict=True)
    if table.placements != table_layout:
        table = table.redistribute(mesh, table_layout)
    shard = table.to_local(grad_placements=grad_layout)
    own_ids = ids.redistribute(mesh, ids_layout).to_local()

    rows = resolve(own_ids, size, policy, row_offset)
    first = _first_row(table, rows)
    if policy == "error" or size == 0:
        # Every rank checks all ids, so all raise together. Adding the zeros keeps that in a graph.
        zeros = rows.new_zeros(1, dtype=torch.uint8).expand(size)
        first = first + lookup(*lookup.all_arguments(zeros, ids.full_tensor(), *args[2:4])).sum()
    rows = rows - first

    def look_up(source: Tensor, rows: Tensor) -> Tensor:
        return lookup(source, rows, 0, "zero", None, *options)

    padding = padding_id(_NAME, padding_idx, size, row_offset, policy)
    if padding is None:
        result = look_up(shard, rows)
    else:
        is_padding = resolve(own_ids, size, policy, row_offset, padding) == PADDING
        result = torch.where(
            is_padding.view(rows.shape + (1,) * (table.dim() - 1)),
            look_up(shard.detach(), rows),
            look_up(shard, rows.masked_fill(is_padding, MISSING)),
        )
    return from_local(result, mesh, result_layout, shape)


dispatch_dtensors(lookup.op, sharded_lookup)
