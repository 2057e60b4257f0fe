"""Starts kernels, and brings back their verdict on the data."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..._compat import assert_on_device, is_zero_tensor

# For the fields of a kernel's argument. Looking one up is faster than making it.
constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, most: int) -> int:
    """The least power of two that holds `count`, or `most`."""
    return min(1 << max(count - 1, 0).bit_length(), most)


def in_memory(tensor: Tensor) -> Tensor:
    """A kernel sees only the pointer. The zero gradients that autograd makes have a null one."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Runs on the current stream of `device`. The grid is 1-D: only its first axis can be long."""
    if programs == 0:
        return
    options["enable_fp_fusion"] = True  # Triton's default depends on its version.
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[programs,](*args, **options)
    else:
        kernel[programs,](*args, **options)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def new_verdict(device: torch.device) -> Tensor:
    """A flag that a kernel clears to refuse its data. The kernel still stays within its buffers."""
    return torch.ones((), dtype=torch.int32, device=device)


def enforce(verdict: Tensor, error: type[Exception], message: str, may_wait: bool = True) -> None:
    """Raises `error` for a refusal. Where the host may not wait for it, the device asserts."""
    if not may_wait or is_capturing(verdict.device):
        assert_on_device(verdict, f"torch_lookup_ops: {message}")
    elif not verdict.item():
        raise error(message)
