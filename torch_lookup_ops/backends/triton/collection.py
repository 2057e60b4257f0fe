"""Maps the ids of all tables of a collection to rows of their stack, in one launch."""

import functools
import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Bags
from .launch import blocks, empty, launch
from .layouts import block_of, offset_of
from .resolve import PADDING, Ids, ids_of, require_accepted, resolve
from .segments import Segments, segment_of, segments_of
from .tape import on_tape, taped

_BLOCK = 512


@functools.cache
def _first_rows(sizes: tuple[int, ...], pinned: bool) -> Tensor:
    """Pinned, so that sending it does not wait, and kept, as a CUDA graph sends it again."""
    firsts = [0, *itertools.accumulate(sizes)]
    return torch.tensor(firsts, dtype=torch.int64, device="cpu", pin_memory=pinned)


def _sent_first_rows(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return _first_rows(sizes, device.type == "cuda").to(device, non_blocking=True)


@triton.jit
def _stack(
    ids: Ids,
    segments: Segments,
    first_rows: tl.tensor,
    tables: tl.tensor,
    result: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    entries = block_of(tl.program_id(0), BLOCK)
    exists = entries < segments.entries
    table = segment_of(segments, entries) % tables
    first = tl.load(first_rows + table)
    size = tl.load(first_rows + table + 1) - first
    index = tl.load(ids.data + offset_of(ids.layout, entries), mask=exists, other=0)
    if ids.padding is None:
        rows = resolve(ids, index, exists, size, None)
    else:
        padding = tl.full(size.shape, ids.padding, tl.int64)
        rows = resolve(ids, index, exists, size, tl.where(padding < 0, size + padding, padding))
    stacked = tl.where(rows < 0, rows, first + rows)
    stacked = tl.where(rows == PADDING, tl.load(first_rows + tables), stacked)
    tl.store(result + entries, stacked, mask=exists)


@taped
def stack_ids(bags: Bags, sizes: Sequence[int]) -> Tensor:
    segments = segments_of(bags)
    ids = ids_of(bags._replace(row_offset=0), min(sizes, default=1))
    first_rows = on_tape(_sent_first_rows, tuple(sizes), bags.ids.device)
    result = empty(bags.ids, bags.ids.shape, torch.int64)
    programs = blocks(segments.entries, _BLOCK)
    launch(_stack, programs, ids, segments, first_rows, len(sizes), result, _BLOCK)
    require_accepted(ids.verdict)
    return result
