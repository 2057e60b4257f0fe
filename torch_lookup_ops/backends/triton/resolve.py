"""The one rule for indices, as indexing.resolve states it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import indexing
from ..types import Bags
from .launch import constant, enforce, in_memory, new_verdict
from .layouts import Layout, layout_of, offset_of

MISSING = tl.constexpr(indexing.MISSING)
PADDING = tl.constexpr(indexing.PADDING)


class Ids(NamedTuple):
    """Indices into an axis of `size` entries. `verdict` is None where none can be refused."""

    data: Any
    layout: Layout
    size: Any
    offset: Any
    padding: Any
    verdict: Any
    policy: tl.constexpr
    counts_from_end: tl.constexpr


def ids_of(
    bags: Bags,
    size: int,
    layout: Layout | None = None,
    from_end: bool = False,
    verdict: Tensor | None = None,
) -> Ids:
    """Ids that share a `verdict` cost one wait for the device between them."""
    data, policy = in_memory(bags.ids), bags.out_of_range
    if not indexing.can_refuse(size, policy):
        verdict = None
    elif verdict is None:
        verdict = new_verdict(data.device)
    return Ids(
        data,
        layout or layout_of(data),
        size,
        bags.row_offset,
        bags.padding,
        verdict,
        constant("zero" if policy == "error" or size == 0 else policy),
        constant(from_end),
    )


def resolved_ids(rows: Tensor) -> Ids:
    """Rows that we worked out ourselves. A negative one names no row."""
    layout = Layout((0,), rows.stride(), constant(1))
    return Ids(rows, layout, None, None, None, None, constant("resolved"), constant(False))


def require_accepted(verdict: Tensor | None) -> None:
    if verdict is not None:
        enforce(verdict, IndexError, "an index is out of range")


@triton.jit
def resolve(
    ids: Ids, index: tl.tensor, mask: tl.tensor, size: tl.tensor, padding: tl.tensor
) -> tl.tensor:
    """The int64 rows that indices name, or MISSING or PADDING. Masked lanes give PADDING."""
    wide = index.to(tl.int64)
    # A uint64 index of 2^63 or more has wrapped around to a negative number.
    huge = wide < 0 if index.dtype == tl.uint64 else tl.full(wide.shape, 0, tl.int1)
    if ids.policy == "wrap":
        if index.dtype == tl.uint64:
            rows = (index % tl.cast(size, tl.uint64)).to(tl.int64)
        else:
            rows = wide % size
        # Remainders have the sign of the dividend.
        rows = (rows - tl.cast(ids.offset, tl.int64) % size) % size
        rows = tl.where(rows < 0, rows + size, rows)
    else:
        if ids.counts_from_end:
            wide = tl.where((wide < 0) & ~huge, wide + size, wide)
        offset = tl.full(wide.shape, ids.offset, tl.int64)
        below = (wide < offset) & ~huge
        rows = wide - offset
        # Where the subtraction overflowed, the row is negative.
        outside = below | (rows < 0) | (rows >= size) | (huge & (offset <= 0))
        if ids.policy == "clamp":
            rows = tl.where(below, 0, tl.where(outside, size - 1, rows))
        else:
            rows = tl.where(outside, MISSING, rows)
    if padding is not None:
        mask = mask & ((wide != padding) | huge)
    rows = tl.where(mask, rows, PADDING)
    if ids.verdict is not None:
        zeros = tl.full(rows.shape, 0, tl.int32)
        tl.store(ids.verdict + zeros, zeros, mask=rows == MISSING)
    return rows


@triton.jit
def rows_of(ids: Ids, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    places = ids.data + offset_of(ids.layout, positions)
    if ids.policy == "resolved":
        rows = tl.load(places, mask=mask, other=PADDING)
    else:
        rows = resolve(ids, tl.load(places, mask=mask, other=0), mask, ids.size, ids.padding)
    return rows
