"""einsum with Rows among its operands: checks a call, and decides its dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_autocast_on
from ..backends import BY_DEVICE, cpu
from ..backends.types import accumulator_of
from ..checks import FLOAT_DTYPES, check_dense
from ..contraction.dtypes import autocast_dtype, promoted
from ..contraction.parse import parse
from ..gradients.layouts import GRAD_LAYOUTS, layout_for_graph
from ..indexing import padding_id
from .contract_rows import are_eager, fusion_for, run_fusion
from .einsum_tensors import einsum_of_tensors, plan_for
from .fused_steps import Operand
from .lookup import lookup
from .operator import REFUSALS, define_composite
from .quantized import rows_tensor
from .rows import Rows


def einsum_of_rows(equation: str, given: Sequence[Tensor | Rows]) -> Tensor:
    operands = [
        Operand(each.table, each.ids, **each.options) if isinstance(each, Rows) else Operand(each)
        for each in given
    ]
    if (result := _shortcut(equation, operands)) is not None:
        return result
    if any(isinstance(value, torch.fx.Proxy) for operand in operands for value in operand[:2]):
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


def _shortcut(equation: str, operands: Sequence[Operand]) -> Tensor | None:
    """Runs an ordinary call on the CPU. Most checks can wait until a kernel refuses it."""
    if not are_eager(operands) or is_autocast_on() or BY_DEVICE["cpu"] is not cpu:
        return None
    dtype = operands[0].table.dtype
    try:
        for table, _, row_offset, policy, padding_idx, layout, _ in operands:
            if not table.is_cpu or table.dtype != dtype or layout not in GRAD_LAYOUTS:
                return None
            if padding_idx is not None:
                padding_id("einsum", padding_idx, table.shape[0], row_offset, policy)
        if dtype not in FLOAT_DTYPES:
            return None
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
    for at, operand in enumerate(operands):
        data = rows_tensor(operand.table)
        check_dense("einsum", f"operand {at}", data, rows_tensor(operands[0].table))
        if operand.ids is not None:
            lookup.check(data, *operand[1:])
    equation = parse(text)
    dtype = promoted(text, [operand.table.dtype for operand in operands])
    if is_autocast_on():
        plan = plan_for(text, [operand.shape for operand in operands])
        dtype = autocast_dtype(dtype, operands[0].table.device.type, plan)
    operands = [_fit_for(dtype, operand) for operand in operands]
    fusion = fusion_for(equation, operands)
    if not fusion.steps:
        return einsum_of_tensors(text, [operand.table for operand in operands])
    return run_fusion(fusion, operands, dtype, False)


def _fit_for(dtype: torch.dtype, operand: Operand) -> Operand:
    """Fused steps read floats as they are stored, if those are summed as the result is."""
    stored = operand.table.dtype
    floats = stored in FLOAT_DTYPES and dtype in FLOAT_DTYPES
    if operand.is_quantized:
        floats = floats and stored != torch.float64  # Its codes are read as float32.
    if floats and accumulator_of(stored) == accumulator_of(dtype):
        return operand
    return Operand(operand.values().to(dtype))


_OP = define_composite(
    "_einsum_rows(str equation, Tensor[] operands, Tensor?[] ids, SymInt[] row_offsets, "
    "str[] out_of_range, bool[] has_padding, SymInt[] padding_idx, str[] grad_layouts, "
    "bool[] scale_grad_by_freq) -> Tensor",
    _einsum_of_lists,
)
