"""Chooses the implementation of the primitives for a tensor's device."""

import torch
from torch import Tensor

from . import cpu, gpu, portable
from .types import Backend

BY_DEVICE: dict[str, Backend] = {"cpu": cpu}


def backend_on(device: torch.device) -> Backend:
    if device.type == "cuda" and "cuda" not in BY_DEVICE:  # ROCm devices have this type too.
        BY_DEVICE["cuda"] = gpu.load()
    return BY_DEVICE.get(device.type, portable)


def backend_for(tensor: Tensor) -> Backend:
    return BY_DEVICE["cpu"] if tensor.is_cpu else backend_on(tensor.device)
