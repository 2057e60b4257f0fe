"""take_along_axis, against the better of torch.gather and torch.take_along_dim."""

import functools
import math
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import (
    Batches,
    around,
    as_numpy,
    compiled,
    filled,
    plain_copy,
    short,
    with_backward,
)

# The data's shape, the indices' shape, and the axis. Each letter is one size.
SIZES = dict(b=64, n=512, d=256, k=128, r=4096, c=1024, v=32000, m=2_000_000, t=8, h=16, s=256)
PATTERNS = [
    ("rc", "rc", 1),  # Reordering by argsort.
    ("rc", "rt", 1),  # Top-k values.
    ("nv", "n1", 1),  # Labels.
    ("rs", "rs", 0),
    ("rc", "kc", 0),
    ("bnd", "bkd", 1),
    ("bnd", "bk1", 1),  # Tokens.
    ("rsh", "rh1", 1),  # Neighbours.
    ("rc", "r1", 0),  # Whole rows.
    ("rc", "1d", 1),  # The same columns of every row.
    ("1c", "rc", 1),  # One table for the batch.
    ("bhks", "11kk", 3),  # Relative positions.
    ("m", "m", 0),
]


def take_case(x: Tensor, index_shape: list[int], axis: int, backward: bool) -> Case:
    indices = Batches(
        lambda: torch.randint(x.shape[axis], index_shape), 64 * math.prod(index_shape)
    )
    shape = tlo.validate(tlo.take_along_axis, x, indices[0], axis).shape
    spread = [x.shape[axis] if at == axis else size for at, size in enumerate(shape)]
    upstream = filled(shape, x.dtype)

    def timed(take: Callable[[Tensor, Tensor, int], Tensor]) -> Call:
        def forward(n: int) -> Tensor:
            return take(x, indices[n], axis)

        return with_backward(forward, [x.requires_grad_()], upstream) if backward else forward

    def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
        return x.expand(spread).gather(axis, index.expand(shape))

    def numpy() -> Call:
        array, arrays = as_numpy(x), indices.converted(as_numpy)
        return lambda n: np.take_along_axis(array, arrays[n], axis)

    peers = {
        "gather": lambda: timed(gather),
        "take_along_dim": lambda: timed(torch.take_along_dim),
        "compile": lambda: timed(compiled(gather)),
    }
    moved = upstream.nbytes + indices[0].nbytes // 2
    return Case(
        f"{list(x.shape)} {short(x.dtype)} at {index_shape}, axis {axis}",
        timed(tlo.take_along_axis),
        peers if backward else peers | {"numpy": numpy},
        plain_copy(2 * moved + x.nbytes // 2 if backward else moved),
    )


def cases(backward: bool, rng: random.Random) -> Iterator[Case]:
    for data, index, axis in PATTERNS:
        for dtype in (
            torch.float32,
            torch.bfloat16 if backward else rng.choice((torch.bfloat16, torch.uint8)),
        ):
            sizes = {letter: around(rng, size) for letter, size in SIZES.items()} | {"1": 1}
            x = filled([sizes[letter] for letter in data], dtype)
            yield take_case(x, [sizes[letter] for letter in index], axis, backward)


SUITES = {"take": functools.partial(cases, False), "take-backward": functools.partial(cases, True)}
