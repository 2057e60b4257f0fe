"""einsum_plan: shows how einsum would compute a call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends import backend_on
from ..contraction.plan import volume
from .einsum_tensors import dtypes_for, engine_of, plan_for


@dataclass(frozen=True)
class PlannedStep:
    """`sources` number the operands from 0, and then the results of the steps."""

    equation: str
    sources: tuple[int, ...]
    shape: tuple[int, ...]
    terms: int
    engine: str


@dataclass(frozen=True, repr=False)
class EinsumPlan:
    """Prints as a table. `dtype` is the one in which the steps run."""

    equation: str
    dtype: torch.dtype
    steps: tuple[PlannedStep, ...]

    def __repr__(self) -> str:
        count = sum(len(step.sources) - 1 for step in self.steps) + 1
        rows = [("value", "from", "equation", "shape", "terms", "engine")]
        for number, step in enumerate(self.steps, count):
            sources, shape = ", ".join(map(str, step.sources)), str(list(step.shape))
            rows.append(
                (str(number), sources, step.equation, shape, f"{step.terms:,}", step.engine)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{self.equation} in {self.dtype}", *lines])


def einsum_plan(equation: str, *operands: Tensor | Sequence[int]) -> EinsumPlan:
    """The steps of `einsum(equation, *operands)`, and the engine of each. Nothing is computed.

    An operand may be a bare shape, which stands for a tensor of the default dtype. Shapes and meta
    tensors are planned for the CPU.
    """
    tensors = [x if isinstance(x, Tensor) else torch.empty(x, device="meta") for x in operands]
    plan = plan_for(equation, [tensor.shape for tensor in tensors])
    device = next((x.device for x in tensors if not x.is_meta), torch.device("cpu"))
    working, _ = dtypes_for(equation, plan, [tensor.dtype for tensor in tensors], device.type)
    steps = [
        PlannedStep(
            step.equation,
            step.sources,
            tuple(plan.sizes[label] for label in step.output),
            volume("".join(step.inputs), plan.sizes),
            engine_of(step, plan, working, backend_on(device)).name,
        )
        for step in plan.steps
    ]
    return EinsumPlan(equation, working, tuple(steps))
