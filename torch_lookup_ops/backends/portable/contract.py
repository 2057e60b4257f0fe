"""Steps of an einsum, on torch's matrix products."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..._compat import without_autocast
from ...contraction.execute import plain_step
from ..types import Engine

__all__ = ["contraction"]

# torch has no arithmetic on these, and signed integers wrap around to the same bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def contraction(
    inputs: Sequence[str], output: str, sizes: Mapping[str, int], dtype: torch.dtype
) -> Engine:
    return on_library("torch", _torch_product, inputs, output, dtype)


def _torch_product(left: Tensor, right: Tensor) -> Tensor:
    # bmm would copy a lone transposed matrix whose batch axis has an odd stride.
    return torch.mm(left[0], right[0]) if len(left) == 1 else torch.bmm(left, right)


def on_library(
    name: str,
    matmul: Callable[[Tensor, Tensor], Tensor],
    inputs: Sequence[str],
    output: str,
    dtype: torch.dtype,
) -> Engine:
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    only_views = len(inputs) == 1 and set(inputs[0]) == set(output)

    def run(*operands: Tensor) -> Tensor:
        if dtype in _SIGNED:
            operands = tuple(operand.view(_SIGNED[dtype]) for operand in operands)
        # Only the CPU has matrix products of integers.
        product = None if is_integer and not operands[0].is_cpu else matmul
        with without_autocast():
            result = plain_step(inputs, output, *operands, matmul=product)
        if only_views or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
        # Autograd refuses in-place changes to a result that is a view.
        return (result.view(dtype) if dtype in _SIGNED else result).detach()

    return Engine(name, run)
