"""Cuts an einsum into steps of at most three operands."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .._compat import is_known, size_hint
from .order import cheap_order
from .parse import Labelled, distinct, spell


class Step(NamedTuple):
    """An einsum in which every axis has its label's full size.

    `sources` number the plan's operands from 0, and then the results of its steps.
    """

    sources: tuple[int, ...]
    inputs: tuple[str, ...]
    output: str

    @property
    def equation(self) -> str:
        return spell(self.inputs, self.output)


class Plan(NamedTuple):
    """`squeezed` has, for each operand, the axes of size 1 that are dropped to broadcast."""

    squeezed: tuple[tuple[int, ...], ...]
    steps: tuple[Step, ...]
    sizes: dict[str, int]

    @property
    def sums_products(self) -> bool:
        return any(
            label not in step.output and not is_known(self.sizes[label] == 1)
            for step in self.steps
            if len(step.inputs) > 1
            for label in "".join(step.inputs)
        )


def volume(labels: Iterable[str], sizes: Mapping[str, int]) -> int:
    return math.prod([sizes[label] for label in set(labels)])


def matrix_axes(left: str, right: str, kept: str) -> tuple[str, str, str]:
    """The `kept` labels of a matrix product, as those of its batch, rows and columns."""
    return (
        "".join(label for label in kept if label in left and label in right),
        "".join(label for label in kept if label not in right),
        "".join(label for label in kept if label not in left),
    )


class MatrixSizes(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


def matrix_sizes(
    inputs: Sequence[str], output: str, sizes: Mapping[str, int]
) -> MatrixSizes | None:
    """The sizes of a step as batches of matrix products, if it has that form."""
    if len(inputs) != 2:
        return None
    left, right, kept = set(inputs[0]), set(inputs[1]), set(output)
    groups = left & right & kept, left - right, right - left, (left & right) - kept
    return (
        MatrixSizes(*(volume(group, sizes) for group in groups)) if left ^ right <= kept else None
    )


def make_plan(labelled: Labelled, shapes: Sequence[Sequence[int]]) -> Plan:
    """Symbolic sizes are ordered by their present values, which adds no guard."""
    inputs, output, sizes = labelled
    squeezed = tuple(
        tuple(
            axis
            for axis, label in enumerate(term)
            if is_known(shape[axis] == 1) and not is_known(sizes[label] == 1)
        )
        for term, shape in zip(inputs, shapes, strict=True)
    )
    terms = [
        "".join(label for axis, label in enumerate(term) if axis not in axes)
        for term, axes in zip(inputs, squeezed, strict=True)
    ]
    hints = {label: size_hint(size) for label, size in sizes.items()}
    return Plan(squeezed, tuple(_steps(terms, output, hints)), sizes)


def _steps(terms: list[str], output: str, sizes: Mapping[str, int]) -> list[Step]:
    count = len(terms)
    if count == 1:
        return [Step((0,), (terms[0],), output)]
    steps: list[Step] = []
    users = Counter("".join(map(distinct, [*terms, output])))

    def add(sources: tuple[int, ...], result: str) -> int:
        steps.append(Step(sources, tuple(terms[source] for source in sources), result))
        terms.append(result)
        return len(terms) - 1

    # A label that only one operand has is summed before anything is multiplied.
    values = []
    for at, term in enumerate(terms[:count]):
        shared = "".join(label for label in distinct(term) if users[label] > 1)
        values.append(at if shared == distinct(term) else add((at,), shared))

    pairs = cheap_order([terms[value] for value in values], output, sizes)
    for done, pair in enumerate(pairs, 1):
        sources = tuple(values[place] for place in pair)
        left, right = (terms[source] for source in sources)
        users.subtract(distinct(left) + distinct(right))
        kept = "".join(label for label in distinct(left + right) if users[label] > 0)
        users.update(kept)
        if len(terms) - 1 in sources and steps and _is_worth_fusing(steps[-1], left + right):
            terms.pop()
            sources = (*steps.pop().sources, *(s for s in sources if s != len(terms)))
        values.append(add(sources, output if done == len(pairs) else _arrange(kept, left, right)))
    return steps


def _is_worth_fusing(step: Step, next_labels: str) -> bool:
    """Whether `step` only stores a product of which the next step reads each element once."""
    return len(step.inputs) == 2 and set("".join(step.inputs)) == set(step.output) == set(
        next_labels
    )


def _arrange(kept: str, left: str, right: str) -> str:
    """Orders an intermediate's axes so that writing it runs along the memory of its factors."""
    for term in (left, right):
        if set(kept) <= set(term):
            return "".join(label for label in distinct(term) if label in kept)
    if left[-1] in kept and right[-1] not in kept:
        left, right = right, left

    def place(label: str) -> int:
        if label in left and label in right:
            return 3 if label == left[-1] == right[-1] else 0
        return 1 if label in left else 2

    return "".join(sorted(kept, key=place))
