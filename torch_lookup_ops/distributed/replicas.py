"""Averages the gradients of replicated tables by exchanging only the rows that were looked up."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..backends.types import Bags
from ..data_parallel import REPLICAS, Kind, Replicas, row_tables
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..indexing import MISSING
from ..shards import is_dtensor

Model = TypeVar("Model", bound=nn.Module)


def exchange_rows(
    model: Model, tables: Iterable[nn.Parameter] | None = None, *, group: Any = None
) -> Model:
    """Makes every backward pass exchange the touched rows of replicated tables. Returns `model`.

    Call it on every rank, before wrapping the model in DistributedDataParallel, which then averages
    the other parameters. As DDP would, it copies the first rank's tables to the others.

    Args:
        tables: The model's parameters that are looked up with grad_layout="rows". By default, the
            weights of its modules that have that layout.
        group: The process group. By default, all ranks.
    """
    if isinstance(model, DistributedDataParallel):
        raise ValueError("exchange_rows: call it before wrapping the model in DDP, not after.")
    if any(module in REPLICAS for module in model.modules()):
        raise ValueError("exchange_rows: call it once, before the model is first used.")
    chosen = row_tables(model) if tables is None else list(tables)
    if not chosen:
        raise ValueError('exchange_rows: the model has no trained table with grad_layout="rows".')
    if not set(chosen) <= {p for p in model.parameters() if not is_dtensor(p)}:
        raise ValueError("exchange_rows: tables must be unsharded parameters of the model.")
    group = group or dist.group.WORLD
    for table in chosen:
        dist.broadcast(table.detach(), dist.get_global_rank(group, 0), group)
    RowExchange(model, chosen, group)
    return model


class RowExchange(Replicas):
    def __init__(self, model: nn.Module, tables: list[nn.Parameter], group: Any) -> None:
        super().__init__(model)
        self._tables = set(map(id, tables))
        self._group = weakref.ref(group)  # So that destroy_process_group stops its threads.

    def group(self) -> Any:
        return self._group()

    def tables(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        return [parameter for parameter in parameters if id(parameter) in self._tables]

    def settle(self, parameters: list[nn.Parameter], kinds: list[int]) -> None:
        if self.is_joining():
            raise RuntimeError("exchange_rows needs every rank in every step, so it cannot join().")
        for parameter, kind in zip(parameters, kinds, strict=True):
            if id(parameter) in self._tables and kind != Kind.NONE:
                average = _average_rows if kind == Kind.ROWS else _average_densely
                parameter.grad = average(parameter, self.group())
        super().settle(parameters, kinds)


def _average_densely(table: Tensor, group: Any) -> Tensor:
    grad = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
    dist.all_reduce(grad.div_(group.size()), group=group)
    return grad


def _gathered(part: Tensor, length: int, filler: int, group: Any) -> Tensor:
    """All ranks' parts, each padded to `length`."""
    whole = part.new_empty((group.size(), length, *part.shape[1:]))
    padded = nn.functional.pad(
        part, (0, 0) * (part.dim() - 1) + (0, length - len(part)), value=filler
    )
    dist.all_gather(list(whole), padded, group)
    return whole.flatten(0, 1)


def _average_rows(table: Tensor, group: Any) -> Tensor:
    grad, total = table.grad, RowStore(table.shape, table.dtype, table.device)
    if isinstance(grad, RowGrad):
        rows, values = grad.store.compact()
    else:  # This rank did not use the table.
        rows, values = (total if grad is None else RowStore.of_dense(grad)).compact()
    longest = rows.new_tensor(len(rows))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    if length := int(longest):
        rows = _gathered(rows, length, MISSING, group)
        values = _gathered(values.div_(group.size()), length, 0, group)
        total.add_transposed(values, None, Bags(rows.unsqueeze(1), out_of_range="zero"))
    return RowGrad(total)
