"""Maps the ids of many tables to rows of the one tensor that stacks them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for, portable
from ..backends.types import Bags
from ..checks import check_choice, check_indices
from ..indexing import MISSING, POLICIES, first_marked
from .bag_rules import BAGS_SCHEMA, check_starts, offsets_error
from .operator import Operator

NAME = "EmbeddingBagCollection"


class StackIds(Operator):
    """See Backend.stack_ids."""

    schema = f"_stack_ids({BAGS_SCHEMA}, int[] sizes) -> Tensor"
    differentiable = ()

    def check(self, *args: Any) -> Sequence[int]:
        bags, tables = Bags(*args[:-1]), len(args[-1])
        ids, starts = bags.ids, bags.starts
        check_indices(NAME, "ids", ids, ids)
        check_choice(NAME, "out_of_range", bags.out_of_range, POLICIES)
        if starts is not None:
            check_starts(NAME, starts, ids)
        if starts is None and (ids.dim() not in (2, 3) or ids.shape[1] != tables):
            raise ValueError(
                f"{NAME}: ids has shape {list(ids.shape)}, but needs [batch, {tables}], "
                f"[batch, {tables}, length], or one axis with offsets."
            )
        if starts is not None and (ids.dim() != 1 or not tables or bags.total % tables):
            raise ValueError(
                f"{NAME}: ids of shape {list(ids.shape)} are cut into {bags.total} bags, but need "
                f"one axis, and a bag for each of the {tables} tables in every sample."
            )
        return ids.shape

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=torch.int64)

    def compute(self, ids: Tensor, *args: Any) -> Tensor:
        return backend_for(ids).stack_ids(_as_bags(ids, *args[:-1]), args[-1]).view(ids.shape)

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        ids, starts, sizes = args[0], args[1], args[-1]
        if isinstance(error, ValueError):
            return (starts is not None and offsets_error(NAME, starts, ids.numel())) or error
        rows, tables = portable.resolve_in_own_tables(_as_bags(*args[:-1]), sizes)
        found, position = first_marked("ids", ids, rows.view(ids.shape) == MISSING)
        table = int(tables.view(ids.shape)[tuple(position)])
        return IndexError(f"{NAME}: {found}, but table {table} holds ids 0 to {sizes[table] - 1}.")


def _as_bags(ids: Tensor, *rest: Any) -> Bags:
    return Bags(ids.unsqueeze(2) if ids.dim() == 2 else ids, *rest)


stack_ids = StackIds()
