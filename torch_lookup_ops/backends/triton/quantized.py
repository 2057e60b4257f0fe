"""Lookups and bags of quantized rows. The bag kernels are those of float tables."""

import triton
import triton.language as tl
from torch import Tensor

from ..coding import Coding
from ..types import Bags
from .bags import bag_terms, dot_terms, max_terms, sum_terms
from .launch import blocks, launch, power_of_two
from .layouts import tile_of
from .pooling import Terms
from .resolve import require_accepted, rows_of
from .tables import Table, codes_of, read_rows, table_of, write_rows

# Sixteen values for each of a program's 128 threads. Not tuned on a GPU.
_TILE_ELEMENTS = 2048
_TILE_COLUMNS = 256


@triton.jit
def _decode_rows(terms: Terms, result: Table, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    entries, columns = tile_of(result.width, ROWS, COLUMNS)
    exists = entries < terms.segments.entries
    values = read_rows(terms.table, rows_of(terms.ids, entries, exists)[:, None], columns[None, :])
    write_rows(result, tl.where(exists, entries, -1)[:, None], columns[None, :], values)


def quantized_lookup(
    packed: Tensor, coding: Coding, ids: Tensor, row_offset: int, out_of_range: str
) -> Tensor:
    singles = Bags(ids.unsqueeze(-1), None, row_offset, out_of_range)
    terms, count = bag_terms(codes_of(packed, coding), None, singles), ids.numel()
    result = packed.new_empty((*ids.shape, coding.width), dtype=coding.dtype)
    columns = power_of_two(coding.width, _TILE_COLUMNS)
    rows, matrix = _TILE_ELEMENTS // columns, table_of(result.view(count, coding.width))
    programs = blocks(count, rows) * blocks(coding.width, columns)
    launch(_decode_rows, programs, packed.device, terms, matrix, rows, columns)
    require_accepted(terms.ids)
    return result


def quantized_sum(
    packed: Tensor, coding: Coding, weights: Tensor | None, mean: bool, bags: Bags
) -> Tensor:
    return sum_terms(bag_terms(codes_of(packed, coding), weights, bags), mean, coding.dtype)


def quantized_max(
    packed: Tensor, coding: Coding, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    return max_terms(bag_terms(codes_of(packed, coding), weights, bags), with_winners, coding.dtype)


def quantized_dots(packed: Tensor, coding: Coding, vectors: Tensor, bags: Bags) -> Tensor:
    return dot_terms(bag_terms(codes_of(packed, coding), None, bags), vectors)
