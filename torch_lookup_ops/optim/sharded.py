"""What the optimizers need for parameters that are DTensors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import distributed_like
from ..backends import backend_for
from ..backends.matrices import as_matrix
from ..backends.types import RowSums, Rule, Update
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..shards import is_dtensor, local_part, splitting_dims


def placed_gradient(parameter: Any) -> Any:
    """The parameter's gradient, laid out as the parameter is. A partial sum is completed."""
    grad = parameter.grad
    if not is_dtensor(grad) or grad.placements == parameter.placements:
        return grad
    local = local_part(grad)
    if not isinstance(local, RowGrad):
        return grad.redistribute(placements=parameter.placements)
    total = distributed_like(grad, local.to_dense()).redistribute(placements=parameter.placements)
    if local.store.covers_all_rows:
        return total
    # The copy waits for the collective, and is an ordinary tensor.
    return distributed_like(total, RowGrad(RowStore.of_dense(local_part(total).clone())))


def shard_number(parameter: Any) -> int:
    """The same on ranks that hold the same part of the parameter, and only on those."""
    number = 0
    for dim in splitting_dims(parameter, range(parameter.dim())):
        mesh = parameter.device_mesh
        number = number * mesh.size(dim) + mesh.get_local_rank(dim)
    return number


def has_split_rows(parameter: Tensor) -> bool:
    return bool(splitting_dims(parameter, range(1, parameter.dim())))


def update_split_rows(
    parameter: Any, sums: RowSums, table: Tensor, state: Tensor, update: Update
) -> None:
    """Row-wise Adagrad where each rank has some columns of a row, and all share its accumulator."""
    backend, sums = backend_for(table), sums.trimmed()
    grad = backend.sums_compact(sums) * (-1 if update.maximize else 1)
    if update.weight_decay:
        grad.add_(as_matrix(table[sums.rows]), alpha=update.weight_decay)
    squares = torch.zeros_like(state).index_copy_(0, sums.rows, grad.square().sum(1))
    for dim in splitting_dims(parameter, range(1, parameter.dim())):
        dist.all_reduce(squares, group=parameter.device_mesh.get_group(dim))
    state += squares / (parameter.shape[1:].numel() * (2 if parameter.is_complex() else 1))
    grad /= state[sums.rows, None].sqrt() + update.eps
    descent = Update(Rule.SGD, update.lr, 0.0, seed=update.seed)
    backend.sums_update(RowSums.of_rows(sums.rows, grad), table, [], descent)
