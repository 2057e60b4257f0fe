"""Entries cut into consecutive segments: the bags of a batch, or the groups of a gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..types import Bags
from .launch import blocks, contiguous, enforce, launch, new_verdict
from .layouts import block_of

_BLOCK = 512


class Segments(NamedTuple):
    """`total` segments, cut at `starts` or all of one `length`."""

    starts: Any
    length: Any
    total: Any
    entries: Any


@triton.jit
def _check_starts(segments: Segments, verdict: tl.tensor, BLOCK: tl.constexpr) -> None:
    numbers = block_of(tl.program_id(0), BLOCK)
    mask = numbers <= segments.total
    start = tl.load(segments.starts + numbers, mask=mask, other=0)
    before = tl.load(segments.starts + numbers - 1, mask=mask & (numbers > 0), other=0)
    wrong = (start < before) | ((numbers == 0) & (start != 0))
    wrong |= (numbers == segments.total) & (start != segments.entries)
    zeros = tl.full(numbers.shape, 0, tl.int32)
    tl.store(verdict + zeros, zeros, mask=wrong)


def segments_of(bags: Bags) -> Segments:
    """Refuses bad offsets. Only the policy "error" waits for the device to raise ValueError."""
    entries, device = bags.ids.numel(), bags.ids.device
    if bags.starts is None:
        return Segments(None, bags.ids.shape[-1], bags.total, entries)
    segments = Segments(contiguous(bags.starts), None, bags.total, entries)
    verdict = new_verdict(device)
    launch(_check_starts, blocks(bags.total + 1, _BLOCK), segments, verdict, _BLOCK)
    message = "offsets must rise from 0 to the number of ids"
    enforce(verdict, ValueError, message, may_wait=bags.out_of_range == "error")
    return segments


@triton.jit
def bounds_of(segments: Segments, numbers: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where segments begin and end; masked ones are empty. Even bad starts stay within bounds."""
    if segments.starts is None:
        begin = tl.where(mask, numbers * segments.length, 0)
        end = tl.where(mask, begin + segments.length, 0)
    else:
        begin = tl.load(segments.starts + numbers, mask=mask, other=0)
        end = tl.load(segments.starts + numbers + 1, mask=mask, other=0)
        begin = tl.minimum(tl.maximum(begin, 0), segments.entries)
        end = tl.minimum(tl.maximum(end, begin), segments.entries)
    return begin, end


@triton.jit
def segment_of(segments: Segments, entries: tl.tensor) -> tl.tensor:
    """The segment that holds each entry."""
    if segments.starts is None:
        first = entries // segments.length
    else:
        first = tl.full(entries.shape, 0, tl.int64)
        # Triton 3.6 fails on a loop that it can prove never runs, as for the constant 1.
        if segments.total > 1:
            candidates = tl.cast(segments.total, tl.int64)
            while candidates > 1:
                half = candidates // 2
                middle = first + half
                first = tl.where(tl.load(segments.starts + middle) <= entries, middle, first)
                candidates -= half
    return first
