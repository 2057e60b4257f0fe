"""Makes tensors for kernels, starts them, and brings back their verdict on the data."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..._compat import assert_on_device, is_zero_tensor
from .tape import on_tape, recording

# For the fields of a kernel's argument. Looking one up is faster than making it.
constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, most: int) -> int:
    """The least power of two that holds `count`, or `most`."""
    return min(1 << max(count - 1, 0).bit_length(), most)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return on_tape(functools.partial(torch.empty, shape, dtype=dtype, device=like.device))


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return on_tape(functools.partial(torch.zeros, shape, dtype=dtype, device=like.device))


def in_memory(tensor: Tensor) -> Tensor:
    """A kernel sees only the pointer. The zero gradients that autograd makes have a null one."""
    if is_zero_tensor(tensor):
        return zeros(tensor, tensor.shape, tensor.dtype)
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def contiguous(tensor: Tensor) -> Tensor:
    tensor = in_memory(tensor)
    return tensor if tensor.is_contiguous() else on_tape(Tensor.contiguous, tensor)


def launch(kernel: Any, programs: int, *args: Any, varying: Any = (), **options: Any) -> None:
    """For taped functions, which make their tensors' device the current one.

    A tape.Varying goes before `args`. The grid is 1-D, since only its first axis can be long.
    """
    if programs == 0:
        return
    # Triton's default for fusing multiplications depends on its version.
    compiled = kernel[programs,](*varying, *args, **options, enable_fp_fusion=True)
    if (tape := recording.tape) is None:
        return
    if compiled is None:  # The interpreter ran it.
        tape.is_whole = False
    else:
        named = [options[name] for name in kernel.arg_names[len(varying) + len(args) :]]
        tape.add_launch(compiled[programs, 1, 1], varying, [*args, *named])


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def new_verdict(device: torch.device) -> Tensor:
    """A flag that a kernel clears to refuse its data. The kernel still stays within its buffers."""
    return on_tape(functools.partial(torch.ones, (), dtype=torch.int32, device=device))


def _enforce(verdict: Tensor, error: type[Exception], message: str, may_wait: bool) -> None:
    if not may_wait or is_capturing(verdict.device):
        assert_on_device(verdict, f"torch_lookup_ops: {message}")
    elif not verdict.item():
        raise error(message)


def enforce(verdict: Tensor, error: type[Exception], message: str, may_wait: bool = True) -> None:
    """Raises `error` for a refusal. Where the host may not wait for it, the device asserts."""
    on_tape(_enforce, verdict, error, message, may_wait)
