"""Steps of an einsum, on torch's matrix products."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..._compat import without_autocast
from ...contraction.parse import LETTERS, distinct, spell
from ...contraction.plain import plain_step
from ...contraction.plan import matrix_sizes
from ..types import Engine

__all__ = ["contraction"]

# torch has no arithmetic on these, and signed integers wrap around to the same bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def contraction(
    inputs: Sequence[str], output: str, sizes: Mapping[str, int], dtype: torch.dtype
) -> Engine:
    equation = spell(inputs, output)
    is_float = dtype.is_floating_point or dtype.is_complex
    if not (
        is_float
        and set("".join(inputs)) <= set(LETTERS)
        and output == distinct(output)
        and matrix_sizes(inputs, output, sizes)
    ):
        return on_library("torch", torch.bmm, inputs, output, dtype)

    def run(left: Tensor, right: Tensor) -> Tensor:
        """The views and the product of plain_step, without their time in Python."""
        with without_autocast():
            return torch.einsum(equation, left, right).contiguous().detach()

    return Engine("torch", run)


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
