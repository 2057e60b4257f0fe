"""What convert makes of a Linear whose weight is a table that it quantizes."""

import torch
from torch import Tensor

from .._compat import is_eager
from ..backends import backend_for
from ..backends.types import Bags
from ..ops.einsum import einsum
from ..ops.lookup import embedding_lookup
from ..quantized.table import QuantizedTable
from .table_holder import TableHolder

# Up to this many vectors, reading the codes once for each beats dequantizing them for a matmul.
_FEW_VECTORS = 8
# Elements dequantized at a time, so that they are still in the cache when the matmul reads them.
_BLOCK = 1 << 20


class TiedHead(TableHolder, torch.nn.Linear):  # type: ignore[misc]
    """Multiplies by a quantized table, which is that of an embedding module."""

    def forward(self, input: Tensor) -> Tensor:
        table = self.weight
        if (
            not is_eager(input, table.packed)
            or (input.requires_grad and torch.is_grad_enabled())
            or torch.is_autocast_enabled(input.device.type)
            or (input.shape[-1:], input.dtype, input.device)
            != (table.shape[1:], table.dtype, table.device)
        ):
            weight = embedding_lookup(table, torch.arange(len(table), device=table.device))
            return torch.nn.functional.linear(input, weight, self.bias)
        scores = _scores(input.detach().reshape(input.shape[:-1].numel(), self.in_features), table)
        scores = scores.view(*input.shape[:-1], len(table))
        return scores if self.bias is None else scores.add_(self.bias)


def _scores(vectors: Tensor, table: QuantizedTable) -> Tensor:
    backend, (rows, width) = backend_for(vectors), table.shape
    if len(vectors) <= _FEW_VECTORS and table.dtype != torch.float64:
        ids = torch.arange(rows, device=table.device).expand(len(vectors), rows)
        every_row = Bags(ids, out_of_range="zero")  # "error" would wait for a GPU.
        return backend.quantized_dots(table.packed, table.coding, vectors, every_row).to(
            table.dtype
        )
    scores = backend.empty_table((len(vectors), rows), table.dtype, table.device)
    step = max(_BLOCK // max(width, 1), 1)
    for first in range(0, rows, step):
        block = slice(first, first + step)
        scores[:, block] = einsum("vd,rd->vr", vectors, table[block])
    return scores
