"""The gradients of the tables that a fused step reads, in the layouts that were asked for."""

from collections.abc import Sequence

from torch import Tensor

from ..backends.types import Bags, accumulator_of
from ..contraction.fusion import UNIT, Term, without
from ..indexing import padding_id
from .bag_products import table_gradient
from .bag_rules import frequencies_of
from .fused_steps import StepLabels, as_bags, matrix_labels
from .operand import Operand
from .outer_sums import outer_gradient


def rows_gradient(
    labels: StepLabels,
    term: Term,
    operand: Operand,
    bag: str,
    vectors: Tensor,
    scalars: Sequence[tuple[str, Operand]],
) -> Tensor:
    """The rows' gradient is one of `vectors` per `bag`, times at most one factor in `scalars`."""
    summed, weights = without(term.entry, bag), None
    if len(term.row) != len(operand.table.shape) - 1:
        vectors = vectors.reshape((*labels.shape(bag), *operand.table.shape[1:]))
    if scalars:
        ((axes, scalar),) = scalars
        weights = as_bags(labels.arranged(scalar.table, axes, bag + summed), len(bag))
    bags = _bags(labels, term, operand, bag, summed)
    return table_gradient(vectors, weights, operand.table, operand[-2:], bags)


def matrices_gradient(labels: StepLabels, operands: Sequence[Operand], grad: Tensor) -> Tensor:
    (entry, kept, summed), term, main = matrix_labels(labels), labels.terms[1], operands[1]
    dtype = accumulator_of(main.table.dtype)
    if main.scale_grad_by_freq:
        counts = frequencies_of(_bags(labels, term, main, term.entry, ""), main.table.shape[0])
        grad = grad.to(dtype) / labels.arranged(counts, term.entry + UNIT, labels.output)
    left = labels.matrix(grad, labels.output, entry, kept).to(dtype)
    right = labels.matrix(operands[0].table, labels.terms[0].axes, entry, summed).to(dtype)
    if term.row != kept + summed:
        left, right = right, left
    bags = _bags(labels, term, main, entry, "")
    return outer_gradient(left, right, main.table, main.grad_layout, bags)


def _bags(labels: StepLabels, term: Term, operand: Operand, bag: str, summed: str) -> Bags:
    """The ids for a table's gradient. Unlike the result, that leaves padding out."""
    rule = operand.row_offset, operand.out_of_range
    padding = padding_id("einsum", operand.padding_idx, operand.table.shape[0], *rule)
    return Bags(as_bags(labels.ids(term, operand, bag + summed), len(bag)), None, *rule, padding)
