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


def _is_wanted() -> bool:
    return os.environ.get("TLO_TRITON") != "0" and importlib.util.find_spec("triton") is not None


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
    if not _is_wanted():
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
    obstacle = _obstacle() if _is_wanted() else "Triton is not installed, or TLO_TRITON is 0"
    if obstacle:
        return f"{name}, plain torch ({obstacle})"
    return f"{name}, Triton {importlib.import_module('triton').__version__} kernels"
