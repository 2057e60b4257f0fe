"""einsum with Rows operands, against looking up first in eager mode and under torch.compile."""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import Batches, around, compiled, draw_ids, filled, with_backward

# A looked-up operand is written ids|row. Batch sizes and table sizes follow the seed.
# name, equation, sizes, the rows of each table, the distribution of the ids
WORKLOADS = [
    ("candidates", "bd,bk|d->bk", {"b": 2048, "k": 64, "d": 128}, [400_000], "uniform"),
    ("negative sampling", "b|d,bk|d->bk", {"b": 4096, "k": 11, "d": 100}, [100_000] * 2, "zipf"),
    ("factorisation", "b|d,b|d->b", {"b": 32768, "d": 64}, [1_000_000, 100_000], "uniform"),
    ("DistMult", "b|d,b|d,b|d->b", {"b": 16384, "d": 200}, [100_000, 500, 100_000], "zipf"),
    ("k tails", "b|d,b|d,bk|d->bk", {"b": 1024, "k": 64, "d": 256}, [40_000] * 3, "uniform"),
    ("weighted sum", "bk,bk|d->bd", {"b": 2048, "k": 50, "d": 64}, [500_000], "zipf"),
    ("16 adapters", "b|ij,bj->bi", {"b": 8192, "i": 64, "j": 64}, [16], "uniform"),
    ("per-user adapters", "bi,b|ij->bj", {"b": 4096, "i": 128, "j": 16}, [20_000], "uniform"),
    ("RESCAL", "b|i,b|ij,b|j->b", {"b": 2048, "i": 100, "j": 100}, [40_000, 200, 40_000], "zipf"),
]  # fmt: skip


def by_einsum(equation: str, *operands: Tensor) -> Tensor:
    return torch.einsum(equation, *operands)


def by_broadcasting(equation: str, *operands: Tensor) -> Tensor:
    """The form that torch.compile fuses with the lookups."""
    inputs, output = equation.split("->")
    labels = list(dict.fromkeys(max(inputs.split(","), key=len) + inputs.replace(",", "")))
    aligned = [
        operand[tuple(slice(None) if label in term else None for label in labels)]
        for term, operand in zip(inputs.split(","), operands, strict=True)
    ]
    summed = [axis for axis, label in enumerate(labels) if label not in output]
    return functools.reduce(torch.mul, aligned).sum(summed)


def case(
    name: str, marked: str, sizes: dict[str, int], rows: list[int], spread: str, layout: str | None
) -> Case:
    """`layout` is that of the tables' gradients, or None for no backward."""
    equation, (inputs, output) = marked.replace("|", ""), marked.split("->")
    terms = [[[sizes[x] for x in part] for part in term.split("|")] for term in inputs.split(",")]
    counts = iter(rows)
    shapes = [[next(counts), *term[1]] if term[1:] else term[0] for term in terms]
    leaves = [filled(shape).requires_grad_(layout is not None) for shape in shapes]
    # torch's embeddings are matrices.
    flat = [leaf.detach().flatten(1).requires_grad_(layout is not None) for leaf in leaves]

    def draw() -> list[Tensor | None]:
        pairs = zip(shapes, terms, strict=True)
        return [draw_ids(shape[0], term[0], spread) if term[1:] else None for shape, term in pairs]

    batches = Batches(draw, 4 * max(math.prod(map(math.prod, term)) for term in terms))

    def ours(ids: Sequence[Tensor | None]) -> Tensor:
        operands = [
            leaf if own is None else tlo.Rows(leaf, own, grad_layout=layout or "dense")
            for leaf, own in zip(leaves, ids, strict=True)
        ]
        return tlo.einsum(equation, *operands)

    def stock(multiply: Callable[..., Tensor], ids: Sequence[Tensor | None]) -> Tensor:
        operands = [
            (leaf if own is None else embedding(own, leaf, sparse=layout == "rows")).view(shape)
            for leaf, own, shape in zip(flat, ids, full_shapes, strict=True)
        ]
        return multiply(equation, *operands)

    def timed(function: Callable[..., Tensor], wrt: list[Tensor]) -> Call:
        def forward(number: int) -> Tensor:
            return function(batches[number])

        return (
            with_backward(forward, wrt, filled([sizes[x] for x in output])) if layout else forward
        )

    full_shapes = [[size for part in term for size in part] for term in terms]
    peers = {
        "torch": lambda: timed(functools.partial(stock, by_einsum), flat),
        "compile": lambda: timed(compiled(functools.partial(stock, by_broadcasting)), flat),
    }
    described = " ".join(f"{label}={size}" for label, size in sizes.items())
    return Case(f"{name} `{equation}` {described}, {max(rows)} rows", timed(ours, leaves), peers)


def cases(layout: str | None, rng: random.Random) -> Iterator[Case]:
    for name, equation, sizes, rows, spread in WORKLOADS:
        # Odd widths are as common as round ones.
        drawn = {x: n if n in (16, 64, 128) else around(rng, n) for x, n in sizes.items()}
        yield case(
            name, equation, drawn, [n if n == 16 else around(rng, n) for n in rows], spread, layout
        )


SUITES = {
    "rows": functools.partial(cases, None),
    "rows-dense-backward": functools.partial(cases, "dense"),
    "rows-sparse-backward": functools.partial(cases, "rows"),
}
