"""convert: gives a model's embedding modules our classes.

A module stays the same object, so its hooks, attributes and every reference to it carry over.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.nn import Module

from .._compat import attributes_of
from ..checks import check_choice
from ..gradients.layouts import GRAD_LAYOUTS
from ..nn.tied_head import TiedHead
from ..quantized.quantize import quantize
from ..quantized.table import QuantizedTable
from .classes import BASES, QUANTIZED, class_for
from .plan import Holder, Outcome, conversion_report, holders_of_tensors

_Model = TypeVar("_Model", bound=Module)
_LOG = logging.getLogger("torch_lookup_ops")


def convert(
    model: _Model,
    *,
    grad_layout: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
) -> _Model:
    """Moves every nn.Embedding and nn.EmbeddingBag of `model` onto our operators, in place.

    Parameters, ties, state_dict keys, hooks and training mode stay as they are. A module that may
    compute something else is left alone; `conversion_report` says which, and why. If this raises,
    the model is unchanged.

    Args:
        model: Any module. It is also the result.
        grad_layout: "dense", "rows" or "coo". By default each module keeps its own.
        bits: 8 or 4, to quantize the tables for serving. A Linear that is tied to a table shares
            the quantized table, which then has 8 bits.
        group_size: As in `quantize`.
    """
    report = conversion_report(model, bits=bits)
    if grad_layout is not None:
        check_choice("convert", "grad_layout", grad_layout, GRAD_LAYOUTS)
    if group_size is not None and bits is None:
        raise ValueError("convert: group_size is for quantizing, so it needs bits.")

    changes = [o for o in report if o.converted and not isinstance(o.module, QUANTIZED)]
    by_table = {id(outcome.module.weight): outcome for outcome in changes if outcome.bits}
    holders = holders_of_tensors(model)
    with _undone_on_failure(model):
        for key, outcome in by_table.items():
            _give_table(holders[key], _quantized(outcome, group_size))
        module: Any
        for module in (outcome.module for outcome in changes if not outcome.bits):
            module.__class__ = class_for(type(module), quantized=False)
            if grad_layout is not None:
                module.grad_layout = grad_layout
    _LOG.info("convert:\n%s", report)
    return model


@contextlib.contextmanager
def _undone_on_failure(model: Module) -> Iterator[None]:
    before = [(module, type(module), attributes_of(module)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, kind, held in before:
            object.__setattr__(module, "__class__", kind)
            object.__setattr__(module, "__dict__", held)
        raise


def _quantized(outcome: Outcome, group_size: int | None) -> QuantizedTable:
    try:
        return quantize(outcome.module.weight, outcome.bits, group_size)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"convert: in {outcome.name or 'the model'}, {error}") from None


def _give_table(holders: list[Holder], table: QuantizedTable) -> None:
    """The first embedding module stores the table, and the other holders are tied to it."""
    owner = next(holder.module for holder in holders if isinstance(holder.module, BASES))
    module: Any
    for _, module, _ in holders:
        kind = class_for(type(module), quantized=True) if isinstance(module, BASES) else TiedHead
        del module.weight
        module.__class__ = kind
        if module is owner:
            module.weight = table
        else:
            module._tie_to(owner)
