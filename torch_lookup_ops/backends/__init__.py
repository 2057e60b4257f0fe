"""Chooses the implementation of the primitives for a tensor's device."""

import torch
from torch import Tensor

from . import cpu, portable
from .types import Backend

BY_DEVICE: dict[str, Backend] = {"cpu": cpu}


def backend_on(device: torch.device) -> Backend:
    return BY_DEVICE.get(device.type, portable)


def backend_for(tensor: Tensor) -> Backend:
    return BY_DEVICE["cpu"] if tensor.is_cpu else backend_on(tensor.device)
