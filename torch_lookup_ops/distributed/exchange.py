"""Fetches rows from the ranks that own them, and sends their gradients back.

A request is twice a row's number, plus one if the row is fetched as padding and gets no gradient.
Sorted requests are therefore in the order of their owners.
"""

import weakref
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from .._compat import distributed_like, timeout_of
from ..backends import backend_for
from ..backends.types import Bags, accumulator_of
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..indexing import MISSING
from ..shards import local_part
from .buffers import add_up, empty_buffer, look_up

_FAILED = -1
_TWINS: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def rows_per_rank(rows: int, ranks: int) -> int:
    """As DTensor splits them: the last ranks get what is left, which may be nothing."""
    return -(-rows // ranks)


def _group_of(table: DTensor) -> Any:
    """DDP starts its all-reduces on the default group at moments that can differ between ranks.

    So a table on that group talks over a twin of it, where the order of calls is always the same.
    """
    group = table.device_mesh.get_group()
    if group is not dist.group.WORLD:
        return group
    if group not in _TWINS:
        timeout = timeout_of(group, table.device_mesh.device_type)
        _TWINS[group] = weakref.ref(dist.new_group(timeout=timeout))
    return _TWINS[group]()


def _all_to_all(sent: Tensor, sent_sizes: list[int], sizes: list[int], group: Any) -> Tensor:
    received = empty_buffer(sent, (sum(sizes), *sent.shape[1:]))
    dist.all_to_all_single(received, sent, sizes, sent_sizes, group)
    return received


def _raise_everywhere(error: Exception | None, group: Any) -> None:
    """Raises a rank's own error, or else a copy of the first that another rank had."""
    reports: list[Any] = [None] * group.size()
    known = (IndexError, TypeError, ValueError)
    kind = next((kind for kind in known if isinstance(error, kind)), RuntimeError)
    dist.all_gather_object(reports, error and (kind, f"rank {dist.get_rank()}: {error}"), group)
    if error is not None:
        raise error
    kind, message = next(filter(None, reports))
    raise kind(f"On {message}")


class _Route(NamedTuple):
    """How many rows this rank asks of each rank, and how many each rank asks of it."""

    asked: list[int]
    served: list[int]


def _agree_on_route(table: DTensor, requests: Tensor | Exception) -> _Route:
    group, device = _group_of(table), local_part(table).device
    ranks, error = group.size(), requests if isinstance(requests, Exception) else None
    signature = zlib.crc32(f"{list(table.shape)} {table.dtype}".encode())
    header = torch.tensor([[_FAILED, signature]] * ranks, device=device)
    if isinstance(requests, Tensor):
        firsts = torch.arange(ranks + 1, device=device) * (2 * rows_per_rank(table.shape[0], ranks))
        header[:, 0] = torch.searchsorted(requests, firsts).diff()
    served, signatures = _all_to_all(header, [1] * ranks, [1] * ranks, group).T.tolist()
    if _FAILED in served:
        _raise_everywhere(error, group)
    if len(set(signatures)) > 1:
        raise RuntimeError(
            f"This rank called a sharded {table.dtype} table of shape {list(table.shape)}, but "
            "another rank called a different one. All ranks must call the same tables in the same "
            "order, with no ids if they have none."
        )
    return _Route(header[:, 0].tolist(), served)


def _first_row(table: DTensor) -> int:
    mesh = table.device_mesh
    return mesh.get_local_rank() * rows_per_rank(table.shape[0], mesh.size())


def _unrounded(grad: Tensor) -> Tensor:
    """Sums travel in at least float32, since their owner has more to add to them."""
    if isinstance(grad, RowGrad):
        return add_up(grad.store.row_sums(), len(grad))
    return grad.to(accumulator_of(grad.dtype)).contiguous()


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: DTensor, requests: Tensor, route: _Route) -> Tensor:
        group, shard = _group_of(table), local_part(table)
        wanted = _all_to_all(requests, route.asked, route.served, group)
        rows = look_up(shard, wanted >> 1, _first_row(table), "error")
        ctx.table, ctx.wanted, ctx.route = table, wanted, route
        return _all_to_all(rows, route.served, route.asked, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        table, wanted, route = ctx.table, ctx.wanted, ctx.route
        group, shard = _group_of(table), local_part(table)
        received = _all_to_all(_unrounded(grad), route.asked, route.served, group)
        rows = (wanted >> 1).masked_fill_((wanted & 1).bool(), MISSING)
        store = RowStore(shard.shape, shard.dtype, shard.device)
        entries = Bags(rows.unsqueeze(1), None, _first_row(table), "zero")
        store.add_terms([backend_for(shard).group(received, None, entries, shard.shape[0])])
        store.scale(1 / group.size())
        return distributed_like(table, RowGrad(store)), None, None


def fetch_rows(table: DTensor, requests: Tensor | Exception) -> Tensor:
    """One row for each of the sorted, distinct requests. Every rank must call it.

    A rank that has failed passes its error instead, and then every rank raises.
    """
    return _Fetch.apply(table, requests, _agree_on_route(table, requests))
