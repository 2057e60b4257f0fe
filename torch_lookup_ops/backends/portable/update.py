"""The optimizer rules of types.Update in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..types import Rule, Update


def _round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
    generator = torch.Generator(values.device).manual_seed(seed)
    chance = torch.rand(values.shape, generator=generator, device=values.device)
    return torch.where(chance < error / (other.float() - nearest), other, nearest)


def apply_update(gradient: Tensor, rows: Tensor, states: Sequence[Tensor], update: Update) -> None:
    """Updates the matrix `rows` and its `states` in place."""
    weights = rows.to(gradient.dtype)
    step = -gradient if update.maximize else gradient
    if update.rule == Rule.ADAMW:
        weights = weights * (1 - update.weight_decay)
        mean = states[0].mul_(update.beta1).add_(step, alpha=update.gain)
        square = states[1].mul_(update.beta2).addcmul_(step, step, value=1 - update.beta2)
        if len(states) == 3:
            square = torch.maximum(states[2], square, out=states[2])
        step = mean / (square.sqrt() * update.correction + update.eps)
    else:
        if update.weight_decay:
            step = step + update.weight_decay * weights
        if update.rule != Rule.SGD:
            squares = step.square()
            states[0].add_(
                squares if update.rule == Rule.ADAGRAD else squares.mean(1, keepdim=True)
            )
            step = step / (states[0].sqrt() + update.eps)
        elif states:
            velocity = states[0].mul_(update.beta1).add_(step, alpha=update.gain)
            step = step + update.beta1 * velocity if update.nesterov else velocity
    weights = weights - update.lr * step
    if rows.dtype != weights.dtype:
        weights = _round_stochastically(weights, rows.dtype, update.seed)
    rows.copy_(weights)
