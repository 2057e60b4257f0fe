"""Clipping by the norm of all gradients, wherever their parts are."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import never_compiled
from ..optim.sharded import placed_gradient
from ..shards import local_part, splitting_dims


def _norm(parts: list[Tensor], order: float, device: torch.device) -> Tensor:
    norms = [torch.zeros((), dtype=torch.float64, device=device)]
    for part in filter(torch.numel, parts):
        values = part.coalesce().values() if part.is_sparse else part
        dtype = torch.promote_types(values.dtype, torch.float32)
        if values.numel():
            norms.append(torch.linalg.vector_norm(values, order, dtype=dtype).to(norms[0]))
    return torch.linalg.vector_norm(torch.stack(norms), order)


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_ for any mix of sharded and replicated parameters.

    Every rank must call it, and gets the same norm as an ordinary tensor. RowGrads stay sparse.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"clip_grad_norm_: norm_type is {norm_type}, but must be above 0.")
    listed: Any = [parameters] if isinstance(parameters, Tensor) else parameters
    by_groups: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for parameter in listed:
        if parameter.grad is not None:
            parameter.grad = placed_gradient(parameter)
            dims = splitting_dims(parameter, range(parameter.dim()))
            groups = tuple(parameter.device_mesh.get_group(dim) for dim in dims)
            by_groups[groups].append(local_part(parameter.grad))
    grads = [grad for parts in by_groups.values() for grad in parts]
    if not grads:
        return torch.tensor(0.0)

    device, norms = grads[0].device, []
    for groups, parts in by_groups.items():
        norm = _norm(parts, order, device).view(1)
        for group in groups:  # An all-reduce by MAX may drop a NaN.
            gathered = norm.new_empty(group.size())
            dist.all_gather(list(gathered.split(1)), norm, group)
            norm = torch.linalg.vector_norm(gathered, order, keepdim=True)
        norms.append(norm)
    total = torch.linalg.vector_norm(torch.cat(norms), order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm is {float(total)}.")
    factor = float((max_norm / (total + 1e-6)).clamp(max=1))  # As in torch.
    if factor != 1:
        for grad in grads:
            grad.mul_(factor)
    return total.to(torch.promote_types(grads[0].dtype, torch.float32).to_real())
