"""Many embedding bags of one width, pooled in one call."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..backends.types import Bags
from ..checks import check_choice, check_indices, check_int64, check_is_tensor, check_shape
from ..gradients.layouts import GRAD_LAYOUTS
from ..indexing import POLICIES, padding_id
from ..ops.bag import REDUCTIONS, embedding_bag
from ..ops.bag_rules import starts_of
from ..ops.collection import NAME, stack_ids
from .embedding import as_integer, empty_table


class EmbeddingBagCollection(torch.nn.Module):
    """One table per feature. `weight` stacks them, so a step is one lookup and one update.

    Args:
        table_sizes: The number of rows of each table. An id is checked against its own table.
        dim: The width of all tables.
        mode: "sum", "mean" or "max".
        padding_idx: An id that is left out of the bags of every table. A negative one counts back
            from the end of each.

    The other arguments are those of EmbeddingBag.
    """

    def __init__(
        self,
        table_sizes: Iterable[int],
        dim: int,
        *,
        mode: str = "sum",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        out_of_range: str = "error",
        grad_layout: str = "dense",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = list(map(as_integer, table_sizes))
        dim, padding_idx = as_integer(dim), as_integer(padding_idx)
        check_int64(NAME, "dim", dim)
        if dim < 0:
            raise ValueError(f"{NAME}: dim is {dim}, but must be at least 0.")
        for size in sizes:
            check_int64(NAME, "each of table_sizes", size)
        if not sizes or min(sizes) < 1:
            raise ValueError(f"{NAME}: table_sizes is {sizes}, but needs sizes of at least 1.")
        check_choice(NAME, "mode", mode, REDUCTIONS)
        check_choice(NAME, "out_of_range", out_of_range, POLICIES)
        check_choice(NAME, "grad_layout", grad_layout, GRAD_LAYOUTS)
        padding_id(NAME, padding_idx, min(sizes), 0, out_of_range)
        self.table_sizes, self.dim, self.mode = tuple(map(int, sizes)), dim, mode
        self.include_last_offset, self.padding_idx = include_last_offset, padding_idx
        self.out_of_range, self.grad_layout = out_of_range, grad_layout
        self.weight = torch.nn.Parameter(empty_table(sum(sizes), dim, device, dtype))
        self.reset_parameters()

    def tables(self) -> list[Tensor]:
        """Each table, as a view of `weight`."""
        ends = itertools.accumulate(self.table_sizes)
        return [
            self.weight[end - size : end] for size, end in zip(self.table_sizes, ends, strict=True)
        ]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight)
        for table in self.tables():
            if self.padding_idx is not None and self.padding_idx < len(table):
                table[self.padding_idx].zero_()

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Gives [batch, tables, dim] for ids [batch, tables] or [batch, tables, length].

        With `offsets`, ids have one axis, and the bags run sample by sample: bag
        `sample * tables + table`.
        """
        check_is_tensor(NAME, ids=ids)
        check_indices(NAME, "ids", ids, self.weight)
        weights = per_sample_weights
        starts = starts_of(NAME, ids, offsets, self.include_last_offset)
        rows = stack_ids(
            *Bags(ids, starts, 0, self.out_of_range, self.padding_idx), self.table_sizes
        )
        if weights is not None:
            check_is_tensor(NAME, per_sample_weights=weights)
            check_shape(NAME, "per_sample_weights", weights, ids.shape)
        if ids.dim() == 2:
            rows, weights = rows.unsqueeze(2), None if weights is None else weights.unsqueeze(2)
        pooled = embedding_bag(
            self.weight,
            rows,
            starts,
            reduce=self.mode,
            weights=weights,
            include_last_offset=True,
            out_of_range="zero",
            padding_idx=None if self.padding_idx is None else sum(self.table_sizes),
            grad_layout=self.grad_layout,
        )
        tables = len(self.table_sizes)
        return (
            pooled if starts is None else pooled.view(pooled.shape[0] // tables, tables, self.dim)
        )

    def extra_repr(self) -> str:
        return (
            f"{len(self.table_sizes)} tables, {sum(self.table_sizes)} rows, dim={self.dim}, "
            f"mode={self.mode!r}, grad_layout={self.grad_layout!r}"
        )
