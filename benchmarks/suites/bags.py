"""embedding_bag, forward."""

import functools
import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import torch_lookup_ops as tlo

from ..harness import Case
from ..workloads import DISTRIBUTIONS, around, filled, id_batches, short

WIDTHS = (16, 32, 64, 100, 128, 256)


def bag_case(rng: random.Random, width: int, dtype: torch.dtype, mode: str, weighted: bool) -> Case:
    rows = around(rng, min(rng.choice((200_000, 1_000_000, 4_000_000)), 2**28 // width))
    bags, length = around(rng, 4096), around(rng, rng.choice((2, 10, 40)))
    spread = rng.choice(DISTRIBUTIONS)
    table = filled((rows, width), dtype)
    ids = id_batches(rows, (bags * length,), spread, table[0].nbytes)
    offsets = torch.randint(bags * length, (bags,)).sort().values
    offsets[0] = 0
    weights = filled((bags * length,), dtype) if weighted else None
    kind = f"weighted {mode}" if weighted else mode
    return Case(
        f"{kind} of {bags} x {length} {spread} ids, {rows} x {width} {short(dtype)}",
        lambda n: tlo.embedding_bag(table, ids[n], offsets, reduce=mode, weights=weights),
        {
            "torch": lambda: (
                lambda n: F.embedding_bag(
                    ids[n], table, offsets, mode=mode, per_sample_weights=weights
                )
            )
        },
    )


def cases(kinds: list[tuple[torch.dtype, str, bool]], rng: random.Random) -> Iterator[Case]:
    for width in WIDTHS:
        for kind in kinds:
            yield bag_case(rng, width, *kind)


TUNED_IN_TORCH = [
    (torch.float32, "sum", False),
    (torch.float32, "sum", True),
    (torch.bfloat16, "sum", False),
    (torch.float32, "mean", False),
]
UNTUNED_IN_TORCH = [(torch.float32, "max", False), (torch.float64, "sum", False)]
SUITES = {
    "bag": functools.partial(cases, TUNED_IN_TORCH),
    "bag-max-double": functools.partial(cases, UNTUNED_IN_TORCH),
}
