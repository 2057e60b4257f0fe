"""Runs the steps of a plan."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .plan import Plan


def run_plan(plan: Plan, operands: Sequence[Tensor], run_step: Callable[..., Tensor]) -> Tensor:
    """Calls `run_step(step, *tensors)` for each step, and lets go of results once they are used."""
    values = {
        at: operand.squeeze(axes) if axes else operand
        for at, (operand, axes) in enumerate(zip(operands, plan.squeezed, strict=True))
    }
    for at, step in enumerate(plan.steps, len(operands)):
        values[at] = run_step(step, *map(values.pop, step.sources))
    return values[at]
