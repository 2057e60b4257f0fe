"""Chooses between the Triton kernels and plain torch for CUDA and ROCm tensors."""

import importlib
import importlib.util
import os
import warnings
from typing import cast

import torch
from torch.torch_version import TorchVersion

from . import portable
from .types import Backend

_OLDEST_TRITON = "3.6"
_OLDEST_NVIDIA = (8, 0)


def _absence() -> str | None:
    """Why Triton is not even tried. This is the user's choice, and needs no warning."""
    if os.environ.get("TLO_TRITON") == "0":
        return "TLO_TRITON is 0"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def _obstacle() -> str | None:
    """Why the installed Triton cannot run the kernels here."""
    devices = range(torch.cuda.device_count())
    if torch.version.hip is None and any(
        torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA for device in devices
    ):
        return "Triton needs NVIDIA GPUs of compute capability 8.0 or more"
    try:
        triton = importlib.import_module("triton")
        if TorchVersion(triton.__version__) < _OLDEST_TRITON:
            return f"Triton {triton.__version__} is older than {_OLDEST_TRITON}"
        triton.runtime.driver.active.get_current_target()
    # Starting Triton compiles a C module, which fails in many ways on a machine without the tools.
    except Exception as error:
        return f"Triton does not start: {error}"
    return None


def load() -> Backend:
    if _absence():
        return portable
    if obstacle := _obstacle():
        warnings.warn(
            f"torch_lookup_ops: GPU tensors use plain torch, which is slower. {obstacle}.",
            stacklevel=2,
        )
        return portable
    return cast(Backend, importlib.import_module(".triton", __package__))


def describe() -> str:
    """One line on what GPU tensors would use."""
    if not torch.cuda.is_available():
        return "no GPU found"
    name = torch.cuda.get_device_name()
    if reason := _absence() or _obstacle():
        return f"{name}, plain torch ({reason})"
    return f"{name}, Triton {importlib.import_module('triton').__version__} kernels"
