"""The stored form of a quantized table: a header and the packed rows. See docs/deploying.md."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends.coding import MAX_WIDTH, Coding

NAME = "QuantizedTable"
VERSION = 1
KEYS = ("header", "packed")
# A header names its dtype by its place here, so the order is part of the stored form.
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_FIXED_FIELDS = 6


def coding_for(
    op: str, shape: Any, bits: Any, group_size: Any, signed: bool, dtype: torch.dtype
) -> Coding:
    """Checks the options that describe a table."""
    if len(shape) == 0 or min(shape) < 0 or math.prod(shape[1:]) > MAX_WIDTH:
        raise ValueError(
            f"{op}: the table has shape {list(shape)}, but needs at least one axis, and rows of "
            f"at most {MAX_WIDTH} elements."
        )
    if type(bits) is not int or bits not in (8, 4):
        raise ValueError(f"{op}: bits is {bits!r}, but must be 8 or 4.")
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ValueError(f"{op}: group_size is {group_size!r}, but must be a positive int or None.")
    if dtype not in DTYPES:
        raise TypeError(
            f"{op}: dtype is {dtype}, but must be float32, float64, float16 or bfloat16."
        )
    width = math.prod(shape[1:])
    return Coding(width, bits, max(min(group_size or width, width), 1), signed, dtype)


def header_fields(shape: torch.Size, coding: Coding) -> list[int]:
    dtype = DTYPES.index(coding.dtype)
    return [VERSION, coding.bits, int(coding.signed), coding.group_size, dtype, len(shape), *shape]


def write_header(shape: torch.Size, coding: Coding) -> Tensor:
    return torch.tensor(header_fields(shape, coding), dtype=torch.int64, device="cpu")


def read_header(header: Any) -> tuple[torch.Size, Coding]:
    if not isinstance(header, Tensor) or header.dtype != torch.int64 or header.dim() != 1:
        raise ValueError(f"{NAME}: the stored header must be an int64 tensor with one axis.")
    return read_fields(header.tolist())


def read_fields(fields: list[int]) -> tuple[torch.Size, Coding]:
    if fields and fields[0] > VERSION:
        raise ValueError(
            f"{NAME}: the stored table has format version {fields[0]}, but this release reads up "
            f"to version {VERSION}. Upgrade torch_lookup_ops."
        )
    if len(fields) <= _FIXED_FIELDS or len(fields) != _FIXED_FIELDS + fields[_FIXED_FIELDS - 1]:
        raise ValueError(f"{NAME}: the stored header {fields} is truncated or damaged.")
    version, bits, signed, group_size, dtype, _, *shape = fields
    if version < 1 or signed not in (0, 1) or dtype not in range(len(DTYPES)):
        raise ValueError(f"{NAME}: the stored header {fields} is damaged.")
    coding = coding_for(f"{NAME}'s header", shape, bits, group_size, bool(signed), DTYPES[dtype])
    return torch.Size(shape), coding


def checked_rows(packed: Any, shape: torch.Size, coding: Coding) -> Tensor:
    """Reads none of the rows, which may be mapped from a large file."""
    if not isinstance(packed, Tensor) or packed.dtype != torch.uint8:
        raise ValueError(f"{NAME}: the stored rows must be a uint8 tensor.")
    if packed.shape != (shape[0], coding.row_bytes):
        raise ValueError(
            f"{NAME}: the stored rows have shape {list(packed.shape)}, but the header describes "
            f"{[shape[0], coding.row_bytes]}. The table is truncated or damaged."
        )
    return packed.contiguous()
