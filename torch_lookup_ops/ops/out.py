"""The `out` argument of the operators that copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager
from ..checks import check_is_tensor, check_out
from .operator import Operator


def write_out(
    name: str, operator: Operator, compute_into: Callable[..., bool], out: Tensor, *args: Any
) -> Tensor:
    """Calls `compute_into(*args)` where it can write directly, and otherwise copies the result."""
    check_is_tensor(name, out=out)
    check_out(name, out, args[0], operator.check(*args))
    direct = (
        is_eager(args[0], args[1]) and is_eager(out, out) and not (out.is_conj() or out.is_neg())
    )
    if direct and operator.run(compute_into, *args):
        torch.autograd.graph.increment_version(out)
        return out
    return out.copy_(operator(*args))
