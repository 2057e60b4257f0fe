"""QuantizedTable: rows of codes that lookups dequantize as they read."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager, register_container
from ..backends import backend_for, backend_on
from ..backends.coding import Coding, codes_of, decode, pack, pairs_by_arithmetic, pairs_of
from ..checks import check_dense, check_is_tensor
from ..indexing import first_marked
from .stored import (
    KEYS,
    NAME,
    checked_rows,
    coding_for,
    header_fields,
    read_fields,
    read_header,
    write_header,
)
from .tensor_like import TensorLike

# Elements handled at a time while a table is built. Temporaries of this size stay in the cache.
_CHUNK = 1 << 17


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK // max(width, 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def empty_packed(rows: int, coding: Coding, device: torch.device) -> Tensor:
    return backend_on(device).empty_table((rows, coding.row_bytes), torch.uint8, device)


def refuse_marked(op: str, name: str, chunk: Tensor, marked: Tensor, first: int, need: str) -> None:
    """Names the first marked element of `chunk`, which starts at row `first` of a tensor."""
    if bool(marked.any()):
        position = first_marked(name, chunk, marked)[1]
        value = chunk[tuple(position)].item()
        position[0] += first
        raise ValueError(f"{op}: {name}{position} is {value}, but must be {need}.")


class QuantizedTable(TensorLike):
    """A table whose values are `(code - zero_point) * scale`, computed in float32.

    Make one with `quantize`, `from_codes` or `from_state_dict`. It goes wherever a table goes, and
    gets no gradient. Other torch functions see the dequantized table.
    """

    __module__ = "torch_lookup_ops"  # Pickles then hold the public name, which never moves.

    def __init__(self, packed: Tensor, shape: torch.Size, coding: Coding) -> None:
        self.packed, self.shape, self.coding = packed, shape, coding

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor | float,
        zero_point: Tensor | float = 0,
        *,
        bits: int = 8,
        group_size: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedTable":
        """Packs codes that were chosen elsewhere.

        Args:
            codes: One int8 or uint8 code per element. With 4 bits, -8 to 7 or 0 to 15.
            scale: A number or [1] for the whole table, [rows], or [rows, groups].
            zero_point: Likewise. It may be fractional, and outside the range of the codes.
            bits: 8 or 4.
            group_size: The elements of a flattened row that share a scale and zero point. The
                last group may be shorter.
            dtype: The dtype of what is looked up.
        """
        op = "from_codes"
        check_is_tensor(op, codes=codes)
        check_dense(op, "codes", codes)
        if codes.dtype not in (torch.int8, torch.uint8):
            raise TypeError(f"{op}: codes must be int8 or uint8, but are {codes.dtype}.")
        coding = coding_for(op, codes.shape, bits, group_size, codes.dtype == torch.int8, dtype)
        scale = _per_group("scale", scale, codes, coding)
        zero_point = _per_group("zero_point", zero_point, codes, coding)
        packed = empty_packed(len(codes), coding, codes.device)
        need = f"from {-coding.bias} to {2**bits - 1 - coding.bias} with bits={bits}"
        for rows in () if codes.is_meta else row_chunks(len(codes), coding.width):
            chunk = codes[rows]
            stored = chunk.view(torch.uint8) + coding.bias  # Wraps around, as intended.
            refuse_marked(op, "codes", chunk, stored > 2**bits - 1, rows.start, need)
            stored = stored.reshape(len(chunk), coding.width)
            packed[rows] = pack(stored, scale[rows], zero_point[rows], coding)
        return cls(packed, codes.shape, coding)

    def to_codes(self) -> tuple[Tensor, Tensor, Tensor]:
        """What from_codes takes: the codes, and scales and zero points of shape [rows, groups]."""
        dtype = torch.int8 if self.coding.signed else torch.uint8
        codes = self.packed.new_empty((len(self), self.coding.width), dtype=dtype)
        for rows in row_chunks(*codes.shape):
            codes[rows] = codes_of(self.packed[rows], self.coding)
        pairs = pairs_of(self.packed, self.coding)
        return codes.view(self.shape), pairs[:, 0::2].contiguous(), pairs[:, 1::2].contiguous()

    def state_dict(self) -> dict[str, Tensor]:
        """The stored form, as plain tensors for torch.save or safetensors."""
        return {"header": write_header(self.shape, self.coding), "packed": self.packed}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "QuantizedTable":
        """Opens the stored form without copying or reading its rows."""
        if missing := [prefix + key for key in KEYS if prefix + key not in state]:
            raise ValueError(f"{NAME}: the stored table lacks {' and '.join(map(repr, missing))}.")
        shape, coding = read_header(state[prefix + "header"])
        return cls(checked_rows(state[prefix + "packed"], shape, coding), shape, coding)

    def __getstate__(self) -> dict[str, Any]:
        """The header is a list here: while torch.load unpickles, a tensor may have no data."""
        return {"header": header_fields(self.shape, self.coding), "packed": self.packed}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.shape, self.coding = read_fields(state["header"])
        self.packed = checked_rows(state["packed"], self.shape, self.coding)

    def dequantize(self) -> Tensor:
        """The whole table as an ordinary tensor."""
        packed, coding = self.packed, self.coding
        if is_eager(packed, packed):
            ids = torch.arange(len(self), device=packed.device)
            values = backend_for(packed).quantized_lookup(packed, coding, ids, 0, "zero")
        else:
            values = decode(packed, pairs_by_arithmetic(packed, coding), coding)
        return values.view(self.shape).to(coding.dtype)

    def _rows(self, index: Any) -> Tensor:
        named, row_shape = self.packed[index], self.shape[1:]
        packed = named.reshape(-1, self.coding.row_bytes).contiguous()
        rows = QuantizedTable(packed, torch.Size([packed.shape[0], *row_shape]), self.coding)
        return rows.dequantize().view(named.shape[:-1] + row_shape)

    def to(self, *args: Any, **kwargs: Any) -> "QuantizedTable":
        """Takes the arguments of Tensor.to. A dtype is that of what is looked up."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        signed = self.coding.signed
        coding = coding_for("to", self.shape, self.bits, self.group_size, signed, like.dtype)
        packed = self.packed.to(like.device, copy=kwargs.get("copy", False))
        return QuantizedTable(packed, self.shape, coding)

    def cpu(self) -> "QuantizedTable":
        return self.to("cpu")

    def cuda(self, device: Any = None) -> "QuantizedTable":
        return QuantizedTable(self.packed.cuda(device), self.shape, self.coding)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        return self.packed.new_empty(0, dtype=self.dtype).new_zeros(*size, **options)

    @property
    def dtype(self) -> torch.dtype:
        return self.coding.dtype

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def is_cuda(self) -> bool:
        return self.packed.is_cuda

    @property
    def is_meta(self) -> bool:
        return self.packed.is_meta

    @property
    def bits(self) -> int:
        return self.coding.bits

    @property
    def group_size(self) -> int | None:
        return self.coding.group_size if self.coding.groups > 1 else None

    @property
    def nbytes(self) -> int:
        return self.packed.numel()

    def __repr__(self) -> str:
        return (
            f"QuantizedTable(shape={list(self.shape)}, bits={self.bits}, "
            f"group_size={self.group_size}, dtype={self.dtype}, device='{self.device}')"
        )


def _per_group(name: str, given: Any, codes: Tensor, coding: Coding) -> Tensor:
    """A scale or zero point as float32 [rows, groups]."""
    rows, op = len(codes), "from_codes"
    value = torch.tensor(float(given), dtype=torch.float32) if isinstance(given, Real) else given
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(f"{op}: {name} must be a real number or tensor, but is {given!r}.")
    value = value.detach().to(codes.device, torch.float32)
    if tuple(value.shape) not in ((), (1,), (rows,), (rows, 1), (rows, coding.groups)):
        groups = f"[{rows}, {coding.groups}] with group_size={coding.group_size}"
        raise ValueError(
            f"{op}: {name} has shape {list(value.shape)}, but needs [1], [{rows}] or "
            f"{groups if coding.groups > 1 else 'a group_size that makes several groups'}."
        )
    value = torch.atleast_1d(value)
    if not value.is_meta:
        refuse_marked(op, name, value, ~value.isfinite(), 0, "finite in float32")
    return (value if value.dim() == 2 else value.unsqueeze(1)).expand(rows, coding.groups)


register_container(
    QuantizedTable,
    lambda table: ([table.packed], header_fields(table.shape, table.coding)),
    lambda tensors, fields: QuantizedTable(tensors[0], *read_fields(fields)),
    "packed",
)
torch.serialization.add_safe_globals([QuantizedTable])
