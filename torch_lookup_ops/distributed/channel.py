"""The all-to-alls of sharded tables, and the handshake that makes sure all ranks mean the same one.

Without it, ranks that reach different tables would swap rows or gradients, and none would notice.
"""

import itertools
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._compat import timeout_of
from .buffers import empty_buffer

_FAILED = -1


def _may_differ(ddp: Any) -> bool:
    """A DDP whose constructor raised may lack these attributes."""
    return getattr(ddp, "find_unused_parameters", False) or getattr(ddp, "static_graph", False)


class Channel:
    """What the tables on one process group share. Its counters advance alike on every rank."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.table_numbers, self.call_numbers = itertools.count(), itertools.count()
        self.ddps: weakref.WeakSet[Any] = weakref.WeakSet()  # Those around its tables.
        self._device_type, self._size = mesh.device_type, mesh.size()
        # Weak, so that destroy_process_group stops the group's threads.
        self._group = weakref.ref(mesh.get_group())

    def group(self) -> Any:
        """The mesh's group, or a twin of it where the order of calls is the same on all ranks.

        DDP starts its all-reduces at moments that differ between ranks that use different layers.
        """
        group: Any = self._group()
        is_world = group is dist.group.WORLD
        if is_world or any(_may_differ(ddp) and ddp.process_group is group for ddp in self.ddps):
            twin = dist.new_group(
                None if is_world else dist.get_process_group_ranks(group),
                timeout_of(group, self._device_type),
                dist.get_backend(group),
                use_local_synchronization=not is_world,
            )
            self._group = weakref.ref(twin)
        return self._group()

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Tensor:
        received = empty_buffer(sent, (sum(sizes), *sent.shape[1:]))
        dist.all_to_all_single(received, sent, sizes, sent_sizes, self.group())
        return received

    def handshake(self, step: str, sizes: list[int] | Exception, device: torch.device) -> list[int]:
        """Tells each rank its entry of `sizes`, and returns what the ranks told this one.

        All ranks raise if they are at different steps, or if one passes an error for its sizes.
        """
        own = [_FAILED] * self._size if isinstance(sizes, Exception) else sizes
        signature, ones = zlib.crc32(step.encode()), [1] * self._size
        header = torch.tensor([[size, signature] for size in own], device=device)
        told, signatures = self.all_to_all(header, ones, ones).T.tolist()
        if _FAILED in told:
            self._raise_everywhere(sizes if isinstance(sizes, Exception) else None)
        if len(set(signatures)) > 1:
            steps = (f"rank {rank} is in {at}" for at, rank in self._first_ranks(step).items())
            raise RuntimeError(
                f"The ranks are out of step: {'; '.join(steps)}. All ranks must build and call the "
                "same tables in the same order, and run backward through the same results. A rank "
                "that has no data passes empty ids."
            )
        return told

    def _first_ranks(self, value: Any) -> dict[Any, int]:
        """The values that the ranks pass, each with the first rank that passed it."""
        gathered: list[Any] = [None] * self._size
        dist.all_gather_object(gathered, (value, dist.get_rank()), self.group())
        firsts: dict[Any, int] = {}
        for each, rank in gathered:
            firsts.setdefault(each, rank)
        return firsts

    def _raise_everywhere(self, error: Exception | None) -> None:
        """Raises a rank's own error, or else a copy of the first that another rank had."""
        known = (IndexError, TypeError, ValueError)
        kind = next((kind for kind in known if isinstance(error, kind)), RuntimeError)
        reports = self._first_ranks(None if error is None else (kind, str(error)))
        if error is not None:
            raise error
        (kind, message), rank = next(item for item in reports.items() if item[0])
        raise kind(f"On rank {rank}: {message}")


_CHANNELS: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()


def channel_of(mesh: DeviceMesh) -> Channel:
    group = mesh.get_group()
    if group not in _CHANNELS:
        _CHANNELS[group] = Channel(mesh)
    return _CHANNELS[group]
