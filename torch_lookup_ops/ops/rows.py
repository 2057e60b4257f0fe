"""Rows: a lookup that einsum performs as it goes."""

from typing import Any

import torch
from torch import Tensor

from .._compat import register_container
from ..checks import check_is_tensor
from ..quantized.table import QuantizedTable
from .lookup import embedding_lookup
from .quantized import rows_tensor


class Rows:
    """Stands for `embedding_lookup(table, ids, ...)` as an operand of einsum.

    The result and all gradients are as if the lookup had been done first, but most equations read
    the rows straight from the table. It holds the two tensors, and copies nothing. The arguments
    are those of embedding_lookup.
    """

    def __init__(
        self,
        table: Tensor | QuantizedTable,
        ids: Tensor,
        *,
        row_offset: int = 0,
        out_of_range: str = "error",
        padding_idx: int | None = None,
        grad_layout: str = "dense",
        scale_grad_by_freq: bool = False,
    ) -> None:
        check_is_tensor("Rows", table=rows_tensor(table), ids=ids)
        self.table, self.ids = table, ids
        self.options: dict[str, Any] = {
            "row_offset": row_offset,
            "out_of_range": out_of_range,
            "padding_idx": padding_idx,
            "grad_layout": grad_layout,
            "scale_grad_by_freq": scale_grad_by_freq,
        }

    @property
    def shape(self) -> torch.Size:
        return self.ids.shape + self.table.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype

    @property
    def device(self) -> torch.device:
        return self.table.device

    def lookup(self) -> Tensor:
        """The rows as a tensor."""
        return embedding_lookup(self.table, self.ids, **self.options)

    def __repr__(self) -> str:
        return f"Rows(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _take_apart(rows: Rows) -> tuple[list[Any], list[Any]]:
    return [rows.table, rows.ids], [list(option) for option in rows.options.items()]


def _put_together(tensors: Any, options: list[Any]) -> Rows:
    # Not through __init__: tree_map may put anything in the tensors' places.
    rows = object.__new__(Rows)
    (rows.table, rows.ids), rows.options = tensors, dict(options)
    return rows


register_container(Rows, _take_apart, _put_together, "table", "ids")
