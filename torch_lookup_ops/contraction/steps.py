"""Reads and checks the equations of single steps, which is how operators are told of them."""

from collections.abc import Sequence

from .._compat import may_hold
from ..checks import check_choice
from .fusion import UNIT, Kind, Term, among, without
from .parse import distinct, refusal

_FUSED_KINDS = [kind.value for kind in (Kind.DOTS, Kind.PRODUCT, Kind.SUM, Kind.MATRIX)]


def split(equation: str) -> tuple[list[str], str]:
    inputs, _, output = equation.partition("->")
    return inputs.split(","), output


def step_sizes(equation: str, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Any character is a label here, and sizes of 1 do not broadcast."""
    inputs, output = split(equation)
    sizes: dict[str, int] = {}
    fits = list(map(len, inputs)) == list(map(len, shapes)) and set(output) <= set("".join(inputs))
    for term, shape in zip(inputs, shapes, strict=False):
        for label, size in zip(term, shape, strict=False):
            fits = fits and may_hold(sizes.setdefault(label, size) == size)
    if not fits:
        raise refusal(equation, f"the shapes {list(map(list, shapes))} do not fit the labels")
    return sizes


def read_fused_step(
    kind: str, equation: str, shapes: Sequence[Sequence[int]], id_ranks: Sequence[int | None]
) -> tuple[list[Term], str, dict[str, int]]:
    """The terms, the output and the labels' sizes."""
    check_choice("einsum", "kind", kind, _FUSED_KINDS)
    (inputs, output), sizes = split(equation), step_sizes(equation, shapes)
    terms = [Term(at, axes, id_ranks[at]) for at, axes in enumerate(inputs)]
    plain = output + "".join([term.axes for term in terms if term.id_axes is None])
    if not (
        UNIT not in plain
        and may_hold(sizes.get(UNIT, 1) == 1)
        and all(labels == distinct(labels) for labels in (output, *(x.labels for x in terms)))
        and terms[-1].row
        and _has_form(Kind(kind), terms[:-1], terms[-1], output)
    ):
        raise refusal(equation, f"the operands do not have the form of a {kind!r} step")
    return terms, output, sizes


def _has_form(kind: Kind, others: Sequence[Term], main: Term, output: str) -> bool:
    entry, kept = without(output, main.row), among(main.row, output)
    summed, shared = without(main.row, kept), "".join([term.labels for term in others])
    if output != entry + kept:
        return False
    if kind in (Kind.DOTS, Kind.PRODUCT):
        bag_leads = entry.startswith(among(entry, shared))
        return (
            bool(others)
            and all(_is_vector_like(term, main) for term in others)
            and set(entry) == set(main.entry)
            and (not summed if kind is Kind.PRODUCT else not kept and bag_leads)
        )
    if len(others) > 1 or any(term.id_axes is not None for term in others):
        return False
    if kind is Kind.SUM:
        return not summed and len(entry) < len(main.entry) and not without(shared, main.entry)
    return (
        bool(kept and summed)
        and main.row in (kept + summed, summed + kept)
        and set(without(shared, entry)) == set(summed)
        and not without(main.entry, entry)
    )


def _is_vector_like(term: Term, main: Term) -> bool:
    row = among(main.row, term.labels) if term.id_axes is None else term.row
    return row == main.row and not without(term.labels, main.labels)
