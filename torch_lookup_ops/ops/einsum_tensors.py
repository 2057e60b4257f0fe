"""einsum of tensors: checks and plans a call, and hands its steps to the contract operator."""

from collections.abc import Sequence

from torch import Tensor

from ..checks import check_dense
from ..contraction.dtypes import autocast_dtype, promoted
from ..contraction.execute import run_plan
from ..contraction.parse import label_axes, parse
from ..contraction.plan import Step, make_plan
from .contract import contract
from .operator import define_composite


def einsum_of_tensors(equation: str, operands: Sequence[Tensor]) -> Tensor:
    return einsum_op(equation, list(operands))


def _run_step(step: Step, *operands: Tensor) -> Tensor:
    return contract.of(step.equation, *operands)


def _einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    for at, operand in enumerate(operands):
        check_dense("einsum", f"operand {at}", operand, operands[0])
    shapes = [operand.shape for operand in operands]
    plan = make_plan(label_axes(parse(equation), shapes), shapes)
    dtype = promoted(equation, [operand.dtype for operand in operands])
    dtype = autocast_dtype(dtype, operands[0].device.type, plan)
    return run_plan(plan, [operand.to(dtype) for operand in operands], _run_step)


einsum_op = define_composite("einsum(str equation, Tensor[] operands) -> Tensor", _einsum)
