"""einsum_plan: shows how einsum would compute a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_on
from ..contraction.fusion import Kind
from ..contraction.parse import parse, spell
from ..contraction.plan import volume
from .contract_rows import fusion_for
from .einsum_rows import as_operands, checked_dtype, is_read_as_stored
from .einsum_tensors import dtypes_for, engine_of, plan_for
from .operand import Operand
from .rows import Rows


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
    """Prints as a table. `dtype` is that of the steps, or with Rows that of the result."""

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


def einsum_plan(equation: str, *operands: Tensor | Rows | Sequence[int]) -> EinsumPlan:
    """The steps of `einsum(equation, *operands)`, and the engine of each. Nothing is computed.

    An operand may be a bare shape, which stands for a tensor of the default dtype. Shapes and meta
    tensors are planned for the CPU.
    """
    devices = [x.device for x in operands if isinstance(x, (Tensor, Rows))]
    device = next((device for device in devices if device.type != "meta"), torch.device("cpu"))
    given: list[Any] = [
        x if isinstance(x, (Tensor, Rows)) else _stand_in(x, device) for x in operands
    ]
    if any(isinstance(x, Rows) for x in given):
        return _fused_plan(equation, as_operands(given), device)
    plan = plan_for(equation, [tensor.shape for tensor in given])
    working, _ = dtypes_for(equation, plan, [tensor.dtype for tensor in given], device.type)
    steps = [
        _described(*step, plan.sizes, engine_of(step, plan, working, backend_on(device)).name)
        for step in plan.steps
    ]
    return EinsumPlan(equation, working, tuple(steps))


def _fused_plan(equation: str, operands: Sequence[Operand], device: torch.device) -> EinsumPlan:
    dtype = checked_dtype(equation, operands)
    operands = [
        x if is_read_as_stored(x, dtype) else Operand(_stand_in(x.shape, device)) for x in operands
    ]
    fusion, steps = fusion_for(parse(equation), operands), []
    for kind, terms, output, _ in fusion.steps:
        sources, inputs = zip(*[(term.source, term.labels) for term in terms], strict=True)
        engine = {Kind.LOOKUP: "lookup", Kind.PLAIN: "einsum"}.get(kind, f"fused {kind.value}")
        steps.append(_described(sources, inputs, output, fusion.sizes, engine))
    return EinsumPlan(equation, dtype, tuple(steps))


def _described(
    sources: tuple[int, ...],
    inputs: Sequence[str],
    output: str,
    sizes: Mapping[str, int],
    engine: str,
) -> PlannedStep:
    shape, terms = tuple(sizes[label] for label in output), volume("".join(inputs), sizes)
    return PlannedStep(spell(inputs, output), sources, shape, terms, engine)


def _stand_in(shape: Any, device: torch.device) -> Tensor:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int) for size in shape):
        raise TypeError(f"einsum_plan: an operand must be a tensor, Rows or shape, not {shape!r}.")
    if min(shape, default=0) < 0:
        raise ValueError(f"einsum_plan: shape {list(shape)} has a negative size.")
    return torch.empty((), device=device).expand(tuple(shape))
