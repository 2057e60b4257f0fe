"""Cuts an einsum with looked-up operands into steps that read rows straight from their tables."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._compat import is_known, size_hint
from .parse import Labelled, distinct
from .plan import Plan, make_plan, volume

# In a term, an axis of size 1. It is no label, so how an equation broadcasts never hinders fusion.
UNIT = "1"
MOST_OPERANDS = 4
# With more vectors to each looked-up matrix, copying it for a library's product costs little.
_MOST_VECTORS = 32


class Kind(str, enum.Enum):
    """The classes of step. The last operand is looked up; `e` and `k` are the labels of its ids.

    Each letter stands for any number of labels, in any order. Vectors may lack some of `e`.
    """

    DOTS = "dots"  # ed,ed,ekd->ek
    PRODUCT = "product"  # ed,ed,ed->ed
    SUM = "sum"  # ek,ekd->ed or ekd->ed
    MATRIX = "matrix"  # ej,eij->ei or ej,eji->ei
    LOOKUP = "lookup"  # ed->ed
    PLAIN = "plain"  # Any einsum of tensors.


@dataclass(frozen=True)
class Term:
    """The labels of an operand's axes. The first `id_axes` are those of its ids, if it has any."""

    source: int
    axes: str
    id_axes: int | None = None

    @functools.cached_property
    def labels(self) -> str:
        return self.axes.replace(UNIT, "")

    @functools.cached_property
    def entry(self) -> str:
        return self.axes[: self.id_axes].replace(UNIT, "")

    @functools.cached_property
    def row(self) -> str:
        return self.labels[len(self.entry) :]


class FusedStep(NamedTuple):
    """The terms' sources number the operands from 0, and then the results of the steps."""

    kind: Kind
    terms: tuple[Term, ...]
    output: str
    plan: Plan | None = None


class Fusion(NamedTuple):
    """Steps see no axis of size 1 in a tensor: those are `squeezed` first and `restored` last."""

    squeezed: tuple[tuple[int, ...], ...]
    steps: tuple[FusedStep, ...]
    restored: tuple[int, ...]
    sizes: dict[str, int]


@functools.lru_cache(maxsize=4096)
def among(labels: str, others: str) -> str:
    return "".join([label for label in distinct(labels) if label in others])


@functools.lru_cache(maxsize=4096)
def without(labels: str, others: str) -> str:
    return "".join([label for label in distinct(labels) if label not in others])


def _labels_of(terms: Iterable[Term]) -> str:
    return distinct("".join([term.labels for term in terms]))


def make_fusion(
    labelled: Labelled, shapes: Sequence[Sequence[int]], id_ranks: Sequence[int | None]
) -> Fusion:
    """`id_ranks` has the rank of each looked-up operand's ids, and None for a tensor."""
    terms, squeezed = [], []
    for at, (labels, shape, rank) in enumerate(zip(labelled.inputs, shapes, id_ranks, strict=True)):
        units = tuple(axis for axis, size in enumerate(shape) if is_known(size == 1))
        term = Term(at, "".join(UNIT if a in units else x for a, x in enumerate(labels)), rank)
        terms.append(Term(at, term.labels) if rank is None else term)
        squeezed.append(units if rank is None else ())
    present = _labels_of(terms)
    output = "".join(label for label in labelled.output if label in present)
    restored = tuple(at for at, label in enumerate(labelled.output) if label not in present)
    planner = _Planner(labelled.sizes, len(terms))
    planner.reduce(terms, output)
    return Fusion(tuple(squeezed), tuple(planner.steps), restored, labelled.sizes)


class _Planner:
    """Each rule takes the step of its class that `main` allows, and returns the terms then left."""

    def __init__(self, sizes: dict[str, int], operands: int) -> None:
        self.sizes, self.operands = sizes, operands
        self.hints = {label: size_hint(size) for label, size in sizes.items()}
        self.is_empty = any(is_known(size == 0) for size in sizes.values())
        self.steps: list[FusedStep] = []

    def reduce(self, terms: list[Term], output: str) -> Term:
        while any(term.id_axes is not None for term in terms):
            terms = self._advance(terms, output)
        if len(terms) == 1 and terms[0].labels == output:
            return terms[0]
        return self._add(Kind.PLAIN, terms, output)

    def _advance(self, terms: list[Term], output: str) -> list[Term]:
        looked_up = [term for term in terms if term.id_axes is not None]
        looked_up.sort(key=lambda term: volume(term.labels, self.hints))
        for main in reversed(looked_up):
            # A lookup checks its ids even where the result is empty.
            if main.row and main.labels == distinct(main.labels) and not self.is_empty:
                others = [term for term in terms if term is not main]
                for rule in (self._sum, self._vectors, self._matrix, self._others_first):
                    if remaining := rule(main, others, output):
                        return remaining
        return [self._as_tensor(term) if term is looked_up[0] else term for term in terms]

    def _add(self, kind: Kind, terms: Sequence[Term], output: str) -> Term:
        inputs, plan = tuple(term.axes for term in terms), None
        if kind is Kind.PLAIN:
            shapes = [[self.sizes[label] for label in labels] for labels in inputs]
            plan = make_plan(Labelled(inputs, output, self.sizes), shapes)
        self.steps.append(FusedStep(kind, tuple(terms), output, plan))
        return Term(self.operands + len(self.steps) - 1, output)

    def _as_tensor(self, term: Term) -> Term:
        return term if term.id_axes is None else self._add(Kind.LOOKUP, [term], term.labels)

    def _sum(self, main: Term, others: list[Term], output: str) -> list[Term] | None:
        weights = [term for term in others if not without(term.labels, main.entry)]
        rest = [term for term in others if term not in weights]
        kept = among(output + _labels_of(rest), main.entry)
        if len(kept) == len(main.entry):
            return None
        merged = [self.reduce(weights, among(main.entry, _labels_of(weights)))] if weights else []
        return [self._add(Kind.SUM, [*merged, main], kept + main.row), *rest]

    def _vectors(self, main: Term, others: list[Term], output: str) -> list[Term] | None:
        """Dots and products, where all that shares a label with the rows is a vector like them."""
        vectors = [term for term in others if among(term.labels, main.row)]
        rest = [term for term in others if term not in vectors]
        if not vectors or among(main.row, output) not in ("", main.row):
            return None
        if any(
            without(term.labels, main.labels)
            or without(main.row, term.labels)
            or term.labels != distinct(term.labels)
            for term in vectors
        ):
            return None
        entry = among(output + main.entry, main.entry)
        bag = among(entry, _labels_of(vectors))
        if len(vectors) >= MOST_OPERANDS:
            vectors = [self.reduce(vectors, bag + main.row)]
        factors = [term if term.row == main.row else self._as_tensor(term) for term in vectors]
        if among(main.row, output):
            return [self._add(Kind.PRODUCT, [*factors, main], entry + main.row), *rest]
        return [self._add(Kind.DOTS, [*factors, main], bag + without(entry, bag)), *rest]

    def _matrix(self, main: Term, others: list[Term], output: str) -> list[Term] | None:
        for vector in sorted(others, key=lambda term: volume(term.labels, self.hints)):
            rest = [term for term in others if term is not vector]
            summed, extra = among(main.row, vector.labels), without(vector.labels, main.labels)
            if (
                0 < len(summed) < len(main.row)
                and (main.row.startswith(summed) or main.row.endswith(summed))
                and not among(summed, output + _labels_of(rest))
                and not without(extra, output)
                and math.prod([self.hints[label] for label in extra]) <= _MOST_VECTORS
                and vector.labels == distinct(vector.labels)
            ):
                entry = among(output + main.entry, main.entry + extra)
                result = entry + without(main.row, summed)
                return [self._add(Kind.MATRIX, [self._as_tensor(vector), main], result), *rest]
        return None

    def _others_first(self, main: Term, others: list[Term], output: str) -> list[Term] | None:
        """As in "be,ed,bkd->bk", where the others make one vector for several of the rows."""
        needed = among(main.labels + output, _labels_of(others))
        if len(others) < 2 or without(needed, main.labels) or needed == main.labels:
            return None
        return [self.reduce(others, needed), main]
