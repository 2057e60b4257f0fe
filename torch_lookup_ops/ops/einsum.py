"""einsum: the forms in which it can be called."""

from typing import Any

import torch
from torch import Tensor

from ..contraction.parse import from_sublists
from .einsum_rows import einsum_of_rows
from .einsum_tensors import einsum_of_tensors
from .rows import Rows


def einsum(equation: Any, *operands: Any) -> Tensor:
    """Sums products of the operands' elements, as `equation` says in Einstein's notation.

    The grammar is that of torch.einsum, and an output label may repeat to write a diagonal. The
    operands may also come as one list, or each followed by a list of integer labels in place of
    the equation. The result is always a new, contiguous tensor.

    An operand is a tensor, or a Rows, which is looked up as the sums are formed.
    """
    if not isinstance(equation, str):
        equation, operands = from_sublists((equation, *operands))
    elif len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    for operand in operands:
        if not isinstance(operand, Tensor):
            return _einsum_of_others(equation, operands)
    return einsum_of_tensors(equation, operands)


def _einsum_of_others(equation: str, operands: tuple[Any, ...]) -> Tensor:
    """Takes the calls whose operands are not all tensors."""
    for at, operand in enumerate(operands):
        if not isinstance(operand, (Rows, Tensor, torch.fx.Proxy)):
            raise TypeError(
                f"einsum: operand {at} must be a tensor or Rows, but is a {type(operand).__name__}."
            )
    return einsum_of_rows(equation, operands)
