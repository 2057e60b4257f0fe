"""DTensors, for code that must not import them: that is slow, and some torch builds lack them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backends import backend_for


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(type(value), "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, not a view of it. Any other tensor is returned as it is."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def splitting_dims(tensor: Any, axes: Sequence[int]) -> list[int]:
    """The mesh dimensions that split any of these axes."""
    placements = tensor.placements if is_dtensor(tensor) else ()
    return [dim for dim, placed in enumerate(placements) if getattr(placed, "dim", None) in axes]


def from_local(local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """A contiguous DTensor, whose parts need not be equal in size."""
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def empty_like_shards(parameter: Any, axes: int, dtype: torch.dtype) -> Tensor:
    """A DTensor with the parameter's first `axes` axes, which are split as the parameter's are."""
    from torch.distributed.tensor import Replicate

    local = local_part(parameter)
    dropped = splitting_dims(parameter, range(axes, parameter.dim()))
    placements = [
        Replicate() if dim in dropped else placed for dim, placed in enumerate(parameter.placements)
    ]
    part = backend_for(local).empty_table(local.shape[:axes], dtype, local.device)
    return from_local(part, parameter.device_mesh, placements, parameter.shape[:axes])
