"""Fetches rows from the ranks that own them, and sends their gradients back.

A request is twice a row's number, plus one if the row is fetched as padding and gets no gradient.
Sorted requests are therefore in the order of their owners.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._compat import distributed_like
from ..backends import backend_for
from ..backends.types import Bags, accumulator_of
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..indexing import MISSING
from ..shards import local_part
from .buffers import add_up, look_up
from .channel import Channel, channel_of


def _rows_per_rank(rows: int, mesh: DeviceMesh) -> int:
    return -(-rows // mesh.size())


def held_rows(rows: int, mesh: DeviceMesh) -> range:
    """As DTensor splits them: the last ranks get what is left, which may be nothing."""
    step = _rows_per_rank(rows, mesh)
    return range(rows)[mesh.get_local_rank() * step :][:step]


class _Route(NamedTuple):
    """`asked` counts the rows that this rank asks of each rank, `served` those each asks of it."""

    channel: Channel
    call: str
    first_row: int
    asked: list[int]
    served: list[int]


def _unrounded(grad: Tensor) -> Tensor:
    """Sums travel in at least float32, since their owner has more to add to them."""
    if isinstance(grad, RowGrad):
        return add_up(grad.store.row_sums(), len(grad))
    return grad.to(accumulator_of(grad.dtype)).contiguous()


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: DTensor, requests: Tensor, route: _Route) -> Tensor:
        wanted = route.channel.all_to_all(requests, route.asked, route.served)
        rows = look_up(local_part(table), wanted >> 1, route.first_row, "error")
        ctx.table, ctx.wanted, ctx.route = table, wanted, route
        return route.channel.all_to_all(rows, route.served, route.asked)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        table, wanted, route, shard = ctx.table, ctx.wanted, ctx.route, local_part(ctx.table)
        route.channel.handshake(f"the backward of {route.call}", route.asked, shard.device)
        received = route.channel.all_to_all(_unrounded(grad), route.asked, route.served)
        rows = (wanted >> 1).masked_fill_((wanted & 1).bool(), MISSING)
        store = RowStore(shard.shape, shard.dtype, shard.device)
        entries = Bags(rows.unsqueeze(1), None, route.first_row, "zero")
        store.add_terms([backend_for(shard).group(received, None, entries, shard.shape[0])])
        store.scale(1 / len(route.asked))
        return distributed_like(table, RowGrad(store)), None, None


def fetch_rows(table: DTensor, number: int, requests: Tensor | Exception) -> Tensor:
    """One row for each of the sorted, distinct requests. Every rank must call it.

    `number` is the table's among those of its channel. A rank that has failed passes its error in
    place of the requests, and then every rank raises.
    """
    mesh, rows, device = table.device_mesh, table.shape[0], local_part(table).device
    asked: Any = requests
    if isinstance(requests, Tensor):
        firsts = torch.arange(mesh.size() + 1, device=device) * (2 * _rows_per_rank(rows, mesh))
        asked = torch.searchsorted(requests, firsts).diff().tolist()
    channel, name = channel_of(mesh), f"table {number} ({table.dtype} {list(table.shape)})"
    served = channel.handshake(f"the forward of {name}", asked, device)
    call = f"call {next(channel.call_numbers)}, to {name}"
    route = _Route(channel, call, held_rows(rows, mesh).start, asked, served)
    return _Fetch.apply(table, requests, route)
