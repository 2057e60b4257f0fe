"""How Python values become the arguments of the compiled kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat import fastest_call
from ...indexing import POLICIES
from ..coding import Coding
from ..matrices import converted
from ..types import Bags, accumulator_of
from . import library

INSTRUCTION_SET = library.load()
ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")

# The messages of csrc/runtime/refuse.h.
_REFUSAL, _BAD_INDEX = "torch_lookup_ops: ", "an index is out of range"
_REGISTRATIONS = torch.library.Library("torch_lookup_ops_cpu", "IMPL")


def native(name: str) -> Callable[..., Any]:
    """A kernel from csrc/binding. Derivatives belong to the operators that call it."""
    _REGISTRATIONS.impl(name, torch.library.fallthrough_kernel, "Autograd")
    kernel = fastest_call(getattr(torch.ops.torch_lookup_ops_cpu, name).default)

    def call(*args: Any) -> Any:
        try:
            return kernel(*args)
        except RuntimeError as error:
            if not (message := str(error)).startswith(_REFUSAL):
                raise
            raise (IndexError if _BAD_INDEX in message else ValueError)(message) from None

    return call


@functools.cache
def coding_number(coding: Coding) -> int:
    """All of `coding` in one argument, since each costs a small call about 0.1 microseconds."""
    result_type = {torch.float16: 2, torch.bfloat16: 3}.get(coding.dtype, 0)
    flags = (coding.bits == 8) | coding.signed << 1 | result_type << 2
    return flags | coding.group_size << 4 | coding.width << 33


def rule_arguments(bags: Bags) -> tuple[int, int, bool, int]:
    return bags.row_offset, POLICIES[bags.out_of_range], bags.padding is not None, bags.padding or 0


def bag_arguments(bags: Bags) -> tuple[Any, ...]:
    if bags.starts is None:
        return bags.ids, ABSENT, bags.total, bags.ids.shape[-1], *rule_arguments(bags)
    return bags.ids, bags.starts.contiguous(), bags.total, -1, *rule_arguments(bags)


def summable(tensor: Tensor | None, beside: Tensor) -> Tensor:
    return (
        ABSENT if tensor is None else converted(tensor, accumulator_of(beside.dtype)).contiguous()
    )
