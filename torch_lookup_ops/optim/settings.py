"""Reading and checking the settings of a parameter group."""

import math
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]

# Schedulers that decay to zero can end a rounding error below it, as LinearLR does.
_LOWEST = {"lr": -1e-12}


def scalar(value: float | Tensor) -> Any:
    """A setting as a float, unless the host would have to wait for a GPU to read it."""
    if isinstance(value, Tensor) and value.is_cuda:
        return value.double().reshape(())
    return float(value)


def is_in_capture(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and torch.cuda.is_current_stream_capturing()


def check_number(optimizer: str, name: str, value: Any, below: float = math.inf) -> None:
    try:
        fits = is_in_capture(value) or bool(_LOWEST.get(name, 0) <= value < below)
    except (TypeError, RuntimeError):
        raise TypeError(f"{optimizer}: {name} is {value!r}, but must be one number.") from None
    if not fits:
        need = "finite and at least 0" if below == math.inf else f"in [0, {below})"
        raise ValueError(f"{optimizer}: {name} is {value}, but must be {need}.")


def check_implementation(optimizer: str, group: Group) -> None:
    chosen = [name for name in ("foreach", "fused", "differentiable") if group[name]]
    if len(chosen) > 1:
        raise ValueError(f"{optimizer}: {' and '.join(chosen)} cannot be True together.")
