"""One fused step of an einsum. Its derivatives are einsums over the same looked-up operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_being_compiled, is_eager
from ..backends.types import accumulator_of
from ..checks import FLOAT_DTYPES, check_floats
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
from ..contraction.steps import split
from ..indexing import MISSING, bad_id_error, can_refuse, resolve
from .contract import contract
from .fused_gradients import matrices_gradient, rows_gradient
from .fused_steps import StepLabels, bag_labels, compute_step, labels_of, without_units
from .lookup import lookup
from .operand import Operand, are_eager, are_ordinary, cached_by_shapes, check_operands
from .operator import REFUSALS, Operator, is_final

_NAME = "einsum"
_FIELDS = len(Operand._fields)
_SLOTS = tuple(range(0, MOST_OPERANDS * _FIELDS, _FIELDS))
_OPERAND_SCHEMA = (
    "Tensor{optional} {x}, Tensor? {x}_ids, SymInt {x}_row_offset, str {x}_out_of_range, "
    "SymInt? {x}_padding_idx, str {x}_grad_layout, bool {x}_scale_grad_by_freq, "
)
_NO_OPERAND = Operand(None)

# An operand, and the labels of its axes.
LabelledOperand = tuple[str, Operand]


@cached_by_shapes
def fusion_for(equation: Equation, shapes: Any, id_ranks: Any) -> Fusion:
    return make_fusion(label_axes(equation, shapes), shapes, id_ranks)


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
                labels = StepLabels(terms, output, fusion.sizes)
                result = compute_step(kind.value, labels, inputs, stored)
            else:
                equation = spell([term.axes for term in terms], output)
                result = contract_rows.of(kind, equation, stored, inputs)
        values[at] = Operand(result)
    result = values.popitem()[1].table
    for axis in fusion.restored:
        result = result.unsqueeze(axis)
    return result if result.dtype == dtype else result.to(dtype)


def _einsum(factors: Sequence[LabelledOperand], output: str, dtype: torch.dtype) -> Tensor:
    """It may return a factor itself."""
    inputs, operands = zip(*factors, strict=True)
    equation = Equation(spell(inputs, output), inputs, output)
    return run_fusion(fusion_for(equation, operands), operands, dtype, are_eager(operands))


def _operands(args: Sequence[Any]) -> list[Operand]:
    operands = []
    for at in _SLOTS:
        if args[at] is None:
            break
        operands.append(Operand.from_schema(*args[at : at + _FIELDS]))
    return operands


def factors_of(args: Sequence[Any]) -> tuple[list[LabelledOperand], str]:
    inputs, output = split(args[-2])
    return list(zip(inputs, _operands(args), strict=True)), output


def _rows_gradient(
    labels: StepLabels, term: Term, operand: Operand, factors: list[LabelledOperand]
) -> Tensor:
    """Where the rows' gradient is one vector per bag times one weight per id, it stays so."""
    scalars = [factor for factor in factors if not without(factor[0], term.entry + UNIT)]
    factors = [factor for factor in factors if without(factor[0], term.entry + UNIT)]
    bag = among(term.entry, "".join([axes for axes, _ in factors]))
    vectors = _einsum(factors, bag + term.row, accumulator_of(operand.table.dtype))
    return rows_gradient(labels, term, operand, bag, vectors, scalars)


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
    differentiable = _SLOTS

    def of(self, kind: Kind, equation: str, dtype: torch.dtype, operands: list[Operand]) -> Tensor:
        spare = _NO_OPERAND * (MOST_OPERANDS - len(operands))
        args = (*sum(map(Operand.for_schema, operands), ()), *spare, kind.value, equation, dtype)
        result = self._shortcut(operands, args)
        return self(*args) if result is None else result

    def shortcut(self, *args: Any) -> Tensor | None:  # type: ignore[override]
        return self._shortcut(_operands(args), args) if is_eager(args[0], args[0]) else None

    def _shortcut(self, operands: list[Operand], args: Sequence[Any]) -> Tensor | None:
        kind, equation, dtype = args[-3:]
        try:
            if dtype not in FLOAT_DTYPES or not are_ordinary(operands):
                return None
            step = kind, labels_of((kind, equation), operands), operands, dtype
            if self.needs_grad(args):
                return self.function.apply(*args, lambda *_: compute_step(*step))
            return compute_step(*step)
        except REFUSALS:
            return None

    def check(self, *args: Any) -> Sequence[int]:
        operands = _operands(args)
        check_operands(operands)
        for operand in operands:
            check_floats(_NAME, "an operand", operand.table)
        if args[-1] not in FLOAT_DTYPES:
            raise TypeError(f"{_NAME}: a fused step cannot give {args[-1]}.")
        labels = labels_of(args[-3:-1], operands)
        return labels.shape(labels.output)

    def fake(self, *args: Any) -> Tensor:
        return args[0].new_empty(self.check(*args), dtype=args[-1])

    def compute(self, *args: Any) -> Tensor:
        operands, (kind, equation, dtype) = _operands(args), args[-3:]
        return compute_step(kind, labels_of((kind, equation), operands), operands, dtype)

    def explain(self, error: Exception, *args: Any) -> Exception:
        for table, ids, row_offset, policy, *_ in _operands(args):
            if ids is None or not can_refuse(table.shape[0], policy):
                continue
            if (resolve(ids, table.shape[0], policy, row_offset) == MISSING).any():
                return bad_id_error(_NAME, ids, table.shape[0], row_offset)
        return error

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
        (factors, output), kind = factors_of(args), args[-3]
        operands = [operand for _, operand in factors]
        labels, last = labels_of(args[-3:-1], operands), len(factors) - 1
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
                gradient = matrices_gradient(labels, operands, grad)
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
