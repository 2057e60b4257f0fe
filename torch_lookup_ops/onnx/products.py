"""Steps of an einsum, in torch operators that ONNX has."""

from typing import Any

from torch import Tensor

from ..backends.types import accumulator_of
from ..contraction.fusion import UNIT
from ..contraction.plain import plain_step
from ..ops.contract_rows import contract_rows as operator
from ..ops.contract_rows import factors_of
from ..ops.fused_steps import without_units


def contract(a: Tensor, b: Tensor | None, c: Tensor | None, equation: str) -> Tensor:
    inputs, _, output = equation.partition("->")
    operands = [operand for operand in (a, b, c) if operand is not None]
    return plain_step(inputs.split(","), output, *operands).contiguous()


def contract_rows(*args: Any) -> Tensor:
    """ONNX has nothing fused, so the rows are looked up first."""
    (factors, output), dtype = factors_of(args), args[-1]
    terms = [axes.replace(UNIT, "") for axes, _ in factors]
    tensors = [
        without_units(operand.values(), axes).to(accumulator_of(dtype)) for axes, operand in factors
    ]
    result = plain_step(terms, output.replace(UNIT, ""), *tensors)
    return result.to(dtype).reshape(operator.check(*args)).contiguous()
