"""Hands each class of fused step to its primitive, as the matrices and ids that this takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import backend_for, cpu, portable
from ..backends.matrices import from_summable
from ..backends.types import Bags, Factor, accumulator_of
from ..contraction.fusion import UNIT, Kind, Term, among, without
from ..contraction.steps import read_fused_step
from .operand import Operand, cached_by_shapes


class StepLabels(NamedTuple):
    """One label for each axis of a step's operands and result, and each label's size."""

    terms: Sequence[Term]
    output: str
    sizes: dict[str, int]

    def shape(self, labels: str) -> list[int]:
        return [self.sizes[label] for label in labels]

    def count(self, labels: str) -> int:
        return math.prod(self.shape(labels))

    def arranged(self, tensor: Tensor, axes: str, labels: str) -> Tensor:
        """A view of a tensor with these `axes` that has `labels`, repeated along those it lacks."""
        if axes == labels:
            return tensor
        tensor, axes = without_units(tensor, axes), axes.replace(UNIT, "")
        if axes != among(labels, axes):
            tensor = tensor.permute([axes.index(label) for label in among(labels, axes)])
        if len(axes) == len(labels):
            return tensor
        return tensor[tuple(slice(None) if x in axes else None for x in labels)].expand(
            self.shape(labels)
        )

    def ids(self, term: Term, operand: Operand, labels: str) -> Tensor:
        return self.arranged(operand.ids, term.axes[: term.id_axes], labels)

    def matrix(self, tensor: Tensor, axes: str, rows: str, columns: str) -> Tensor:
        tensor = self.arranged(tensor, axes, rows + columns)
        if len(rows) == len(columns) == 1:
            return tensor
        return tensor.reshape(self.count(rows), self.count(columns))


def without_units(tensor: Tensor, axes: str) -> Tensor:
    if UNIT not in axes:
        return tensor
    return tensor.view([size for size, x in zip(tensor.shape, axes, strict=True) if x != UNIT])


def as_bags(entries: Tensor, leading: int) -> Tensor:
    shape = entries.shape
    if len(shape) == leading + 1:
        return entries
    return entries.reshape(*shape[:leading], math.prod(shape[leading:]))


@cached_by_shapes
def labels_of(step: tuple[str, str], shapes: Any, id_ranks: Any) -> StepLabels:
    """Checks the operands' shapes against a step, which is its kind and its equation."""
    return StepLabels(*read_fused_step(*step, shapes, id_ranks))


def _numbered(rows: Tensor, shape: Sequence[int]) -> Operand:
    """These ids cannot be bad, and under "error" the host would wait for a GPU to say so."""
    return Operand(rows, torch.arange(rows.shape[0], device=rows.device).view(shape), 0, "zero")


def _distinct_rows(operand: Operand, shape: Sequence[int]) -> Operand:
    """Dequantizes each row that is looked up once, for a primitive that reads it many times."""
    table, backend = operand.table, backend_for(operand.table.packed)
    if backend in (cpu, portable):
        ids, places = operand.ids.unique(return_inverse=True)
    else:  # To learn how many there are, the host would wait for the GPU.
        ids = operand.ids.flatten()
        places = torch.arange(ids.shape[0], device=ids.device).view(operand.ids.shape)
    rows = backend.quantized_lookup(table.packed, table.coding, ids, *operand[2:4])
    return Operand(rows.view(ids.shape[0], *shape), places, 0, "zero")


def _as_factor(operand: Operand, ids: Tensor) -> Factor:
    table, _, row_offset, policy = operand[:4]
    if operand.is_quantized:
        return Factor(table.packed, ids, row_offset, policy, table.coding)
    return Factor(table, ids, row_offset, policy)


def _with_row_shape(operand: Operand, *shape: int) -> Operand:
    """Where strides allow no such view, the rows are copied rather than the whole table."""
    table, ids = operand.table, operand.ids
    if operand.is_quantized:
        return operand if len(shape) == 1 else _distinct_rows(operand, shape)
    if table.shape[1:] == shape:
        return operand
    try:
        return operand._replace(table=table.view(table.shape[0], *shape))
    except RuntimeError:
        rows = backend_for(table).lookup(*operand[:4])
        return _numbered(rows.view(ids.numel(), *shape), ids.shape)


def _factor(labels: StepLabels, term: Term, operand: Operand, entry: str, like: Tensor) -> Factor:
    row = labels.terms[-1].row
    if operand.ids is None:
        own, tensor = without(term.axes, row), operand.table
        if accumulator_of(tensor.dtype) != accumulator_of(like.dtype):
            tensor = tensor.to(accumulator_of(like.dtype))
        operand = _numbered(labels.matrix(tensor, term.axes, own, row), labels.shape(own))
        return _as_factor(operand, labels.arranged(operand.ids, own, entry))
    operand = _with_row_shape(operand, labels.count(row))
    return _as_factor(operand, labels.ids(term, operand, entry))


def bag_labels(labels: StepLabels) -> str:
    """For dots: the first labels of the result, which tell its vectors apart."""
    return among(labels.output, "".join([term.axes for term in labels.terms[:-1]]))


def _dots(labels: StepLabels, operands: Sequence[Operand]) -> Tensor:
    table, bag = operands[-1].table, bag_labels(labels)
    if len(operands) == 2 and operands[0].ids is None and not operands[1].is_quantized:
        # Numbering the vectors as a factor would take longer than a small step.
        vector, term = labels.terms
        main = _with_row_shape(operands[1], labels.count(term.row))
        bags = Bags(as_bags(labels.ids(term, main, labels.output), len(bag)), None, *main[2:4])
        vectors = labels.matrix(operands[0].table, vector.axes, bag, term.row)
        return backend_for(table).bag_dots(main.table, vectors, bags)
    entries = [*[bag] * (len(operands) - 1), labels.output]
    factors = [
        _factor(labels, *each, table) for each in zip(labels.terms, operands, entries, strict=True)
    ]
    return backend_for(factors[-1].table).product_dots(factors)


def _product(labels: StepLabels, operands: Sequence[Operand]) -> Tensor:
    table, entry = operands[-1].table, without(labels.output, labels.terms[-1].row)
    factors = [
        _factor(labels, *each, entry, table) for each in zip(labels.terms, operands, strict=True)
    ]
    return backend_for(factors[-1].table).row_products(factors)


def _sum(labels: StepLabels, operands: Sequence[Operand]) -> Tensor:
    term = labels.terms[-1]
    bag, summed = without(labels.output, term.row), without(term.entry, labels.output)
    main = _with_row_shape(operands[-1], labels.count(term.row))
    ids, weights = labels.ids(term, main, bag + summed), None
    if len(operands) > 1:
        weights = labels.arranged(operands[0].table, labels.terms[0].axes, bag + summed)
    factor = _as_factor(main, as_bags(ids, len(bag)))
    return backend_for(factor.table).weighted_sums(factor, weights)


def matrix_labels(labels: StepLabels) -> tuple[str, str, str]:
    """The labels that tell the vectors apart, and those of the matrix that are kept and summed."""
    row = labels.terms[-1].row
    return without(labels.output, row), among(row, labels.output), without(row, labels.output)


def _matrix(labels: StepLabels, operands: Sequence[Operand]) -> Tensor:
    (entry, kept, summed), term = matrix_labels(labels), labels.terms[1]
    if term.row == kept + summed:
        main = _with_row_shape(operands[1], labels.count(kept), labels.count(summed))
        table = main.table
    else:
        main = _with_row_shape(operands[1], labels.count(summed), labels.count(kept))
        table = main.table.mT
    vectors = labels.matrix(operands[0].table, labels.terms[0].axes, entry, summed)
    bags = Bags(labels.ids(term, main, entry).unsqueeze(-1), None, *main[2:4])
    return backend_for(table).matrix_products(table, vectors, bags)


_COMPUTE: dict[str, Callable[[StepLabels, Sequence[Operand]], Tensor]] = {
    Kind.DOTS.value: _dots,
    Kind.PRODUCT.value: _product,
    Kind.SUM.value: _sum,
    Kind.MATRIX.value: _matrix,
}


def compute_step(
    kind: str, labels: StepLabels, operands: Sequence[Operand], dtype: torch.dtype
) -> Tensor:
    return from_summable(_COMPUTE[kind](labels, operands), labels.shape(labels.output), dtype)
