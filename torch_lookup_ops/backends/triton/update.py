"""The optimizer rules of types.Update, applied to each group's sum as soon as it is known."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import portable
from ..types import RowSums, Rule, Update
from .launch import blocks, contiguous, is_capturing, launch
from .layouts import block_of, tile_of
from .numbers import divided, float_of, rounded_at_random, square_root
from .pooling import Terms, Tile, sum_segments
from .row_sums import groups_of, terms_of
from .tables import Table, cells_of, read_rows, table_of, write_rows
from .tape import Varying, taped

_WIDEST_ROW_IN_REGISTERS = 1024


class _Settings(NamedTuple):
    """The numbers of an Update, in the accumulator dtype."""

    sign: Any
    lr: Any
    weight_decay: Any
    shrink: Any
    eps: Any
    beta1: Any
    beta2: Any
    gain: Any
    square_gain: Any
    correction: Any
    seed: Any


class _Form(NamedTuple):
    """The parts of an Update that are compiled into the kernel."""

    rule: str
    decays: bool
    nesterov: bool


@triton.jit
def _chances(seed: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Uniform in [0, 1), from the seed, the row and the column alone."""
    bits = tl.randint(seed, rows) + columns.to(tl.uint32) * 0x9E3779B1
    bits = (bits ^ bits >> 15) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return (bits >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _write_weights(
    table: Table, rows: tl.tensor, columns: tl.tensor, weights: tl.tensor, seed: tl.tensor
) -> None:
    cells, mask = cells_of(table, rows, columns)
    if table.data.dtype.element_ty == weights.dtype:
        tl.store(cells, weights, mask=mask)
    else:
        chances = _chances(seed, rows, columns)
        tl.store(cells, rounded_at_random(weights, table.data.dtype.element_ty, chances), mask=mask)


@triton.jit
def _gradient(
    terms: Terms,
    begin: tl.tensor,
    end: tl.tensor,
    table: Table,
    rows: tl.tensor,
    columns: tl.tensor,
    settings: _Settings,
    DECAYS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile of the gradient, and of the weights. Callers read their state before this."""
    weights = read_rows(table, rows, columns[None, :])
    sums, _ = sum_segments(terms, begin, end, columns, ENTRIES)
    # Several warps may read the same weight or state, and one of them overwrites it.
    tl.debug_barrier()
    gradient = settings.sign * sums.to(weights.dtype)
    if DECAYS:
        gradient += settings.weight_decay * weights
    return gradient, weights


@triton.jit
def _update_elements(
    terms: Terms,
    targets: tl.tensor,
    table: Table,
    first_state: Table,
    second_state: Table,
    third_state: Table,
    settings: _Settings,
    RULE: tl.constexpr,
    DECAYS: tl.constexpr,
    NESTEROV: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    groups, numbers = tile_of(table.width, SEGMENTS, COLUMNS)
    rows, begin, end = groups_of(terms, targets, groups)
    rows, columns = rows[:, None], numbers[None, :]
    if first_state is not None:
        first = read_rows(first_state, rows, columns)
    if second_state is not None:
        squares = read_rows(second_state, rows, columns)
    if third_state is not None:
        largest = read_rows(third_state, rows, columns)
    step, weights = _gradient(terms, begin, end, table, rows, numbers, settings, DECAYS, ENTRIES)

    if RULE == "ADAMW":
        first = settings.beta1 * first + settings.gain * step
        squares = settings.beta2 * squares + settings.square_gain * step * step
        write_rows(second_state, rows, columns, squares)
        if third_state is not None:
            squares = tl.maximum(squares, largest, propagate_nan=tl.PropagateNan.ALL)
            write_rows(third_state, rows, columns, squares)
        step = divided(first, square_root(squares) * settings.correction + settings.eps)
        weights *= settings.shrink
    elif RULE == "ADAGRAD":
        first += step * step
        step = divided(step, square_root(first) + settings.eps)
    elif first_state is not None:
        first = settings.beta1 * first + settings.gain * step
        step = step + settings.beta1 * first if NESTEROV else first
    if first_state is not None:
        write_rows(first_state, rows, columns, first)
    _write_weights(table, rows, columns, weights - settings.lr * step, settings.seed)


@triton.jit
def _update_rowwise(
    terms: Terms,
    targets: tl.tensor,
    table: Table,
    state: Table,
    settings: _Settings,
    DECAYS: tl.constexpr,
    WIDE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns whole rows. If they are WIDE, it sums their gradient twice."""
    rows, begin, end = groups_of(terms, targets, block_of(tl.program_id(0), SEGMENTS))
    rows, only_column = rows[:, None], tl.full((1, 1), 0, tl.int64)
    squares = read_rows(state, rows, only_column)
    leading = tl.arange(0, COLUMNS).to(tl.int64)
    step, weights = _gradient(terms, begin, end, table, rows, leading, settings, DECAYS, ENTRIES)
    added = step * step
    if WIDE:
        done = tl.full((), COLUMNS, tl.int64)
        while done < table.width:
            columns = done + leading
            more, _ = _gradient(terms, begin, end, table, rows, columns, settings, DECAYS, ENTRIES)
            added += more * more
            done += COLUMNS
    squares += divided(tl.sum(added, 1, keep_dims=True), table.width)
    write_rows(state, rows, only_column, squares)
    rate = divided(settings.lr, square_root(squares) + settings.eps)
    _write_weights(table, rows, leading[None, :], weights - rate * step, settings.seed)
    if WIDE:
        done = tl.full((), COLUMNS, tl.int64)
        while done < table.width:
            columns = done + leading
            more, old = _gradient(
                terms, begin, end, table, rows, columns, settings, DECAYS, ENTRIES
            )
            _write_weights(table, rows, columns[None, :], old - rate * more, settings.seed)
            done += COLUMNS


# Without their annotations, Python floats would reach the kernel as float32.
@triton.jit(do_not_specialize=["seed"])
def _update_groups(
    sign: tl.float64,
    lr: tl.float64,
    weight_decay: tl.float64,
    eps: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    gain: tl.float64,
    correction: tl.float64,
    seed: tl.int64,
    terms: Terms,
    targets: tl.tensor,
    table: Table,
    first_state: Table,
    second_state: Table,
    third_state: Table,
    scheduled: tl.tensor,
    replays: tl.tensor,
    RULE: tl.constexpr,
    DECAYS: tl.constexpr,
    NESTEROV: tl.constexpr,
    WIDE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if scheduled is not None:
        lr, weight_decay = tl.load(scheduled), tl.load(scheduled + 1)
        correction = tl.load(scheduled + 2)
    seed = seed.to(tl.int64)
    if replays is not None:
        seed += tl.load(replays)
    REAL: tl.constexpr = float_of(table.precision)
    settings = _Settings(
        tl.full((), sign, REAL),
        tl.full((), lr, REAL),
        tl.full((), weight_decay, REAL),
        tl.full((), 1 - weight_decay, REAL),
        tl.full((), eps, REAL),
        tl.full((), beta1, REAL),
        tl.full((), beta2, REAL),
        tl.full((), gain, REAL),
        tl.full((), 1 - beta2, REAL),
        tl.full((), correction, REAL),
        seed,
    )
    if RULE == "ROWWISE_ADAGRAD":
        _update_rowwise(
            terms, targets, table, first_state, settings, DECAYS, WIDE, SEGMENTS, ENTRIES, COLUMNS
        )
    else:
        _update_elements(
            terms,
            targets,
            table,
            first_state,
            second_state,
            third_state,
            settings,
            RULE,
            DECAYS,
            NESTEROV,
            SEGMENTS,
            ENTRIES,
            COLUMNS,
        )


@functools.cache
def _counters(device: torch.device) -> tuple[Tensor, ...]:
    """Made by the warm-up step, outside any graph."""
    with torch.inference_mode(False):
        return tuple(torch.zeros((), dtype=torch.int64, device=device) for _ in range(2))


def _replays(table: Tensor) -> Tensor | None:
    """A CUDA graph replays its seed, so a counter on the device has to vary the rounding.

    Eager steps pass a zero in its place, so that they compile the kernel that a capture needs.
    """
    if table.element_size() > 2:
        return None
    zero, counter = _counters(table.device)
    return counter.add_(1) if is_capturing(table.device) else zero


def _split_schedule(update: Update, device: torch.device) -> tuple[Update, Tensor | None]:
    """Moves the settings that change from step to step into one tensor, if any is a tensor."""
    values = (update.lr, update.weight_decay, update.correction)
    if not any(isinstance(value, Tensor) for value in values):
        return update, None
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    scheduled = torch.cat([zero + (x.reshape(()) if isinstance(x, Tensor) else x) for x in values])
    return update._replace(lr=0.0, weight_decay=0.0, correction=0.0), scheduled


def _tile_for(width: int, length: int, rowwise: bool) -> Tile:
    tile = Tile.of(width, length, _WIDEST_ROW_IN_REGISTERS) if rowwise else Tile.of(width, length)
    # A whole tile of weights and of each state would not fit the registers.
    return tile._replace(segments=tile.segments // 2) if tile.entries == 1 else tile


@taped
def _update_matrix(
    matrices: Sequence[Tensor], sums: RowSums, numbers: Varying, form: _Form, *on_device: Any
) -> None:
    weights, *states = map(table_of, matrices)
    terms, length = terms_of(sums, table_of(sums.values))
    count, width = sums.rows.shape[0], weights.width
    rowwise = form.rule == Rule.ROWWISE_ADAGRAD.name
    tile = _tile_for(width, length, rowwise)
    launch(
        _update_groups,
        blocks(count, tile.segments) if rowwise else tile.programs(count, width),
        *(terms, contiguous(sums.rows), weights, *[*states, None, None, None][:3]),
        *(*on_device, *form, rowwise and width > tile.columns),
        varying=numbers,
        **tile.options,
    )


def sums_update(sums: RowSums, table: Tensor, states: Sequence[Tensor], update: Update) -> None:
    if table.dim() != 2 and not all(tensor.is_contiguous() for tensor in (table, *states)):
        return portable.update_copied_rows(sums.trimmed(), table, states, update, sums_update)
    if table.numel() == 0:
        return
    matrices = [x if x.dim() == 2 else x.view(table.shape[0], -1) for x in (table, *states)]
    fixed, scheduled = _split_schedule(update, table.device)
    numbers = Varying([-1.0 if update.maximize else 1.0, *map(float, fixed[1:8]), update.seed])
    decays = update.rule != Rule.ADAMW and update.weight_decay != 0
    form = _Form(update.rule.name, decays, bool(update.nesterov))
    _update_matrix(matrices, sums, numbers, form, scheduled, _replays(table))
