"""einsum with Rows among its operands: checks a call, and decides its dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_autocast_on, is_eager
from ..backends.types import accumulator_of
from ..checks import FLOAT_DTYPES
from ..contraction.dtypes import autocast_dtype, promoted
from ..contraction.parse import parse
from ..gradients.layouts import layout_for_graph
from .contract_rows import fusion_for, run_fusion
from .einsum_tensors import einsum_of_tensors, plan_for, tensors_shortcut
from .lookup import lookup
from .operand import Operand, are_ordinary, check_operands
from .operator import REFUSALS, define_composite, is_in_cpu_graph
from .quantized import rows_tensor
from .rows import Rows

# Up to this many looked-up values, copying them costs less than the Python of a fused step.
SMALL_CALL = 1 << 17


def as_operands(given: Sequence[Tensor | Rows]) -> list[Operand]:
    return [
        Operand(each.table, each.ids, **each.options) if isinstance(each, Rows) else Operand(each)
        for each in given
    ]


def einsum_of_rows(equation: str, given: Sequence[Tensor | Rows]) -> Tensor:
    if (result := _small_call(equation, given)) is not None:
        return result
    operands = as_operands(given)
    if (result := _shortcut(equation, operands)) is not None:
        return result
    is_symbolic = any(isinstance(x, torch.fx.Proxy) for operand in operands for x in operand[:2])
    if is_symbolic or torch.jit.is_tracing():  # These tracers have no sizes to plan with.
        return einsum_of_tensors(
            equation, [x.lookup() if isinstance(x, Rows) else x for x in given]
        )
    if not torch.compiler.is_dynamo_compiling():
        return _einsum(equation, operands)
    operands = [
        x.for_schema()
        if x.is_quantized
        else x._replace(grad_layout=layout_for_graph(x.grad_layout, x.table))
        for x in operands
    ]
    # Dynamo would trace the planner. A schema has no list of optional integers.
    return _OP(
        equation,
        [x.table for x in operands],
        [x.ids for x in operands],
        [x.row_offset for x in operands],
        [x.out_of_range for x in operands],
        [x.padding_idx is not None for x in operands],
        [0 if x.padding_idx is None else x.padding_idx for x in operands],
        [x.grad_layout for x in operands],
        [bool(x.scale_grad_by_freq) for x in operands],
    )


def _small_call(equation: str, given: Sequence[Any]) -> Tensor | None:
    """Looks up first, in a small and ordinary call on the CPU. A bad call gives None."""
    values = 0
    for each in given:
        if isinstance(each, Rows):
            table: Any = each.table
            if not is_eager(table, each.ids) or table.is_nested:
                return None
            values += each.ids.numel() * table.shape[1:].numel()
    if values > SMALL_CALL:
        return None
    tensors: list[Any] = [
        lookup.shortcut(x.table, x.ids, *x.options.values()) if isinstance(x, Rows) else x
        for x in given
    ]
    return tensors_shortcut(equation, tensors)


def _shortcut(equation: str, operands: Sequence[Operand]) -> Tensor | None:
    """Runs an ordinary call on the CPU. Most checks can wait until a kernel refuses it."""
    try:
        if not are_ordinary(operands) or is_autocast_on():
            return None
        dtype = operands[0].table.dtype
        return run_fusion(fusion_for(parse(equation), operands), operands, dtype, True)
    except REFUSALS:
        return None


def _einsum_of_lists(equation: str, *lists: Sequence[Any]) -> Tensor:
    operands = [
        Operand.from_schema(table, ids, offset, policy, padding if pads else None, *rest)
        for table, ids, offset, policy, pads, padding, *rest in zip(*lists, strict=True)
    ]
    return _einsum(equation, operands)


def _einsum(text: str, operands: Sequence[Operand]) -> Tensor:
    dtype = checked_dtype(text, operands)
    fuses = not _is_small_in_graph(operands)
    operands = [
        x if fuses and is_read_as_stored(x, dtype) else Operand(x.values().to(dtype))
        for x in operands
    ]
    fusion = fusion_for(parse(text), operands)
    if not fusion.steps:
        return einsum_of_tensors(text, [operand.table for operand in operands])
    return run_fusion(fusion, operands, dtype, False)


def _is_small_in_graph(operands: Sequence[Operand]) -> bool:
    if not is_in_cpu_graph(rows_tensor(operands[0].table)) or is_autocast_on():
        return False
    values = sum([math.prod(operand.shape) for operand in operands if operand.ids is not None])
    return type(values) is int and values <= SMALL_CALL


def checked_dtype(text: str, operands: Sequence[Operand]) -> torch.dtype:
    """That of the result."""
    check_operands(operands)
    dtype = promoted(text, [operand.table.dtype for operand in operands])
    if is_autocast_on():
        plan = plan_for(text, [operand.shape for operand in operands])
        dtype = autocast_dtype(dtype, operands[0].table.device.type, plan)
    return dtype


def is_read_as_stored(operand: Operand, dtype: torch.dtype) -> bool:
    """Fused steps read floats as they are, if those are summed as a result of `dtype` is."""
    stored = operand.table.dtype
    if operand.is_quantized and stored == torch.float64:  # Its codes are read as float32.
        return False
    floats = stored in FLOAT_DTYPES and dtype in FLOAT_DTYPES
    return floats and accumulator_of(stored) == accumulator_of(dtype)


_OP = define_composite(
    "_einsum_rows(str equation, Tensor[] operands, Tensor?[] ids, SymInt[] row_offsets, "
    "str[] out_of_range, bool[] has_padding, SymInt[] padding_idx, str[] grad_layouts, "
    "bool[] scale_grad_by_freq) -> Tensor",
    _einsum_of_lists,
)
