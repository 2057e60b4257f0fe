"""Log-probabilities of labels, and their gradient. Each reads the logits once."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Bags, Labels, accumulator_of
from .grouping import Targets, group_entries
from .launch import blocks, constant, contiguous, empty, in_memory, launch, power_of_two
from .layouts import Layout, block_of, merged_layout, multiple, offset_of, vector_length
from .numbers import rounded, widened
from .resolve import Ids, ids_of, require_accepted, rows_of
from .row_sums import sums_compact
from .segments import Segments
from .tape import taped

# Sixteen logits for each of a program's threads. Not tuned on a GPU.
_WARPS = 8
_TILE_ELEMENTS = 4096
_TILE_POSITIONS = 256
_TILE_LABELS = 1024
_BLOCK = 512


class _Scores(NamedTuple):
    """Logits or their gradient. `vector` divides `classes` and the offset of every position."""

    data: Any
    layout: Layout
    class_stride: Any
    positions: Any
    classes: Any
    vector: tl.constexpr


def _scores_of(tensor: Tensor) -> _Scores:
    tensor = in_memory(tensor)
    shape, strides = tensor.shape, tensor.stride()
    layout = merged_layout(shape[:-1], strides[:-1])
    vector = constant(vector_length(tensor.element_size(), shape[-1], *layout.strides))
    return _Scores(tensor, layout, strides[-1], math.prod(shape[:-1]), shape[-1], vector)


def _launch_by_position(kernel: Any, logits: _Scores, labels: int, *args: Any) -> None:
    # Where classes lie far apart, neighbouring positions fill the cache lines.
    together = 1 if logits.class_stride == 1 else power_of_two(logits.positions, 32)
    classes = power_of_two(logits.classes, _TILE_ELEMENTS // together)
    lanes = power_of_two(labels, _TILE_LABELS)
    positions = min(_TILE_ELEMENTS // classes, _TILE_LABELS // lanes, _TILE_POSITIONS)
    tile = positions, classes, lanes
    programs = blocks(logits.positions, positions)
    launch(kernel, programs, logits, labels, *args, *tile, num_warps=_WARPS)


@triton.jit
def _cells(scores: _Scores, positions: tl.tensor, classes: tl.tensor) -> tl.tensor:
    starts = multiple(offset_of(scores.layout, positions), scores.vector)
    return scores.data + starts + classes * scores.class_stride


@triton.jit
def _labels(
    ids: Ids,
    positions: tl.tensor,
    exists: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    LABELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The next labels of each position: their flat places, their mask and their classes."""
    numbers = first + tl.arange(0, LABELS)[None, :]
    places, mask = positions * count + numbers, exists & (numbers < count)
    return places, mask, rows_of(ids, places, mask)


@triton.jit
def _log_probabilities(
    logits: _Scores,
    count: tl.tensor,
    ids: Ids,
    coldness: tl.float64,
    result: tl.tensor,
    norms: tl.tensor,
    LOWEST: tl.constexpr,
    POSITIONS: tl.constexpr,
    CLASSES: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """`coldness` is 1 / temperature."""
    REAL: tl.constexpr = norms.dtype.element_ty
    scale = tl.full((), coldness, REAL)
    positions = block_of(tl.program_id(0), POSITIONS)[:, None]
    exists = positions < logits.positions
    named = tl.full((POSITIONS, LABELS), -1, tl.int64)
    done = tl.full((), 0, tl.int64)
    while done < count:
        named = tl.maximum(named, _labels(ids, positions, exists, count, done, LABELS)[2])
        done += LABELS
    wanted = tl.max(named, 1, keep_dims=True) >= 0

    # Each lane keeps its own maximum, so that the loop has no reduction and one exp per logit.
    tops = tl.full((POSITIONS, CLASSES), LOWEST, REAL)
    sums = tl.full((POSITIONS, CLASSES), 0, REAL)
    done = tl.full((), 0, tl.int64)
    while done < logits.classes:
        classes = multiple(done, CLASSES) + tl.arange(0, CLASSES)[None, :]
        inside = wanted & (classes < multiple(logits.classes, logits.vector))
        values = widened(tl.load(_cells(logits, positions, classes), mask=inside, other=0.0))
        values = tl.where(inside, values, -float("inf"))
        ratio, rises = tl.exp(-tl.abs(values - tops) * scale), values > tops
        sums = tl.where(rises, sums * ratio + 1, sums + ratio)
        tops = tl.where(rises, values, tops)
        done += CLASSES
    largest = tl.max(tops, 1, keep_dims=True)
    log_sum = tl.log(tl.sum(sums * tl.exp((tops - largest) * scale), 1, keep_dims=True))
    tl.store(norms + 2 * positions, tl.where(wanted, largest, 0.0), mask=exists)
    tl.store(norms + 2 * positions + 1, tl.where(wanted, log_sum, 0.0), mask=exists)

    done = tl.full((), 0, tl.int64)
    while done < count:
        places, mask, labels = _labels(ids, positions, exists, count, done, LABELS)
        own = widened(tl.load(_cells(logits, positions, labels), mask=labels >= 0, other=0.0))
        tl.store(
            result + places, tl.where(labels >= 0, (own - largest) * scale - log_sum, 0.0), mask
        )
        done += LABELS


@taped
def log_softmax_take(logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    indices, dtype = labels.indices, accumulator_of(logits.dtype)
    ids = ids_of(Bags(indices, padding=labels.ignore_index), logits.shape[-1])
    result = empty(logits, indices.shape, dtype)
    norms = empty(logits, (*logits.shape[:-1], 2), dtype)
    arguments = ids, 1 / labels.temperature, result, norms, torch.finfo(dtype).min
    _launch_by_position(_log_probabilities, _scores_of(logits), indices.shape[-1], *arguments)
    require_accepted(ids.verdict)
    return result, norms


@triton.jit
def _shares(
    logits: _Scores,
    positions: tl.tensor,
    classes: tl.tensor,
    mask: tl.tensor,
    largest: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """The part of the gradient that comes through the norm."""
    cells = _cells(logits, positions, classes)
    values = widened(tl.load(cells, mask=mask & (factor != 0), other=0.0))
    return tl.where(factor != 0, tl.exp((values - largest) * scale) * factor, 0.0)


@triton.jit
def _fill_gradient(
    logits: _Scores,
    count: tl.tensor,
    ids: Ids,
    coldness: tl.float64,
    upstream: tl.tensor,
    norms: tl.tensor,
    factors: tl.tensor,
    out: _Scores,
    POSITIONS: tl.constexpr,
    CLASSES: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """With one label a position, the whole gradient. With more, all but the labels' own terms."""
    scale = tl.full((), coldness, norms.dtype.element_ty)
    positions = block_of(tl.program_id(0), POSITIONS)[:, None]
    exists = positions < logits.positions
    totals = tl.full((POSITIONS, LABELS), 0, scale.dtype)
    labels = tl.full((POSITIONS, LABELS), -1, tl.int64)
    done = tl.full((), 0, tl.int64)
    while done < count:
        places, _, labels = _labels(ids, positions, exists, count, done, LABELS)
        totals += tl.load(upstream + places, mask=labels >= 0, other=0.0)
        done += LABELS
    total = tl.sum(totals, 1, keep_dims=True) * scale
    largest = tl.load(norms + 2 * positions, mask=exists, other=0.0)
    factor = -total * tl.exp(-tl.load(norms + 2 * positions + 1, mask=exists, other=0.0))
    if factors is not None:
        tl.store(factors + positions, factor, mask=exists)

    done = tl.full((), 0, tl.int64)
    while done < logits.classes:
        classes = multiple(done, CLASSES) + tl.arange(0, CLASSES)[None, :]
        inside = exists & (classes < multiple(logits.classes, logits.vector))
        gradient = _shares(logits, positions, classes, inside, largest, factor, scale)
        if factors is None:
            gradient = tl.where(classes == labels, gradient + total, gradient)
        gradient = rounded(gradient, out.data.dtype.element_ty)
        tl.store(_cells(out, positions, classes), gradient, mask=inside)
        done += CLASSES


@triton.jit
def _fill_labelled(
    logits: _Scores,
    coldness: tl.float64,
    norms: tl.tensor,
    factors: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    out: _Scores,
    BLOCK: tl.constexpr,
) -> None:
    """Computes the elements that labels name anew, with their `sums`, to round them once."""
    scale = tl.full((), coldness, norms.dtype.element_ty)
    numbers = block_of(tl.program_id(0), BLOCK)
    place = tl.load(places + numbers, mask=numbers < count, other=-1)
    mask, positions, classes = place >= 0, place // logits.classes, place % logits.classes
    largest = tl.load(norms + 2 * positions, mask=mask, other=0.0)
    factor = tl.load(factors + positions, mask=mask, other=0.0)
    gradient = _shares(logits, positions, classes, mask, largest, factor, scale)
    gradient += tl.load(sums + numbers, mask=mask, other=0.0) * scale
    tl.store(_cells(out, positions, classes), rounded(gradient, out.data.dtype.element_ty), mask)


@taped
def log_softmax_gradient(
    logits: Tensor, labels: Labels, upstream: Tensor, norms: Tensor, out: Tensor
) -> None:
    # The operator takes these on trust from autograd, but anyone may call it.
    if (norms.shape, norms.dtype) != ((*logits.shape[:-1], 2), accumulator_of(logits.dtype)):
        raise ValueError("log_softmax_take: the norms do not fit the logits.")
    if not norms.device == upstream.device == logits.device:
        raise ValueError(f"log_softmax_take: the gradient and norms must be on {logits.device}.")
    if out.numel() == 0:
        return
    scores, target, count = _scores_of(logits), _scores_of(out), labels.indices.shape[-1]
    # The forward pass has accepted the labels, so there is no verdict to wait for.
    ids = ids_of(Bags(labels.indices, None, 0, "zero", labels.ignore_index), scores.classes)
    upstream, norms = contiguous(upstream.to(norms.dtype)), contiguous(norms)
    factors = empty(norms, [scores.positions], norms.dtype) if count > 1 else None
    coldness = 1 / labels.temperature
    arguments = ids, coldness, upstream, norms, factors, target
    _launch_by_position(_fill_gradient, scores, count, *arguments)
    if factors is not None:
        entries, layout = (
            upstream.numel(),
            merged_layout((scores.positions, count), (scores.classes, 0)),
        )
        singles, targets = Segments(None, 1, entries, entries), Targets(out.numel(), layout)
        own = group_entries(upstream.view(-1, 1), None, ids, singles, targets)
        places = own.rows.shape[0]
        labelled = coldness, norms, factors, own.rows, sums_compact(own), places, target
        launch(_fill_labelled, blocks(places, _BLOCK), scores, *labelled, _BLOCK)
