"""A parameter's gradient as a step takes it: the rows that were looked up, or a dense tensor."""

import torch
from torch import Tensor

from .._compat import distributed_like
from ..backends.types import RowSums
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..shards import is_dtensor, local_part
from .sharded import placed_gradient
from .state import state_dtype


def _row_gradient(grad: Tensor) -> RowSums | None:
    """The rows that were looked up, or None if the gradient is dense."""
    grad = local_part(grad)
    if isinstance(grad, RowGrad):
        return None if grad.store.covers_all_rows else grad.store.padded_sums()
    if grad.is_sparse and grad.sparse_dim() == 1:
        return RowStore.of_sparse(grad).padded_sums()
    return None


def _dense_gradient(grad: Tensor) -> Tensor:
    if is_dtensor(grad):
        return distributed_like(grad, _dense_gradient(local_part(grad)))
    if isinstance(grad, RowGrad):
        return grad.store.read_dense()
    return grad if grad.layout == torch.strided else grad.to_dense()


def gradient_of(parameter: Tensor) -> RowSums | Tensor | None:
    grad = placed_gradient(parameter)
    if grad is None:
        return None
    if grad.dtype != parameter.dtype:  # The parameter has a grad_dtype of its own.
        grad = grad.to(state_dtype(parameter))
    return _row_gradient(grad) or _dense_gradient(grad)
