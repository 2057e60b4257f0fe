"""What all operators over bags share: their trailing arguments, checks, errors and counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.types import Bags
from ..checks import check_dense, check_floats, check_indices, check_is_tensor, check_shape
from ..indexing import PADDING, bad_id_error, check_table_and_ids, resolve
from .operator import Operator

NAME = "embedding_bag"
BAGS_SCHEMA = "Tensor ids, Tensor? starts, SymInt row_offset, str out_of_range, SymInt? padding"
BAGS_ARGUMENTS = len(Bags._fields)


def check_starts(op: str, starts: Tensor, beside: Tensor) -> None:
    check_indices(op, "offsets", starts, beside)
    if starts.dim() != 1 or starts.shape[0] == 0 or starts.dtype != torch.int64:
        raise ValueError(f"{op}: offsets must be one axis that ends with the number of ids.")


def check_bags(table: Tensor, weights: Tensor | None, bags: Bags) -> None:
    ids, starts = bags.ids, bags.starts
    check_table_and_ids(NAME, table, ids, bags.row_offset, bags.out_of_range)
    if ids.dim() == 0 or (starts is not None and ids.dim() != 1):
        need = "at least one axis" if starts is None else "one axis when offsets are given"
        raise ValueError(f"{NAME}: ids has shape {list(ids.shape)}, but needs {need}.")
    if starts is not None:
        check_starts(NAME, starts, table)
    if weights is not None:
        check_dense(NAME, "weights", weights, table)
        check_floats(NAME, "weights", weights)
        check_shape(NAME, "weights", weights, ids.shape)


def offsets_error(op: str, starts: Tensor, entries: int) -> ValueError | None:
    """Says what is wrong with the offsets behind `starts`, if anything is."""
    beyond = (starts > entries).nonzero()
    falls = (starts[1:] < starts[:-1]).nonzero()
    if starts.shape[0] == 1 and entries:
        problem = f"offsets make no bags, but there are {entries} ids"
    elif starts[0] != 0:
        problem = f"offsets[0] is {int(starts[0])}, but must be 0"
    elif beyond.numel():
        at = int(beyond[0])
        problem = f"offsets[{at}] is {int(starts[at])}, but there are only {entries} ids"
    elif falls.numel():
        at = int(falls[0]) + 1
        problem = (
            f"offsets[{at}] is {int(starts[at])}, but must not be less than the offset before "
            f"it, {int(starts[at - 1])}"
        )
    elif starts[-1] != entries:
        problem = (
            f"the last offset is {int(starts[-1])}, but with include_last_offset it must be the "
            f"number of ids, {entries}"
        )
    else:
        return None
    return ValueError(f"{op}: {problem}.")


def starts_of(op: str, ids: Tensor, offsets: Tensor | None, has_last: bool) -> Tensor | None:
    """Offsets in the form that Bags holds."""
    if offsets is None:
        return None
    check_is_tensor(op, offsets=offsets)
    check_indices(op, "offsets", offsets, ids)
    if offsets.dim() != 1:
        raise ValueError(f"{op}: offsets has shape {list(offsets.shape)}, but needs one axis.")
    if has_last and offsets.shape[0] == 0:
        raise ValueError(
            f"{op}: offsets is empty, but needs an axis that ends with the number of ids."
        )
    starts = offsets.to(torch.int64)
    return starts if has_last else torch.cat([starts, starts.new_full((1,), ids.numel())])


def rows_of(bags: Bags, rows: int) -> Tensor:
    return resolve(bags.ids, rows, bags.out_of_range, bags.row_offset, bags.padding)


def counts_of(bags: Bags, rows: int) -> Tensor:
    """What "mean" divides each bag by: its entries other than padding, and at least 1."""
    ids, starts = bags.ids, bags.starts
    if bags.padding is None:
        counts = (
            ids.new_full((), ids.shape[-1], dtype=torch.int64) if starts is None else starts.diff()
        )
    elif starts is None:
        counts = (rows_of(bags, rows) != PADDING).sum(-1)
    else:
        before = torch.cat([starts.new_zeros(1), (rows_of(bags, rows) != PADDING).cumsum(0)])
        counts = before[starts].diff()
    return counts.clamp(min=1)


def frequencies_of(bags: Bags, rows: int) -> Tensor:
    """For each entry, how many entries name the same row."""
    named = rows_of(bags, rows).contiguous()
    ordered = named.flatten().sort().values
    return torch.searchsorted(ordered, named, right=True) - torch.searchsorted(ordered, named)


class BagOperator(Operator):
    """An operator whose last arguments are the fields of Bags."""

    def table_rows(self, *args: Any) -> int:
        return args[0].shape[0]

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        bags = Bags(*args[-BAGS_ARGUMENTS:])
        if isinstance(error, IndexError):
            return bad_id_error(
                NAME, bags.ids, self.table_rows(*args), bags.row_offset, bags.padding
            )
        return (
            bags.starts is not None and offsets_error(NAME, bags.starts, bags.ids.numel())
        ) or error


def only_batched(dims: Sequence[int | None], position: int) -> bool:
    return all((dim is not None) == (at == position) for at, dim in enumerate(dims))


def are_padded_bags(dims: Sequence[int | None], args: Sequence[Any]) -> bool:
    """Whether a vmap rule can treat the batch as one more leading axis of the ids."""
    bags = Bags(*args[-BAGS_ARGUMENTS:])
    return bags.starts is None and bags.ids.dim() > (dims[-BAGS_ARGUMENTS] is not None)
