"""Lookup and take, and their transposes."""

from collections.abc import Sequence

from torch import Tensor

from ...indexing import POLICIES
from ..types import Bags
from .calls import native, rule_arguments

lookup_kernel = native("lookup")
take_kernel = native("take")
_lookup_into = native("lookup_into")
_lookup_transpose = native("lookup_transpose")
_take_into = native("take_into")
_take_transpose = native("take_transpose")


def lookup(table: Tensor, ids: Tensor, row_offset: int, out_of_range: str) -> Tensor:
    return lookup_kernel(table, ids, row_offset, POLICIES[out_of_range])


def lookup_into(
    table: Tensor, ids: Tensor, row_offset: int, out_of_range: str, out: Tensor
) -> bool:
    return _lookup_into(table, ids, row_offset, POLICIES[out_of_range], out)


def lookup_transpose(values: Tensor, bags: Bags, rows: int) -> Tensor:
    return _lookup_transpose(values, bags.ids, rows, *rule_arguments(bags))


def take(x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str) -> Tensor:
    return take_kernel(x, indices, axis, broadcast, POLICIES[out_of_range])


def take_into(
    x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str, out: Tensor
) -> bool:
    return _take_into(x, indices, axis, broadcast, POLICIES[out_of_range], out)


def take_transpose(
    values: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    axis: int,
    broadcast: bool,
    out_of_range: str,
) -> Tensor:
    return _take_transpose(values, indices, shape, axis, broadcast, POLICIES[out_of_range])
