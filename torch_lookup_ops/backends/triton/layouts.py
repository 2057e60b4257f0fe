"""From a position in row-major order to an offset in a strided tensor. Both are 64-bit."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import constant

# The widest load or store of one GPU thread.
VECTOR_BYTES = 16


class Layout(NamedTuple):
    """Axes from the innermost outward. Each one but the last costs a division."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    rank: tl.constexpr


@functools.lru_cache(maxsize=1024)
def merged_layout(sizes: Sequence[int], strides: Sequence[int]) -> Layout:
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1:
            continue
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, stride))
    sizes, strides = zip(*(axes or [(1, 0)]), strict=True)
    return Layout(sizes, strides, constant(len(sizes)))


def layout_of(tensor: Tensor) -> Layout:
    return merged_layout(tensor.shape, tensor.stride())


def vector_length(element_bytes: int, *counts: int) -> int:
    """The most elements that one access can move, if it has to divide all `counts`."""
    return math.gcd(VECTOR_BYTES // element_bytes, *counts)


@triton.jit
def multiple(value: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`value`, which VECTOR divides, in a form from which the compiler sees that.

    By itself Triton notices only multiples of 16 elements, and would move rows of 24 floats one
    float at a time.
    """
    return value // VECTOR * VECTOR


@triton.jit
def offset_of(layout: Layout, position: tl.tensor) -> tl.tensor:
    OUTERMOST: tl.constexpr = layout.rank - 1
    offset = tl.full(position.shape, 0, tl.int64)
    for axis in tl.static_range(OUTERMOST):
        offset += position % layout.sizes[axis] * layout.strides[axis]
        position = position // layout.sizes[axis]
    return offset + position * layout.strides[OUTERMOST]


@triton.jit
def block_of(number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return number.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile_of(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows and columns of a matrix. Neighbouring programs share rows."""
    across = (width - 1) // COLUMNS + 1  # The usual sum could overflow an int32 width.
    program = tl.program_id(0)
    return block_of(program // across, ROWS), block_of(program % across, COLUMNS)
