"""What convert does with each embedding module, and why. Nothing here changes the model."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from ..nn.quantized import why_not_quantizable
from ..nn.table_holder import HOLDER_NAMES
from ..nn.tied_head import TiedHead
from .classes import BASES, QUANTIZED, family_of

# A head sums the errors of a whole row. With 4 bits there, distilgpt2 stops making sense.
_HEAD_BITS = 8


class Outcome(NamedTuple):
    """`bits` is None for a table of floats. `reason` explains any departure from what was asked."""

    name: str
    module: Module
    converted: bool
    bits: int | None = None
    reason: str = ""

    def __str__(self) -> str:
        state = "left alone" if not self.converted else "converted"
        state = f"quantized to {self.bits} bits" if self.bits else state
        return f"{self.name or '(the model)'}: {state}" + (
            f" ({self.reason})" if self.reason else ""
        )


class Report(list[Outcome]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "The model has no embedding module."


def conversion_report(model: Module, *, bits: int | None = None) -> Report:
    """What `convert(model, bits=bits)` would make, or has made, of each embedding module.

    Print it, or read each entry's `name`, `module`, `converted`, `bits` and `reason`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert: model must be a torch.nn.Module, but is {type(model).__name__}.")
    if bits is not None and (type(bits) is not int or bits not in (8, 4)):
        raise ValueError(f"convert: bits is {bits!r}, but must be 8, 4 or None.")
    holders, modules = holders_of_tensors(model), dict(model.named_modules())
    heads = {
        id(head.weight.packed): name for name, head in modules.items() if isinstance(head, TiedHead)
    }
    report = Report()
    for name, module in modules.items():
        if isinstance(module, QUANTIZED):
            key = id(module.weight.packed)
            note = "" if bits in (None, module.weight.bits) else "it was quantized before"
            note = _tie_note(heads[key]) if key in heads else note
            report.append(Outcome(name, module, True, module.weight.bits, note))
        elif not isinstance(module, BASES):
            continue
        elif reason := _why_left_alone(module):
            report.append(Outcome(name, module, False, None, reason))
        elif bits is None:
            report.append(Outcome(name, module, True))
        else:
            report.append(Outcome(name, module, True, *_bits_for(module, bits, holders)))
    return report


class Holder(NamedTuple):
    name: str
    module: Module
    attribute: str


def holders_of_tensors(model: Module) -> dict[int, list[Holder]]:
    """The modules that hold each parameter or buffer, by its id."""
    holders = defaultdict(list)
    options: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    for name, module in model.named_modules():
        for attribute, tensor in (
            *module.named_parameters(**options),
            *module.named_buffers(**options),
        ):
            holders[id(tensor)].append(Holder(name, module, attribute))
    return holders


def _why_left_alone(module: Module) -> str | None:
    kind, (base, ours, _) = type(module), family_of(type(module))
    if kind.forward not in (base.forward, ours.forward):
        return f"{kind.__name__} has its own forward"
    if "forward" in vars(module):
        return "its forward was replaced"
    if is_parametrized(module):
        return "it is parametrized, which torch could not undo after a change of class"
    if type(module.weight) not in (torch.Tensor, torch.nn.Parameter):
        return f"its weight is a {type(module.weight).__name__}"
    if isinstance(module, ours):
        return None
    return _why_taken(module, sorted(set(dir(ours)) - set(dir(base))))


def _why_taken(module: Module, names: list[str]) -> str | None:
    """Our class's attributes must not hide the module's, or be hidden by them."""
    return next((f"it has its own {name}" for name in names if hasattr(module, name)), None)


def _tie_note(head: str) -> str:
    return f"shared with the output head {head}, which needs {_HEAD_BITS} bits"


def _bits_for(
    module: Module, bits: int, holders: dict[int, list[Holder]]
) -> tuple[int | None, str]:
    """Every holder of a table must be able to use it quantized, so that the tie survives."""
    note = ""
    if id(module.weight) not in holders:
        return None, "not quantized: its weight is computed from other tensors"
    for name, holder, attribute in holders[id(module.weight)]:
        is_head = type(holder) is torch.nn.Linear and "forward" not in vars(holder)
        is_table = isinstance(holder, BASES) and not _why_left_alone(holder)
        if attribute != "weight" or not (is_head or is_table):
            return None, f"not quantized: {f'{name}.{attribute}'.lstrip('.')} is the same tensor"
        if reason := why_not_quantizable(holder) or _why_taken(holder, HOLDER_NAMES):
            return None, f"not quantized: {reason}"
        if is_head:
            bits, note = _HEAD_BITS, _tie_note(name)
    return bits, note
