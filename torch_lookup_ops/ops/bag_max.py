"""The maximum over each bag. Its derivatives are those of taking the winning entries."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.matrices import as_matrix, from_summable
from ..backends.types import Bags
from ..checks import check_floats
from .bag_products import GRADIENT_SCHEMA, BagSum, bag_sum
from .bag_rules import BAGS_SCHEMA, NAME, BagOperator, rows_of
from .take import take, take_transpose


def _one_bag_per_entry(weights: Any, options: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments of the bag_sum that gives every entry's weighted row, after the table."""
    bags = Bags(*options[2:])
    singles = bags._replace(ids=bags.ids.reshape(-1, 1), starts=None)
    if isinstance(weights, Tensor):
        weights = weights.reshape(-1, 1)
    return weights, False, *options[:2], *singles


def _sum_into_winning_rows(grad: Tensor, winners: Tensor, shape: torch.Size, bags: Bags) -> Tensor:
    """A dense gradient, without a row of it for each entry."""
    rows, nowhere = rows_of(bags, shape[0]).flatten(), shape[0]
    # take would count a negative row from the end. Empty bags name the entry after the last.
    rows = torch.cat([rows.masked_fill(rows < 0, nowhere), rows.new_full((1,), nowhere)])
    winning = take(rows, winners, None, True, "zero").view(winners.shape)
    return take_transpose(grad.reshape(winners.shape), winning, shape, 0, True, "zero")


class BagMax(BagOperator):
    schema = (
        f"_bag_max(Tensor table, Tensor? weights, bool with_winners, {GRADIENT_SCHEMA}, "
        f"{BAGS_SCHEMA}) -> (Tensor, Tensor)"
    )
    differentiable: ClassVar[tuple[int, ...]] = (0, 1)
    summing: BagSum = bag_sum  # The sum over the same kind of table.

    def check(self, table: Tensor, weights: Tensor | None, *args: Any) -> Sequence[int]:
        check_floats(NAME, "table", table)
        return bag_sum.check(table, weights, *args)

    def fake(self, *args: Any) -> tuple[Tensor, Tensor]:
        table, shape = args[0], self.check(*args)
        winners = (Bags(*args[5:]).total if args[2] else 0, *table.shape[1:])
        return table.new_empty(shape), table.new_empty(winners, dtype=torch.int64)

    def compute(
        self, table: Tensor, weights: Tensor | None, with_winners: bool, *args: Any
    ) -> tuple[Tensor, Tensor]:
        bags, row_shape = Bags(*args[2:]), table.shape[1:]
        best, winners = backend_for(table).bag_max(as_matrix(table), weights, with_winners, bags)
        return (
            from_summable(best, (*bags.shape, *row_shape), table.dtype),
            winners.view(winners.shape[0], *row_shape),
        )

    def _winners(self, result: Any, *args: Any) -> Tensor:
        """The winning entries, with one past the last for an empty bag."""
        factors = [None if factor is None else factor.detach() for factor in args[:2]]
        winners = result[1] if args[2] else self(*factors, True, *args[3:])[1]
        return winners.masked_fill(winners < 0, args[5].numel())

    def save(self, needs: Sequence[bool], result: Any, *args: Any) -> Sequence[Any]:
        return self._winners(result, *args), *super().save(needs, result, *args)

    def backward(
        self, grad: Tensor, needs: Sequence[bool], winners: Tensor, table: Any, *args: Any
    ) -> Sequence[Tensor | None]:
        weights, options = args[0], args[2:]
        ids = options[2]
        if weights is None and options[:2] == ("dense", False):
            return _sum_into_winning_rows(grad, winners, table.shape, Bags(*options[2:])), None
        shape = [ids.numel(), *winners.shape[1:]]
        per_entry = take_transpose(grad.reshape(winners.shape), winners, shape, 0, True, "zero")
        grads = self.summing.backward(
            per_entry, needs, table, *_one_bag_per_entry(weights, options)
        )
        return grads[0], None if grads[1] is None else grads[1].reshape(ids.shape)

    def jvp(self, tangents: Sequence[Any], result: Any, *args: Any) -> Tensor:
        flat = [tangents[0], None if tangents[1] is None else tangents[1].reshape(-1, 1)]
        per_entry = self.summing.jvp(flat, None, args[0], *_one_bag_per_entry(args[1], args[3:]))
        return take(per_entry, self._winners(result, *args), 0, True, "zero").view(result[0].shape)


bag_max = BagMax()
