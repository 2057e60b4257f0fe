"""quantize: chooses codes, scales and zero points for a table of floats."""

import torch
from torch import Tensor

from ..backends.coding import Coding, pack
from ..checks import check_dense, check_floats, check_is_tensor
from ..shards import is_dtensor
from .stored import coding_for
from .table import QuantizedTable, empty_packed, refuse_marked, row_chunks

_NAME = "quantize"
# How many steps inside a group's extremes its first and last codes may lie. Up to a half, the
# steps get finer while no value is more than half a step away. Each group takes its best.
_INSETS = (0.0, 0.25, 0.5)
_FLOAT32 = torch.finfo(torch.float32)


@torch.no_grad()
def quantize(table: Tensor, bits: int = 8, group_size: int | None = None) -> QuantizedTable:
    """Quantizes a table a few rows at a time, with a scale and zero point per row or group.

    Args:
        table: A float32, float64, float16 or bfloat16 tensor of finite values.
        bits: 8 or 4.
        group_size: The elements of a flattened row that share a scale and zero point; by default
            all. The last group may be shorter.
    """
    check_is_tensor(_NAME, table=table)
    if is_dtensor(table):
        raise TypeError(f"{_NAME}: table is a DTensor. Pass its to_local() or its full_tensor().")
    check_dense(_NAME, "table", table)
    check_floats(_NAME, "table", table)
    coding = coding_for(_NAME, table.shape, bits, group_size, False, table.dtype)
    packed = empty_packed(len(table), coding, table.device)
    if coding.width == 0:
        packed.zero_()
    elif not table.is_meta:
        for rows in row_chunks(len(table), coding.width):
            chunk = table[rows].cpu() if table.is_mps else table[rows]  # MPS has no float64.
            packed[rows] = _quantize_rows(chunk, rows.start, coding)
    return QuantizedTable(packed, table.shape, coding)


def _quantize_rows(chunk: Tensor, first_row: int, coding: Coding) -> Tensor:
    values = chunk.reshape(len(chunk), coding.width).float()
    if short := coding.groups * coding.group_size - coding.width:
        values = torch.cat([values, values[:, -1:].expand(-1, short)], 1)
    values = values.reshape(len(chunk), coding.groups, coding.group_size)
    low, high = values.amin(2, keepdim=True), values.amax(2, keepdim=True)
    size = torch.maximum(low.abs(), high.abs())
    if not bool(size.isfinite().all()):
        refuse_marked(
            _NAME, "table", chunk, ~chunk.float().isfinite(), first_row, "a finite float32"
        )

    # No step need be finer than float32 is here. With that step, a power of two, constant rows
    # and narrow rows far from zero are stored exactly.
    nearest_zero = torch.minimum(low.abs(), high.abs())
    finest = (nearest_zero - nearest_zero.nextafter(torch.zeros_like(low))).clamp(min=_FLOAT32.tiny)
    finest = finest.masked_fill(size == 0, 1)
    insets = values.new_tensor(_INSETS, dtype=torch.float64).view(-1, 1, 1, 1)
    top, wide, low = 2**coding.bits - 1, values.double(), low.double()
    scales = ((high - low) / (top + 2 * insets)).float().maximum(finest)
    zero_points = (-low / scales - insets).float()

    def codes_for(scale: Tensor, zero_point: Tensor) -> Tensor:
        return (wide / scale.double()).add_(zero_point.double()).round_().clamp_(0, top).float()

    def error_of(scale: Tensor, zero_point: Tensor) -> Tensor:
        restored = codes_for(scale, zero_point).sub_(zero_point).mul_(scale).to(coding.dtype)
        return torch.linalg.vector_norm((restored - values).div_(scales[0]), dim=2, keepdim=True)

    errors = torch.stack(list(map(error_of, scales, zero_points)))
    best = errors.min(0, keepdim=True).indices
    scale, zero_point = scales.gather(0, best)[0], zero_points.gather(0, best)[0]
    codes = codes_for(scale, zero_point).to(torch.uint8).flatten(1)[:, : coding.width]
    return pack(codes, scale.squeeze(2), zero_point.squeeze(2), coding)
