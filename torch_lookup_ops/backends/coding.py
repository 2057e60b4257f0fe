"""How a quantized table's rows lie in memory, and plain torch that writes and reads them.

A table is a uint8 matrix. Each row holds its codes, zero bytes up to a multiple of four, and then
a float32 scale and zero point for each group. Of two 4-bit codes in a byte, the low one is first.
csrc/kernels/code_reader.h reads the same rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_WIDTH = 2**29 - 1


class Coding(NamedTuple):
    """Element c of a row is ((stored[c] - bias) - zero_point[g]) * scale[g], in float32."""

    width: int
    bits: int
    group_size: int  # g is c // group_size. A table without groups has max(width, 1) here.
    signed: bool
    dtype: torch.dtype  # Of the results.

    @property
    def bias(self) -> int:
        """What was added to the codes to store them unsigned."""
        return 2 ** (self.bits - 1) if self.signed else 0

    @property
    def groups(self) -> int:
        return max(-(-self.width // self.group_size), 1)

    @property
    def code_bytes(self) -> int:
        return (self.width * self.bits + 31) // 32 * 4

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + 8 * self.groups


def pack(stored: Tensor, scale: Tensor, zero_point: Tensor, coding: Coding) -> Tensor:
    """Rows made of uint8 codes [rows, width] and float32 [rows, groups] scales and zero points."""
    stored = pad(stored, (0, coding.code_bytes * 8 // coding.bits - coding.width))
    if coding.bits == 4:
        stored = stored[:, 0::2] | stored[:, 1::2] << 4
    pairs = torch.stack([scale, zero_point], 2).flatten(1)
    return torch.cat([stored, pairs.view(torch.uint8)], 1)


def pairs_of(packed: Tensor, coding: Coding) -> Tensor:
    """The scale and zero point of each group in turn, as float32 [rows, 2 * groups]."""
    tail = packed[:, coding.code_bytes :].clone(memory_format=torch.contiguous_format)
    return tail.view(torch.float32)


def pairs_by_arithmetic(packed: Tensor, coding: Coding) -> Tensor:
    """pairs_of for exported graphs: ONNX cannot view bytes as floats. Every step is exact."""
    tail = packed[:, coding.code_bytes :].float()
    low, middle, high, top = (tail[:, at::4] for at in range(4))
    negative, odd = (top / 128).floor(), (high / 128).floor()
    exponent = (top - 128 * negative) * 2 + odd
    fraction = (((high - 128 * odd) * 256 + middle) * 256 + low) / 2**23
    power = torch.pow(2.0, exponent.clamp(min=1).double() - 127).float()
    return (1 - 2 * negative) * (exponent.clamp(max=1) + fraction) * power


def codes_of(packed: Tensor, coding: Coding) -> Tensor:
    """The codes as float32 [rows, width]."""
    stored = packed[:, : coding.code_bytes].float()
    if coding.bits == 4:
        high = (stored / 16).floor()
        stored = torch.stack([stored - 16 * high, high], 2).flatten(1)
    stored = stored[:, : coding.width]
    return stored - coding.bias if coding.signed else stored


def decode(packed: Tensor, pairs: Tensor, coding: Coding) -> Tensor:
    """The float32 values of rows whose `pairs_of` are given."""
    if coding.groups == 1:
        scale, zero_point = pairs[:, :1], pairs[:, 1:]
    else:
        first = torch.arange(coding.width, device=packed.device) // coding.group_size * 2
        scale, zero_point = pairs.index_select(1, first), pairs.index_select(1, first + 1)
    return (codes_of(packed, coding) - zero_point) * scale
