"""Hands each class of fused step to its primitive, as the matrices and ids that this takes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.matrices import from_summable
from ..backends.types import Bags, Factor, accumulator_of
from ..contraction.fusion import UNIT, Kind, Term, among, without
from ..quantized.table import QuantizedTable
from .lookup import lookup
from .quantized import (
    QUANTIZED,
    format_of,
    format_text,
    quantized_lookup,
    table_from_text,
)


class Operand(NamedTuple):
    """The arguments of a lookup. A tensor that is not looked up is a `table` without `ids`."""

    table: Any
    ids: Any = None
    row_offset: int = 0
    out_of_range: str = "error"
    padding_idx: int | None = None
    grad_layout: str = "dense"
    scale_grad_by_freq: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.table.shape if self.ids is None else self.ids.shape + self.table.shape[1:]

    @property
    def is_quantized(self) -> bool:
        return type(self.table) is QuantizedTable

    def values(self) -> Tensor:
        if self.ids is None:
            return self.table
        if self.is_quantized:
            return quantized_lookup(self.table.packed, self.ids, *format_of(self.table), *self[2:4])
        return lookup(*self)

    def for_schema(self) -> "Operand":
        """A quantized table has no gradient, so its format travels in the place of the layout."""
        if not self.is_quantized:
            return self
        return Operand(self.table.packed, self.ids, *self[2:5], format_text(self.table), False)

    @classmethod
    def from_schema(cls, table: Any, *rest: Any) -> "Operand":
        if rest[4].startswith(QUANTIZED):
            return cls(table_from_text(table, rest[4]), *rest[:4])
        return cls(table, *rest)


class Labels(NamedTuple):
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


@functools.lru_cache(maxsize=1024)
def _terms_of(equation: str, id_ranks: tuple[int | None, ...]) -> tuple[list[Term], str]:
    inputs, _, output = equation.partition("->")
    pairs = enumerate(zip(inputs.split(","), id_ranks, strict=True))
    return [Term(at, axes, rank) for at, (axes, rank) in pairs], output


def labels_of(equation: str, operands: Sequence[Operand]) -> Labels:
    ranks = tuple([None if operand.ids is None else operand.ids.dim() for operand in operands])
    terms, output = _terms_of(equation, ranks)
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        sizes.update(zip(term.axes, operand.shape, strict=True))
    return Labels(terms, output, sizes)


def _numbered(rows: Tensor, shape: Sequence[int]) -> Operand:
    return Operand(rows, torch.arange(rows.shape[0], device=rows.device).view(shape))


def _distinct_rows(operand: Operand, shape: Sequence[int]) -> Operand:
    """Dequantizes each row that is looked up once, for a primitive that reads it many times."""
    table, backend = operand.table, backend_for(operand.table.packed)
    ids, places = operand.ids.unique(return_inverse=True)
    rows = backend.quantized_lookup(table.packed, table.coding, ids, *operand[2:4])
    return Operand(rows.view(ids.shape[0], *shape), places)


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


def _factor(labels: Labels, term: Term, operand: Operand, entry: str, like: Tensor) -> Factor:
    row = labels.terms[-1].row
    if operand.ids is None:
        own, tensor = without(term.axes, row), operand.table
        if accumulator_of(tensor.dtype) != accumulator_of(like.dtype):
            tensor = tensor.to(accumulator_of(like.dtype))
        operand = _numbered(labels.matrix(tensor, term.axes, own, row), labels.shape(own))
        return Factor(operand.table, labels.arranged(operand.ids, own, entry))
    operand = _with_row_shape(operand, labels.count(row))
    return _as_factor(operand, labels.ids(term, operand, entry))


def bag_labels(labels: Labels) -> str:
    """For dots: the first labels of the result, which tell its vectors apart."""
    return among(labels.output, "".join([term.axes for term in labels.terms[:-1]]))


def _dots(labels: Labels, operands: Sequence[Operand]) -> Tensor:
    table = operands[-1].table
    entries = [*[bag_labels(labels)] * (len(operands) - 1), labels.output]
    factors = [
        _factor(labels, *each, table) for each in zip(labels.terms, operands, entries, strict=True)
    ]
    return backend_for(factors[-1].table).product_dots(factors)


def _product(labels: Labels, operands: Sequence[Operand]) -> Tensor:
    table, entry = operands[-1].table, without(labels.output, labels.terms[-1].row)
    factors = [
        _factor(labels, *each, entry, table) for each in zip(labels.terms, operands, strict=True)
    ]
    return backend_for(factors[-1].table).row_products(factors)


def _sum(labels: Labels, operands: Sequence[Operand]) -> Tensor:
    term = labels.terms[-1]
    bag, summed = without(labels.output, term.row), without(term.entry, labels.output)
    main = _with_row_shape(operands[-1], labels.count(term.row))
    ids, weights = labels.ids(term, main, bag + summed), None
    if len(operands) > 1:
        weights = labels.arranged(operands[0].table, labels.terms[0].axes, bag + summed)
    factor = _as_factor(main, ids.flatten(len(bag)))
    return backend_for(factor.table).weighted_sums(factor, weights)


def matrix_labels(labels: Labels) -> tuple[str, str, str]:
    """The labels that tell the vectors apart, and those of the matrix that are kept and summed."""
    row = labels.terms[-1].row
    return without(labels.output, row), among(row, labels.output), without(row, labels.output)


def _matrix(labels: Labels, operands: Sequence[Operand]) -> Tensor:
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


_COMPUTE: dict[str, Callable[[Labels, Sequence[Operand]], Tensor]] = {
    Kind.DOTS.value: _dots,
    Kind.PRODUCT.value: _product,
    Kind.SUM.value: _sum,
    Kind.MATRIX.value: _matrix,
}


def compute_step(
    kind: str, labels: Labels, operands: Sequence[Operand], dtype: torch.dtype
) -> Tensor:
    return from_summable(_COMPUTE[kind](labels, operands), labels.shape(labels.output), dtype)
