"""Memory for the large tensors of an exchange, which does not fragment the heap.

torch allocates by posix_memalign, which before glibc 2.38 cannot reuse a free block of the very
size it needs. Every collective leaves a small lasting record, and these keep free blocks from
merging, so the heap would grow by dozens of batches. NumPy allocates by plain malloc.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.types import RowSums, accumulator_of

_LARGE_BYTES = 2**16
_PIECE_BYTES = 2**18
_ALIGNMENT = 64


def empty_buffer(like: Tensor, shape: Sequence[int]) -> Tensor:
    size = math.prod(shape) * like.element_size()
    if size < _LARGE_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = block[-block.ctypes.data % _ALIGNMENT :][:size]
    # Autograd forbids in-place changes to a view that a custom function returns.
    return torch.from_numpy(aligned).view(like.dtype).view(*shape).detach()


def add_up(sums: RowSums, rows: int) -> Tensor:
    """The dense gradient, unrounded. The kernel allocates its result, so it makes small pieces."""
    values, backend = sums.values, backend_for(sums.values)
    like = values.new_empty(0, dtype=accumulator_of(values.dtype))
    step = max(1, _PIECE_BYTES // (values.shape[1] * like.element_size()))
    if not values.is_cpu or rows <= step or len(sums.rows) != rows:
        return backend.sums_dense(sums, rows, like.dtype)
    total = empty_buffer(like, (rows, values.shape[1]))
    for first in range(0, rows, step):
        piece, starts = slice(first, first + step), sums.starts[first : first + step + 1]
        entries = slice(int(starts[0]), int(starts[-1]))
        weights = None if sums.weights is None else sums.weights[entries]
        part = (sums.rows[piece], starts - entries.start, sums.sources[entries], weights, values)
        total[piece] = backend.sums_compact(RowSums(*part))
    return total


def look_up(table: Tensor, ids: Tensor, row_offset: int, out_of_range: str) -> Tensor:
    backend, rows = backend_for(table), empty_buffer(table, (*ids.shape, *table.shape[1:]))
    if backend.lookup_into(table, ids, row_offset, out_of_range, rows):
        return rows
    return backend.lookup(table, ids, row_offset, out_of_range)
