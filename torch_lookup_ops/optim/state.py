"""An optimizer's state for one parameter, which is float32 where the parameter is half."""

from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.matrices import as_summable
from ..checks import HALF_DTYPES
from ..shards import empty_like_shards, is_dtensor, local_part
from .settings import Group
from .sharded import shard_number

State = dict[str, Any]

_SEED_LIMIT = 2**62
_SEED_STRIDE = 0x9E3779B97F4A7C15


def state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in HALF_DTYPES else parameter.dtype


def new_state(parameter: Tensor, shape: torch.Size, value: float) -> Tensor:
    """`shape` is the parameter's, or its first axis."""
    dtype = state_dtype(parameter)
    dtype = dtype if shape == parameter.shape else dtype.to_real()
    if is_dtensor(parameter):
        tensor = empty_like_shards(parameter, len(shape), dtype)
    elif shape != parameter.shape:
        tensor = parameter.new_empty(shape, dtype=dtype)
    elif type(parameter.data) is Tensor and parameter.is_contiguous():
        tensor = backend_for(parameter).empty_table(shape, dtype, parameter.device)
    else:
        tensor = torch.empty_like(parameter, dtype=dtype)
    as_summable(local_part(tensor)).fill_(value)
    return tensor


def step_count(group: Group, parameter: Tensor, steps: float = 0) -> Tensor:
    """A count of steps, kept where torch's functions expect it."""
    device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
    return torch.full((), steps, dtype=torch.float32, device=device)


def loaded_state(saved: Tensor, parameter: Tensor) -> Tensor:
    """torch's SGD saves a sparse buffer for sparse gradients, and its fused steps obey strides."""
    dtype = state_dtype(parameter) if saved.is_complex() else state_dtype(parameter).to_real()
    tensor = (saved.to_dense() if saved.is_sparse else saved).to(parameter.device, dtype)
    is_plain = type(tensor) is Tensor and not is_dtensor(parameter)
    if is_plain and tensor.shape == parameter.shape and tensor.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=dtype).copy_(tensor)
    return tensor


def check_state(
    optimizer: str, key: str, held: Tensor, parameter: Tensor, shape: torch.Size
) -> None:
    dtype = state_dtype(parameter)
    if (held.shape, held.dtype.to_real(), held.device) != (
        shape,
        dtype.to_real(),
        parameter.device,
    ):
        raise ValueError(
            f"{optimizer}: state {key!r} is {held.dtype} {list(held.shape)} on {held.device}, "
            f"but its parameter needs {dtype} {list(shape)} on {parameter.device}. "
            "It was made by another optimizer, or for another model."
        )
    if local_part(held).shape != local_part(parameter).shape[: len(shape)]:
        raise ValueError(f"{optimizer}: state {key!r} is not sharded as its parameter is.")


def next_rounding_seed(state: State, parameter: Tensor, number: int) -> int:
    """Lives in the state, so that a resumed run rounds as the original would have."""
    if "rounding_seed" not in state:
        # Replicas must round alike, even where each rank has a seed of its own.
        replicated = torch.distributed.is_available() and torch.distributed.is_initialized()
        base = 0 if replicated else torch.initial_seed()
        state["rounding_seed"] = base * _SEED_STRIDE + (number << 40)
    state["rounding_seed"] = (state["rounding_seed"] + 1) % _SEED_LIMIT
    return (state["rounding_seed"] + shard_number(parameter) * _SEED_STRIDE) % _SEED_LIMIT
