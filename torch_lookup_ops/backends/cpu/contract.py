"""Steps of an einsum: on our kernels, but for large matrix products and other dtypes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import onednn_linear
from ...checks import FLOAT_DTYPES
from ...contraction.parse import distinct
from ...contraction.plan import MatrixSizes, matrix_sizes
from ..portable import contract as portable
from ..types import Engine
from .calls import INSTRUCTION_SET, native

__all__ = ["contraction"]

_KERNELS = {count: native(f"contract{count}") for count in (1, 2, 3)}
_HAS_WIDE_VECTORS = INSTRUCTION_SET in ("avx512", "avx2")
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# MKL, which is torch's BLAS on x86, reaches half the speed of AMD's processors.
_BLAS_IS_SLOW = torch.backends.mkl.is_available() and "AMD" in _PROCESSOR.get("cpu_name", "")
_HALF_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}


def contraction(
    inputs: Sequence[str], output: str, sizes: Mapping[str, int], dtype: torch.dtype
) -> Engine:
    if dtype not in FLOAT_DTYPES:
        return portable.contraction(inputs, output, sizes, dtype)
    if (matrices := matrix_sizes(inputs, output, sizes)) and (library := _library(matrices, dtype)):
        return portable.on_library(*library, inputs, output, dtype)
    kept = distinct(output)
    if kept == output or set(kept) == set("".join(inputs)):
        return Engine("kernel", _kernel(inputs, output))
    add_up, place = _kernel(inputs, kept), _kernel([kept], output)
    return Engine("kernel", lambda *operands: place(add_up(*operands)))


def _kernel(inputs: Sequence[str], output: str) -> Callable[..., Tensor]:
    labels = "".join(inputs) + output
    return functools.partial(_KERNELS[len(inputs)], list(map(labels.index, labels)))


def _library(
    matrices: MatrixSizes, dtype: torch.dtype
) -> tuple[str, Callable[[Tensor, Tensor], Tensor]] | None:
    """The library whose speed on these matrices makes up for the copies that it may need."""
    shortest = min(matrices[1:])
    if dtype in _HALF_INSTRUCTIONS:
        # Where the processor multiplies half types itself, torch does so through oneDNN.
        is_native = _HAS_ONEDNN and any(map(_PROCESSOR.get, _HALF_INSTRUCTIONS[dtype]))
        return ("torch", torch.bmm) if is_native and shortest >= 128 else None
    if not _HAS_WIDE_VECTORS:
        return ("torch", torch.bmm) if shortest >= 32 else None
    if not _BLAS_IS_SLOW:
        return ("torch", torch.bmm) if shortest >= 256 else None
    if dtype == torch.float32 and matrices.batch == 1 and shortest >= 512 and _HAS_ONEDNN:
        return "oneDNN", _onednn_product
    return None


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    weight = right[0].mT
    return onednn_linear(left, weight if right.is_contiguous() else weight.contiguous())
