"""Three operators that are each other's derivatives, and the gradient of a table.

They are the three ways to sum  table[ids[e]] * weights[e] * vectors[bag of e]  over all but one
factor: bag_sum gives one vector per bag, bag_dots one number per entry, bag_transpose a table.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.matrices import as_matrix, as_summable, converted, from_summable, summable_dtype
from ..backends.types import Bags, accumulator_of
from ..checks import check_dense, check_floats, check_shape
from ..gradients.layouts import sparse_gradient
from .bag_rules import (
    BAGS_ARGUMENTS,
    BAGS_SCHEMA,
    NAME,
    BagOperator,
    are_padded_bags,
    check_bags,
    counts_of,
    frequencies_of,
    only_batched,
    rows_of,
)
from .operator import Spec, batch_first, is_final

GRADIENT_SCHEMA = "str grad_layout, bool scale_grad_by_freq"


def table_gradient(
    vectors: Tensor,
    weights: Tensor | None,
    table: Tensor | Spec,
    options: Sequence[Any],
    bags: Bags,
) -> Tensor:
    """The gradient, in the layout asked for, of a table whose rows were summed into `vectors`.

    `options` are the arguments of GRADIENT_SCHEMA.
    """
    rows, (grad_layout, by_frequency) = table.shape[0], options
    if by_frequency:
        share = 1 / frequencies_of(bags, rows).to(accumulator_of(table.dtype))
        weights = share if weights is None else weights * share
    if grad_layout != "dense":
        gradient = sparse_gradient(grad_layout, table.shape, table.dtype, vectors, weights, bags)
        if gradient is not None:
            return gradient
    final = is_final(vectors, bags.ids) and (weights is None or is_final(weights, weights))
    transpose = bag_transpose.compute if final else bag_transpose
    return transpose(vectors, weights, rows, table.dtype, *bags)


def mean_share(grad: Tensor, bags: Bags, rows: int) -> Tensor:
    """The gradient of the bags' sums, given that of their means."""
    wide = converted(grad, accumulator_of(grad.dtype))
    if bags.starts is None and bags.padding is None:
        return wide / torch.sym_max(bags.ids.shape[-1], 1)
    counts = counts_of(bags, rows)
    return wide / counts.reshape((*counts.shape, *[1] * (grad.dim() - len(bags.shape))))


def with_batched_entries(size: int, dims: Sequence[int | None], args: Sequence[Any]) -> list[Any]:
    """For vmap rules: the arguments with the batch first on the second factor and the ids."""
    batched = list(args)
    for at in (1, -BAGS_ARGUMENTS):
        if args[at] is not None:
            batched[at] = batch_first(args[at], dims[at], size)
    return batched


class BagSum(BagOperator):
    schema = (
        f"_bag_sum(Tensor table, Tensor? weights, bool mean, {GRADIENT_SCHEMA}, {BAGS_SCHEMA})"
        " -> Tensor"
    )
    differentiable: ClassVar[tuple[int, ...]] = (0, 1)

    def check(self, table: Tensor, weights: Tensor | None, *args: Any) -> Sequence[int]:
        bags = Bags(*args[3:])
        check_bags(table, weights, bags)
        return (*bags.shape, *table.shape[1:])

    def compute(self, table: Tensor, weights: Tensor | None, mean: bool, *args: Any) -> Tensor:
        bags = Bags(*args[2:])
        sums = backend_for(table).bag_sum(as_matrix(table), weights, mean, bags)
        return from_summable(sums, (*bags.shape, *table.shape[1:]), table.dtype)

    def backward(
        self, grad: Tensor, needs: Sequence[bool], table: Any, weights: Any, mean: bool, *args: Any
    ) -> list[Tensor | None]:
        options, bags = args[:2], Bags(*args[2:])
        if mean:
            grad = mean_share(grad, bags, table.shape[0])
        return [
            table_gradient(grad, weights, table, options, bags) if needs[0] else None,
            bag_dots(table, grad, *options, *bags).to(weights.dtype) if needs[1] else None,
        ]

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        if only_batched(dims, 0) and args[0].dim() > 1:
            return self(args[0].movedim(dims[0], 1), *args[1:]), len(Bags(*args[5:]).shape)
        if dims[0] is None and are_padded_bags(dims, args):
            return self(*with_batched_entries(size, dims, args)), 0
        return super().vmap(size, dims, *args)


class BagDots(BagOperator):
    schema = f"_bag_dots(Tensor table, Tensor vectors, {GRADIENT_SCHEMA}, {BAGS_SCHEMA}) -> Tensor"
    differentiable: ClassVar[tuple[int, ...]] = (0, 1)

    def check(self, table: Tensor, vectors: Tensor, *args: Any) -> Sequence[int]:
        bags = Bags(*args[2:])
        check_bags(table, None, bags)
        check_floats(NAME, "table", table)
        check_dense(NAME, "vectors", vectors, table)
        check_floats(NAME, "vectors", vectors)
        check_shape(NAME, "vectors", vectors, (*bags.shape, *table.shape[1:]))
        return bags.ids.shape

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=accumulator_of(args[0].dtype))

    def compute(self, table: Tensor, vectors: Tensor, *args: Any) -> Tensor:
        bags = Bags(*args[2:])
        matrix = as_matrix(vectors, len(bags.shape))
        return backend_for(table).bag_dots(as_matrix(table), matrix, bags)

    def backward(
        self, grad: Tensor, needs: Sequence[bool], table: Any, vectors: Any, *args: Any
    ) -> list[Tensor | None]:
        options, bags = args[:2], Bags(*args[2:])
        return [
            table_gradient(vectors, grad, table, options, bags) if needs[0] else None,
            bag_sum(table, grad, False, *args).to(vectors.dtype) if needs[1] else None,
        ]

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        if dims[0] is None and are_padded_bags(dims, args):
            return self(*with_batched_entries(size, dims, args)), 0
        return super().vmap(size, dims, *args)


class BagTranspose(BagOperator):
    schema = (
        "_bag_transpose(Tensor vectors, Tensor? weights, SymInt rows, ScalarType dtype, "
        f"{BAGS_SCHEMA}) -> Tensor"
    )
    differentiable = (0, 1)

    def table_rows(self, *args: Any) -> int:
        return args[2]

    def check(
        self, vectors: Tensor, weights: Tensor | None, rows: int, dtype: torch.dtype, *args: Any
    ) -> Sequence[int]:
        bags = Bags(*args)
        check_bags(vectors if vectors.dim() else vectors.unsqueeze(0), weights, bags)
        row_shape = vectors.shape[len(bags.shape) :]
        check_shape(NAME, "the gradient", vectors, (*bags.shape, *row_shape))
        return (rows, *row_shape)

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=args[3])

    def compute(
        self, vectors: Tensor, weights: Tensor | None, rows: int, dtype: torch.dtype, *args: Any
    ) -> Tensor:
        backend, bags = backend_for(vectors), Bags(*args)
        ids, leading = bags.ids, len(bags.shape)
        if (
            weights is None
            and bags.starts is None
            and ids.shape[-1] == 1
            and vectors.dtype == dtype
        ):
            sums = backend.lookup_transpose(
                as_summable(vectors), Bags(ids[..., 0], *args[1:]), rows
            )
        else:
            matrix = as_matrix(vectors, leading)
            if accumulator_of(matrix.dtype) != accumulator_of(dtype):
                matrix = matrix.to(accumulator_of(dtype))
            sums = backend.bag_transpose(matrix, weights, bags, rows, summable_dtype(dtype))
        return from_summable(sums, (rows, *vectors.shape[leading:]), dtype)

    def backward(
        self, grad: Tensor, needs: Sequence[bool], vectors: Any, weights: Any, *args: Any
    ) -> list[Tensor | None]:
        rest = ("dense", False, *args[2:])
        return [
            bag_sum(grad, weights, False, *rest).to(vectors.dtype) if needs[0] else None,
            bag_dots(grad, vectors, *rest).to(weights.dtype) if needs[1] else None,
        ]

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        vectors, _, rows, dtype = args[:4]
        if only_batched(dims, 0):
            return self(vectors.movedim(dims[0], len(Bags(*args[4:]).shape)), *args[1:]), 1
        if not are_padded_bags(dims, args):
            return super().vmap(size, dims, *args)
        # Per-sample gradients: each sample gets its own rows of one long table.
        batched = with_batched_entries(size, dims, args)
        named = rows_of(Bags(*batched[4:]), rows)
        first_rows = (
            torch.arange(size, device=named.device).view(-1, *[1] * (named.dim() - 1)) * rows
        )
        stacked = Bags(torch.where(named < 0, named, named + first_rows), out_of_range="zero")
        sums = self(batch_first(vectors, dims[0], size), batched[1], size * rows, dtype, *stacked)
        return sums.unflatten(0, (size, rows)), 0


bag_sum = BagSum()
bag_dots = BagDots()
bag_transpose = BagTranspose()
