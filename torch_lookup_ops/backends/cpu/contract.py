"""Steps of an einsum: on our kernels, but for large matrix products and other dtypes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import onednn_linear
from ...checks import FLOAT_DTYPES
from ...contraction.parse import distinct
from ...contraction.plan import MatrixSizes, matrix_axes, matrix_sizes
from ..portable import contract as portable
from ..types import Engine
from .calls import INSTRUCTION_SET, native

__all__ = ["contraction"]

_KERNELS = {count: native(f"contract{count}") for count in (1, 2, 3)}
_FEWEST_TERMS_FOR_LIBRARY = 1 << 22
_PIECE = 1 << 14
_HAS_WIDE_VECTORS = INSTRUCTION_SET in ("avx512", "avx2")
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# MKL, which is torch's BLAS on x86, reaches half the speed of AMD's processors with AVX-512.
_IS_WIDE_AMD = "AMD" in _PROCESSOR.get("cpu_name", "") and INSTRUCTION_SET == "avx512"
_BLAS_IS_SLOW = torch.backends.mkl.is_available() and _IS_WIDE_AMD
_HALF_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}


def contraction(
    inputs: Sequence[str], output: str, sizes: Mapping[str, int], dtype: torch.dtype
) -> Engine:
    matrices = matrix_sizes(inputs, output, sizes)
    if dtype == torch.complex64 and matrices and matrices.depth > 4 * _PIECE:
        return portable.on_library("torch", _product_in_pieces, inputs, output, dtype)
    if dtype not in FLOAT_DTYPES:
        return portable.contraction(inputs, output, sizes, dtype)
    if matrices and math.prod(matrices) >= _FEWEST_TERMS_FOR_LIBRARY:
        is_plain = bool(output) and _is_row_major(inputs, output)
        if _torch_is_faster(matrices, is_plain, dtype):
            return portable.on_library("torch", _torch_product, inputs, output, dtype)
        if is_plain and _onednn_is_faster(matrices, dtype):
            return portable.on_library("oneDNN", _onednn_product, inputs, output, dtype)
    kept = distinct(output)
    if kept == output or set(kept) == set("".join(inputs)):
        return Engine("kernel", _kernel(inputs, output))
    add_up, place = _kernel(inputs, kept), _kernel([kept], output)
    return Engine("kernel", lambda *operands: place(add_up(*operands)))


def _kernel(inputs: Sequence[str], output: str) -> Callable[..., Tensor]:
    labels = "".join(inputs) + output
    return functools.partial(_KERNELS[len(inputs)], list(map(labels.index, labels)))


def _torch_is_faster(matrices: MatrixSizes, is_plain: bool, dtype: torch.dtype) -> bool:
    """Whether torch's speed on these matrices makes up for the copies that it may need."""
    shortest = min(matrices[1:])
    if dtype in _HALF_INSTRUCTIONS:
        # Where the processor multiplies half types itself, torch does so through oneDNN.
        is_native = _HAS_ONEDNN and any(map(_PROCESSOR.get, _HALF_INSTRUCTIONS[dtype]))
        return is_native and shortest >= (16 if is_plain else 32 if matrices.batch == 1 else 128)
    if not _HAS_WIDE_VECTORS:
        return shortest >= 32
    return shortest >= 256 and not _BLAS_IS_SLOW


def _onednn_is_faster(matrices: MatrixSizes, dtype: torch.dtype) -> bool:
    return (
        _HAS_ONEDNN and dtype == torch.float32 and matrices.batch == 1 and min(matrices[1:]) >= 512
    )


def _is_row_major(inputs: Sequence[str], output: str) -> bool:
    """Whether contiguous operands are matrices as they lie, and the left one is not transposed."""
    left, right = inputs if output[-1] in inputs[1] else inputs[::-1]
    batch, rows, columns = matrix_axes(left, right, output)
    depth = "".join(label for label in left if label not in output)
    rights = batch + depth + columns, batch + columns + depth
    return (left, output) == (batch + rows + depth, batch + rows + columns) and right in rights


def _torch_product(left: Tensor, right: Tensor) -> Tensor:
    # bmm is several times slower on a lone transposed matrix whose batch axis has an odd stride.
    return torch.mm(left[0], right[0]) if len(left) == 1 else torch.bmm(left, right)


def _product_in_pieces(left: Tensor, right: Tensor) -> Tensor:
    """BLAS may add the terms one by one, which is off by a percent after millions of them."""
    total = left.new_zeros((*left.shape[:2], right.shape[2]), dtype=torch.complex128)
    for pieces in zip(left.split(_PIECE, 2), right.split(_PIECE, 1), strict=True):
        total += torch.bmm(*pieces)
    return total.to(left.dtype)


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if not torch.backends.mkldnn.enabled:
        return _torch_product(left, right)
    weight = right[0].mT
    return onednn_linear(left, weight if right.is_contiguous() else weight.contiguous())
