"""Kernels sum real matrices. These views take rows of any shape and dtype there and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import FLOAT_DTYPES


def summable_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in FLOAT_DTYPES:
        return dtype
    return dtype.to_real() if dtype.is_complex else torch.float32


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which takes a microsecond to find that there is nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def as_summable(tensor: Tensor) -> Tensor:
    """Complex numbers gain a last axis of 2. Float8 is widened, since nothing can add it."""
    if tensor.dtype in FLOAT_DTYPES:
        return tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.float()


def as_matrix(tensor: Tensor, leading_axes: int = 1) -> Tensor:
    tensor = as_summable(tensor)
    if tensor.dim() == 2 and leading_axes == 1:
        return tensor
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:leading_axes]), math.prod(shape[leading_axes:]))


def from_summable(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Undoes as_summable or as_matrix, for a contiguous tensor."""
    if dtype.is_complex:
        return torch.view_as_complex(tensor.to(dtype.to_real()).view(*shape, 2))
    tensor = converted(tensor, dtype)
    # detach: autograd forbids in-place changes to a view that a custom function returns.
    return tensor if tensor.shape == tuple(shape) else tensor.view(tuple(shape)).detach()
