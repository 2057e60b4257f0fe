"""Checks on arguments that several operators share. None of them reads a tensor's data."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

INDEX_DTYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def check_is_tensor(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{op}: {name} must be a tensor, but is a {type(value).__name__}.")


def check_dense(op: str, name: str, tensor: Tensor, beside: Tensor | None = None) -> None:
    """Requires an ordinary strided tensor, on the device of `beside`."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = (
            "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        )
        raise TypeError(f"{op}: {name} must be a dense tensor, but is {kind}.")
    if beside is not None and tensor.device != beside.device and not beside.is_meta:
        raise ValueError(
            f"{op}: {name} is on {tensor.device}, but must be on {beside.device} with the data."
        )


def check_indices(op: str, name: str, indices: Tensor, beside: Tensor) -> None:
    check_dense(op, name, indices, beside)
    if indices.dtype not in INDEX_DTYPES:
        raise TypeError(f"{op}: {name} must have an integer dtype, but has {indices.dtype}.")


def check_floats(op: str, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float32, float64, float16 or bfloat16, but is {tensor.dtype}."
        )


def check_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, but needs {list(shape)}.")


def check_choice(op: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: {name} is {value!r}, but must be one of {listed}.")


def check_int64(op: str, name: str, value: Any) -> None:
    if isinstance(value, torch.SymInt):
        return
    is_integer = type(value) is int or isinstance(value, Integral)
    if not is_integer:
        raise TypeError(f"{op}: {name} must be an integer, but is {value!r}.")
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{op}: {name} is {value}, but must fit in int64.")


def check_out(op: str, out: Tensor, source: Tensor, shape: Sequence[int]) -> None:
    check_dense(op, "out", out, source)
    check_shape(op, "out", out, shape)
    if out.dtype != source.dtype:
        raise TypeError(f"{op}: out has dtype {out.dtype}, but needs {source.dtype}.")
    if any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
        raise ValueError(f"{op}: out is an expanded tensor, but needs memory for every element.")
    if torch.is_grad_enabled() and (source.requires_grad or out.requires_grad):
        raise ValueError(
            f"{op}: out is for inference, but an argument requires a gradient. "
            "Leave out `out`, or call under torch.no_grad()."
        )
