"""From a batch's entries to its distinct requests, and from the fetched rows back to entries."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import backend_for
from ..backends.matrices import as_matrix
from ..backends.types import Bags, RowSums
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..indexing import MISSING
from .buffers import look_up


def grouped(requests: Tensor, limit: int) -> RowSums:
    """The sorted requests that are not negative, as `rows`, and the entries that make each."""
    entries = requests.reshape(-1, 1)
    no_values = torch.empty((entries.shape[0], 0), dtype=torch.float32, device=entries.device)
    groups = backend_for(entries).group(no_values, None, Bags(entries, out_of_range="zero"), limit)
    return groups.trimmed()


def places_in(groups: RowSums, shape: torch.Size) -> Tensor:
    """The number of each entry's group, or MISSING."""
    numbers = torch.repeat_interleave(groups.starts.diff(), output_size=groups.sources.shape[0])
    places = numbers.new_full((shape.numel(),), MISSING)
    return places.scatter_(0, groups.sources, numbers).view(shape)


class Spread(torch.autograd.Function):
    """embedding_lookup in the fetched rows, whose backward reuses the grouping of the requests."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, groups: RowSums) -> Tensor:
        ctx.shape, ctx.groups = rows.shape, groups
        return look_up(rows, places, 0, "zero")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # The exchange adds this up at once, so it need not own `grad` as other RowGrads would.
        store = RowStore(ctx.shape, grad.dtype, grad.device)
        rows = torch.arange(ctx.shape[0], device=grad.device)
        values = as_matrix(grad.to_dense(), grad.dim() - 1)
        store.add_terms([ctx.groups._replace(rows=rows, values=values)])
        return RowGrad(store), None, None
