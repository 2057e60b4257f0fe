"""One fused step of an einsum. Its derivatives are einsums over the same looked-up operands."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_being_compiled, is_eager
from ..backends.types import Bags, accumulator_of
from ..checks import check_floats, check_shape
from ..contraction.dtypes import working_dtype
from ..contraction.execute import run_plan
from ..contraction.fusion import (
    MOST_OPERANDS,
    UNIT,
    Fusion,
    Kind,
    Term,
    among,
    make_fusion,
    without,
)
from ..contraction.parse import Equation, label_axes, spell, unused_labels
from ..indexing import MISSING, bad_id_error, can_refuse, padding_id, resolve
from .bag_products import table_gradient
from .bag_rules import frequencies_of
from .contract import contract
from .fused_steps import (
    Labels,
    Operand,
    bag_labels,
    compute_step,
    labels_of,
    matrix_labels,
    without_units,
)
from .lookup import lookup
from .operator import Operator, is_final
from .outer_sums import matrices_gradient

_NAME = "einsum"
_FIELDS = len(Operand._fields)
_OPERAND_SCHEMA = (
    "Tensor{optional} {x}, Tensor? {x}_ids, SymInt {x}_row_offset, str {x}_out_of_range, "
    "SymInt? {x}_padding_idx, str {x}_grad_layout, bool {x}_scale_grad_by_freq, "
)
_NO_OPERAND = Operand(None)

# An operand, and the labels of its axes.
Labelled = tuple[str, Operand]


def fusion_for(equation: Equation, operands: Sequence[Operand]) -> Fusion:
    shapes = tuple([operand.shape for operand in operands])
    ranks = tuple([None if operand.ids is None else operand.ids.dim() for operand in operands])
    try:
        return _cached_fusion(equation, shapes, ranks)
    except TypeError:  # Symbolic sizes have no hash.
        return _cached_fusion.__wrapped__(equation, shapes, ranks)


@functools.lru_cache(maxsize=4096)
def _cached_fusion(equation: Equation, shapes: Any, id_ranks: Any) -> Fusion:
    return make_fusion(label_axes(equation, shapes), shapes, id_ranks)


def are_eager(operands: Sequence[Operand]) -> bool:
    return all([is_eager(x.table, x.table if x.ids is None else x.ids) for x in operands])


def run_fusion(
    fusion: Fusion, operands: Sequence[Operand], dtype: torch.dtype, eager: bool
) -> Tensor:
    """Looked-up tables are floats that are summed in the same dtype as `dtype`.

    Operands that are known to be `eager` skip the operator unless they need a gradient, and a bad
    id among them then raises a bare IndexError.
    """
    direct = eager and not (
        torch.is_grad_enabled() and any([x.table.requires_grad for x in operands])
    )
    values = {
        at: Operand(operand.table.squeeze(axes)) if axes else operand
        for at, (operand, axes) in enumerate(zip(operands, fusion.squeezed, strict=True))
    }
    # Once a step is fused, half types stay in float32, so that the result is rounded only once.
    precise = None
    for at, (kind, terms, output, plan) in enumerate(fusion.steps, len(operands)):
        inputs = [values.pop(term.source) for term in terms]
        if plan is not None:
            working = precise or working_dtype(dtype, inputs[0].table.device.type, plan)
            tensors = [operand.table.to(working) for operand in inputs]
            result = run_plan(plan, tensors, lambda step, *x: contract.of(step.equation, *x))
        elif kind is Kind.LOOKUP:
            result = without_units(inputs[0].values(), terms[0].axes)
        else:
            precise = accumulator_of(dtype)
            stored = precise if values else dtype
            if direct:
                labels = Labels(terms, output, fusion.sizes)
                result = compute_step(kind.value, labels, inputs, stored)
            else:
                equation = spell([term.axes for term in terms], output)
                result = contract_rows.of(kind, equation, stored, inputs)
        values[at] = Operand(result)
    result = values.popitem()[1].table
    for axis in fusion.restored:
        result = result.unsqueeze(axis)
    return result if result.dtype == dtype else result.to(dtype)


def _einsum(factors: Sequence[Labelled], output: str, dtype: torch.dtype) -> Tensor:
    """It may return a factor itself."""
    inputs, operands = zip(*factors, strict=True)
    equation = Equation(spell(inputs, output), inputs, output)
    return run_fusion(fusion_for(equation, operands), operands, dtype, are_eager(operands))


def _operands(args: Sequence[Any]) -> list[Operand]:
    starts = range(0, MOST_OPERANDS * _FIELDS, _FIELDS)
    return [Operand.from_schema(*args[at : at + _FIELDS]) for at in starts if args[at] is not None]


def factors_of(args: Sequence[Any]) -> tuple[list[Labelled], str]:
    inputs, _, output = args[-2].partition("->")
    return list(zip(inputs.split(","), _operands(args), strict=True)), output


def _bags(labels: Labels, term: Term, operand: Operand, bag: str, summed: str) -> Bags:
    """The ids for a table's gradient. Unlike the result, that leaves padding out."""
    rule = operand.row_offset, operand.out_of_range
    padding = padding_id(_NAME, operand.padding_idx, operand.table.shape[0], *rule)
    return Bags(_as_bags(labels.ids(term, operand, bag + summed), len(bag)), None, *rule, padding)


def _as_bags(entries: Tensor, leading: int) -> Tensor:
    shape = entries.shape
    if len(shape) == leading + 1:
        return entries
    return entries.reshape(*shape[:leading], math.prod(shape[leading:]))


def _rows_gradient(labels: Labels, term: Term, operand: Operand, factors: list[Labelled]) -> Tensor:
    """Where the rows' gradient is one vector per bag times one weight per id, it stays so."""
    dtype = accumulator_of(operand.table.dtype)
    scalars = [factor for factor in factors if not without(factor[0], term.entry + UNIT)]
    factors = [factor for factor in factors if without(factor[0], term.entry + UNIT)]
    bag = among(term.entry, "".join([axes for axes, _ in factors]))
    summed, weights = without(term.entry, bag), None
    vectors = _einsum(factors, bag + term.row, dtype)
    if len(term.row) != len(operand.table.shape) - 1:
        vectors = vectors.reshape((*labels.shape(bag), *operand.table.shape[1:]))
    if scalars:
        ((axes, scalar),) = scalars
        weights = _as_bags(labels.arranged(scalar.table, axes, bag + summed), len(bag))
    bags = _bags(labels, term, operand, bag, summed)
    return table_gradient(vectors, weights, operand.table, operand[-2:], bags)


def _matrices_gradient(labels: Labels, operands: Sequence[Operand], grad: Tensor) -> Tensor:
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
    return matrices_gradient(left, right, main.table, main.grad_layout, bags)


def _is_last_derivative(grad: Tensor, other: Tensor) -> bool:
    """Whether nothing will differentiate or batch what backward computes from these."""
    return is_final(grad, other) or (is_being_compiled(grad) and not torch.is_grad_enabled())


class ContractRows(Operator):
    """`kind` is a value of contraction.fusion.Kind, and the equation has that class's form."""

    schema = (
        "_contract_rows("
        + "".join(_OPERAND_SCHEMA.format(x=x, optional="?" * (x != "a")) for x in "abcd")
        + "str kind, str equation, ScalarType dtype) -> Tensor"
    )
    differentiable = tuple(range(0, MOST_OPERANDS * _FIELDS, _FIELDS))

    def of(self, kind: Kind, equation: str, dtype: torch.dtype, operands: list[Operand]) -> Tensor:
        slots = sum(map(Operand.for_schema, operands), ()) + _NO_OPERAND * (
            MOST_OPERANDS - len(operands)
        )
        return self(*slots, kind.value, equation, dtype)

    def check(self, *args: Any) -> Sequence[int]:
        operands = _operands(args)
        labels = labels_of(args[-2], operands)
        for term, operand in zip(labels.terms, operands, strict=True):
            check_floats(_NAME, "an operand", operand.table)
            check_shape(_NAME, "an operand", operand, labels.shape(term.axes))  # type: ignore[arg-type]
        return labels.shape(labels.output)

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=args[-1])

    def _run(self, *args: Any) -> Tensor:
        # einsum has checked the operands, and the primitives refuse any that are unsafe.
        return self.run(self.compute, *args)

    def compute(self, *args: Any) -> Tensor:
        operands, (kind, equation, dtype) = _operands(args), args[-3:]
        return compute_step(kind, labels_of(equation, operands), operands, dtype)

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        for table, ids, row_offset, policy, *_ in _operands(args):
            if ids is None or not can_refuse(table.shape[0], policy):
                continue
            if (resolve(ids, table.shape[0], policy, row_offset) == MISSING).any():
                return bad_id_error(_NAME, ids, table.shape[0], row_offset)
        return error

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
        (factors, output), kind = factors_of(args), args[-3]
        operands = [operand for _, operand in factors]
        labels, last = labels_of(args[-2], operands), len(factors) - 1
        dtype, upstream = accumulator_of(args[-1]), (output, Operand(grad))
        # What multiplies the operands before the last, besides each other.
        shared = [upstream, factors[last]]
        if kind == Kind.DOTS and bag_labels(labels) != output and any(needs[: last * _FIELDS]):
            pooled = bag_labels(labels) + labels.terms[last].row
            shared = [(pooled, Operand(_einsum(shared, pooled, dtype)))]
        grads: list[Tensor | None] = [None] * (len(factors) * _FIELDS)
        for at, (term, operand) in enumerate(zip(labels.terms, operands, strict=True)):
            if not needs[at * _FIELDS]:
                continue
            others = factors[:at] + factors[at + 1 : last] + (shared if at < last else [upstream])
            if operand.ids is None:
                gradient = _einsum(others, term.axes, dtype).to(operand.table.dtype)
            elif kind == Kind.MATRIX and _is_last_derivative(grad, operands[0].table):
                gradient = _matrices_gradient(labels, operands, grad)
            else:
                gradient = _rows_gradient(labels, term, operand, others)
            grads[at * _FIELDS] = gradient
        return grads

    def jvp(self, tangents: Sequence[Any], result: Tensor, *args: Any) -> Tensor:
        (factors, output), terms = factors_of(args), []
        for at, (axes, operand) in enumerate(factors):
            if (tangent := tangents[at * _FIELDS]) is None:
                continue
            moved = operand._replace(table=tangent)
            if operand.padding_idx is not None:
                moved = Operand(lookup.jvp([tangent], result, *operand))
            changed = [*factors[:at], (axes, moved), *factors[at + 1 :]]
            terms.append(_einsum(changed, output, args[-1]))
        return sum(terms[1:], terms[0])

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        (factors, output), batch = factors_of(args), next(unused_labels(args[-2]))
        for at, (axes, operand) in enumerate(factors):
            own = dims[at * _FIELDS : (at + 1) * _FIELDS]
            dim = own[1] if own[0] is None else own[0]
            if own[0] is not None and operand.ids is not None:
                rows, dim = lookup.vmap(size, own, *operand)
                operand = Operand(rows)
            factors[at] = axes if dim is None else axes[:dim] + batch + axes[dim:], operand
        return _einsum(factors, batch + output, args[-1]), 0


contract_rows = ContractRows()
