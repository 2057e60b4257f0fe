"""Pooling, and its transpose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..matrices import converted
from ..types import Bags, RowSums
from .calls import ABSENT, bag_arguments, native, rule_arguments, summable

_bag_sum = native("bag_sum")
_bag_max = native("bag_max")
_bag_dots = native("bag_dots")
_bag_transpose = native("bag_transpose")
sum_given_bags = native("sum_given_bags")
_stack_ids = native("stack_ids")
_bag_groups = native("bag_groups")


def bag_sum(table: Tensor, weights: Tensor | None, mean: bool, bags: Bags) -> Tensor:
    return _bag_sum(table, 0, summable(weights, table), mean, *bag_arguments(bags))


def bag_max(
    table: Tensor, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    return _bag_max(table, 0, summable(weights, table), with_winners, *bag_arguments(bags))


def bag_dots(table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
    return _bag_dots(table, 0, summable(vectors, table), *bag_arguments(bags))


def bag_transpose(
    values: Tensor, weights: Tensor | None, bags: Bags, rows: int, dtype: torch.dtype
) -> Tensor:
    like = converted(ABSENT, dtype)
    return _bag_transpose(values, summable(weights, values), rows, like, *bag_arguments(bags))


def stack_ids(bags: Bags, sizes: Sequence[int]) -> Tensor:
    return _stack_ids(*bag_arguments(bags)[:2], sizes, *rule_arguments(bags)[1:])


def group(values: Tensor, weights: Tensor | None, bags: Bags, rows: int) -> RowSums:
    distinct, starts, sources, grouped = _bag_groups(
        rows, summable(weights, values), *bag_arguments(bags)
    )
    return RowSums(distinct, starts, sources, None if weights is None else grouped, values)
