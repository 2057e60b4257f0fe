"""einsum of tensors: checks and plans a call, and hands its steps to the contract operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_autocast_on, is_eager
from ..backends import BY_DEVICE
from ..backends.types import Backend, Engine
from ..checks import check_dense
from ..contraction.dtypes import autocast_dtype, promoted, working_dtype
from ..contraction.execute import run_plan
from ..contraction.parse import label_axes, parse
from ..contraction.plan import Plan, Step, make_plan
from .contract import contract, engine_for
from .operator import REFUSALS, define_composite


def einsum_of_tensors(equation: str, operands: Sequence[Tensor]) -> Tensor:
    result = tensors_shortcut(equation, operands)
    if result is not None:
        return result
    if not operands:
        label_axes(parse(equation), [])  # Raises; the dispatcher would only miss a device.
    return einsum_op(equation, list(operands))


def plan_for(equation: str, shapes: Sequence[Sequence[int]]) -> Plan:
    """Plans are cached, but for symbolic shapes."""
    if all(type(size) is int for shape in shapes for size in shape):
        return _cached_plan(equation, *map(tuple, shapes))
    return _new_plan(equation, *shapes)


def dtypes_for(
    equation: str, plan: Plan, dtypes: Sequence[torch.dtype], device_type: str
) -> tuple[torch.dtype, torch.dtype]:
    """The dtype in which the steps run, and that of the result."""
    dtype = autocast_dtype(promoted(equation, dtypes), device_type, plan)
    return working_dtype(dtype, device_type, plan), dtype


def engine_of(step: Step, plan: Plan, dtype: torch.dtype, backend: Backend) -> Engine:
    shapes = [tuple(plan.sizes[label] for label in term) for term in step.inputs]
    return engine_for(backend, step.equation, dtype, *shapes)


def _new_plan(equation: str, *shapes: Sequence[int]) -> Plan:
    return make_plan(label_axes(parse(equation), shapes), shapes)


_cached_plan: Callable[..., Plan] = functools.lru_cache(maxsize=4096)(_new_plan)


def _run(
    plan: Plan,
    working: torch.dtype,
    dtype: torch.dtype,
    run_step: Callable[..., Tensor],
    *operands: Tensor,
) -> Tensor:
    converted = [
        operand if operand.dtype == working else operand.to(working) for operand in operands
    ]
    result = run_plan(plan, converted, run_step)
    return result if dtype == working else result.to(dtype)


def _through_operator(step: Step, *operands: Tensor) -> Tensor:
    return contract.of(step.equation, *operands)


def tensors_shortcut(equation: str, operands: Sequence[Tensor]) -> Tensor | None:
    """Runs an ordinary call on the CPU from the cache. The checks can wait until it is refused."""
    if not (isinstance(operands, (tuple, list)) and operands) or is_autocast_on():
        return None
    if not is_eager(operands[0], operands[-1]):
        return None
    if len(operands) > 2 and not all(map(is_eager, operands[1:-1], operands[1:-1])):
        return None
    try:
        signature: list[Any] = []
        needs_grad = False
        for operand in operands:
            if not operand.is_cpu:
                return None
            signature += operand.shape, operand.dtype
            needs_grad |= operand.requires_grad
        records = needs_grad and torch.is_grad_enabled()
        backend: Any = BY_DEVICE["cpu"]
        return _prepared(equation, backend, records, *signature)(*operands)
    except REFUSALS:
        return None


@functools.lru_cache(maxsize=4096)
def _prepared(equation: str, backend: Any, records: bool, *signature: Any) -> Callable[..., Tensor]:
    """A function of the operands, which `records` its steps for autograd or not."""
    plan = _cached_plan(equation, *signature[::2])
    working, dtype = dtypes_for(equation, plan, signature[1::2], "cpu")
    runs = {step: engine_of(step, plan, working, backend).run for step in plan.steps}
    if records:
        runs = {step: contract.recording(step.equation, run) for step, run in runs.items()}
    count = len(plan.squeezed)
    is_direct = plan.steps[0].sources == tuple(range(count)) and not any(plan.squeezed)
    if is_direct and len(plan.steps) == 1 and set(signature[1::2]) == {dtype}:
        return runs[plan.steps[0]]
    return functools.partial(_run, plan, working, dtype, lambda step, *xs: runs[step](*xs))


def _einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    for at, operand in enumerate(operands):
        check_dense("einsum", f"operand {at}", operand, operands[0])
    plan = plan_for(equation, [operand.shape for operand in operands])
    dtypes = [operand.dtype for operand in operands]
    working, dtype = dtypes_for(equation, plan, dtypes, operands[0].device.type)
    return _run(plan, working, dtype, _through_operator, *operands)


einsum_op = define_composite(
    "einsum(str equation, Tensor[] operands) -> Tensor", _einsum, tensors_shortcut
)
