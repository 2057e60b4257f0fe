"""The dtypes of an einsum's result and of its steps."""

import functools
from collections.abc import Sequence

import torch

from .._compat import size_hint
from ..checks import FLOAT_DTYPES, HALF_DTYPES, INDEX_DTYPES
from .parse import refusal
from .plan import Plan, matrix_sizes

_SUPPORTED = frozenset([*FLOAT_DTYPES, *INDEX_DTYPES, torch.complex64, torch.complex128])


def promoted(equation: str, dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """A bool operand may be a mask on the others, but there is no sum of bools alone."""
    try:
        dtype = functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:
        dtype = None
    if dtype is None or dtype not in _SUPPORTED:
        names = " and ".join(map(str, dict.fromkeys(dtypes)))
        need = "an integer dtype, float16, bfloat16, float32, float64, complex64 or complex128"
        raise TypeError(*refusal(equation, f"operands of {names} do not promote to {need}").args)
    return dtype


def autocast_dtype(dtype: torch.dtype, device_type: str, plan: Plan) -> torch.dtype:
    """What autocast makes of `dtype`. On the CPU it leaves torch.einsum's plain sums alone."""
    if (
        dtype in (torch.float32, *HALF_DTYPES)
        and torch.amp.is_autocast_available(device_type)
        and torch.is_autocast_enabled(device_type)
        and (device_type != "cpu" or plan.sums_products)
    ):
        return torch.get_autocast_dtype(device_type)
    return dtype


def working_dtype(dtype: torch.dtype, device_type: str, plan: Plan) -> torch.dtype:
    """Several steps on a half type run in float32, so that the result is rounded only once.

    Large matrix products keep the half type where it is much faster, as they do in torch.
    """
    if dtype not in HALF_DTYPES or len(plan.steps) == 1:
        return dtype
    if dtype == torch.bfloat16 or device_type != "cpu":
        sizes = {label: size_hint(size) for label, size in plan.sizes.items()}
        for step in plan.steps:
            matrices = matrix_sizes(step.inputs, step.output, sizes)
            if matrices and min(matrices[1:]) >= 128:
                return dtype
    return torch.float32
