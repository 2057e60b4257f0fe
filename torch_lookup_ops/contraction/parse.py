"""Reads an equation, and checks shapes against it. Nothing here needs a tensor."""

import functools
import itertools
import string
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from .._compat import is_known, may_hold

LETTERS = string.ascii_uppercase + string.ascii_lowercase
ELLIPSIS = "."


class Equation(NamedTuple):
    """A term is a string with one character per label, and ELLIPSIS for "..."."""

    text: str
    inputs: tuple[str, ...]
    output: str


class Labelled(NamedTuple):
    """An equation with one label for every axis, those of the ellipsis too.

    `sizes` are after broadcasting: an operand's axis has its label's size, or size 1.
    """

    inputs: tuple[str, ...]
    output: str
    sizes: dict[str, int]

    @property
    def shape(self) -> list[int]:
        return [self.sizes[label] for label in self.output]


def refusal(text: str, reason: str) -> ValueError:
    return ValueError(f"einsum: in {text!r}, {reason}.")


def unused_labels(used: str) -> Iterator[str]:
    beyond_ascii = map(chr, itertools.count(0x100))
    return (label for label in itertools.chain(LETTERS, beyond_ascii) if label not in used)


def distinct(labels: str) -> str:
    return "".join(dict.fromkeys(labels))


def spell(inputs: Sequence[str], output: str) -> str:
    return f"{','.join(inputs)}->{output}"


def parse(text: str) -> Equation:
    if not isinstance(text, str):
        raise TypeError(f"einsum: the equation must be a string, but is a {type(text).__name__}.")
    return _parse(text)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Equation:
    left, arrow, right = text.partition("->")
    inputs = tuple(_term(text, term) for term in left.split(","))
    labels = "".join(inputs)
    if not arrow:
        once = sorted(label for label in set(labels) - {ELLIPSIS} if labels.count(label) == 1)
        return Equation(text, inputs, ELLIPSIS + "".join(once))
    output = _term(text, right)
    for label in output:
        if label not in labels and label != ELLIPSIS:
            raise refusal(text, f"output label {label!r} is in no operand")
    return Equation(text, inputs, output)


def _term(text: str, term: str) -> str:
    pieces = ["".join(piece.split()) for piece in term.split("...")]
    if len(pieces) > 2:
        raise refusal(text, f"{term.strip()!r} has more than one ellipsis")
    for label in "".join(pieces):
        if label not in LETTERS:
            raise refusal(text, f"{label!r} is not a label: those are a to z, A to Z and '...'")
    return ELLIPSIS.join(pieces)


def from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The equation and operands of the form `a, [0, 1], b, [1, 2], [0, 2]`."""
    if len(arguments) < 2:
        raise TypeError("einsum: needs an equation and operands, or operands and their sublists.")
    equation = ",".join([_from_sublist(sublist) for sublist in arguments[1::2]])
    if len(arguments) % 2:
        return f"{equation}->{_from_sublist(arguments[-1])}", tuple(arguments[:-1:2])
    return equation, tuple(arguments[::2])


def _from_sublist(sublist: Any) -> str:
    if not isinstance(sublist, (list, tuple, range)):
        raise TypeError(
            "einsum: without an equation string first, each operand needs a list of labels "
            f"after it, but got a {type(sublist).__name__}."
        )
    term = ""
    for label in sublist:
        is_label = isinstance(label, Integral) and 0 <= int(label) < len(LETTERS)
        if label is not Ellipsis and not is_label:
            raise ValueError(f"einsum: sublist {sublist} has {label!r}, but labels are 0 to 51.")
        term += "..." if label is Ellipsis else LETTERS[label]
    return term


def label_axes(equation: Equation, shapes: Sequence[Sequence[int]]) -> Labelled:
    """Checks the operands' shapes, which may be symbolic, and finds the size of every label."""
    text, terms, output = equation
    if len(shapes) != len(terms):
        raise refusal(text, f"there are terms for {len(terms)} operands, but got {len(shapes)}")
    spans = [_ellipsis_rank(text, at, term, shapes[at]) for at, term in enumerate(terms)]
    hidden = "".join(itertools.islice(unused_labels(text), max(spans)))
    inputs = tuple(
        term.replace(ELLIPSIS, hidden[len(hidden) - span :])
        for term, span in zip(terms, spans, strict=True)
    )
    sizes: dict[str, int] = {}
    source: dict[str, int] = {}
    for at, (term, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label, size in zip(term, shape, strict=True):
            first = shape[term.index(label)]
            if not may_hold(size == first):
                sizes_seen = f"sizes {first} and {size} in operand {at}"
                raise refusal(text, f"label {label!r} has {sizes_seen}, but a diagonal needs one")
            if label not in sizes or is_known(sizes[label] == 1):
                sizes[label], source[label] = size, at
            elif not is_known(size == 1) and not may_hold(size == sizes[label]):
                name = f"label {label!r}"
                if label in hidden:
                    name = f"axis {hidden.index(label) - len(hidden)} of '...'"
                raise refusal(
                    text,
                    f"{name} has size {sizes[label]} in operand {source[label]}, of shape "
                    f"{list(shapes[source[label]])}, but size {size} in operand {at}, of shape "
                    f"{list(shape)}",
                )
    return Labelled(inputs, output.replace(ELLIPSIS, hidden), sizes)


def _ellipsis_rank(text: str, at: int, term: str, shape: Sequence[int]) -> int:
    named = len(term.replace(ELLIPSIS, ""))
    if len(shape) < named or (len(shape) > named and ELLIPSIS not in term):
        need = f"at least {named}" if ELLIPSIS in term else named
        raise refusal(
            text,
            f"operand {at} has shape {list(shape)}, but its term "
            f"{term.replace(ELLIPSIS, '...')!r} needs rank {need}",
        )
    return len(shape) - named
