"""convert: gives a model's embedding modules our classes.

A module stays the same object, so its hooks, attributes and every reference to it carry over.
"""

import functools
import logging
from typing import Any, TypeVar

import torch
from torch.nn import Module

from .. import nn
from ..checks import check_choice
from ..gradients.layouts import GRAD_LAYOUTS
from ..nn.tied_head import TiedHead
from ..quantized.quantize import quantize
from ..quantized.table import QuantizedTable
from .plan import Outcome, conversion_report, holders_of_tensors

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

    # All that can fail comes before the first change.
    changes = [o for o in report if o.converted and isinstance(o.module.weight, torch.Tensor)]
    classes = [_class_for(type(outcome.module), outcome.bits is not None) for outcome in changes]
    keys = [id(outcome.module.weight) for outcome in changes]
    wanted = {key: outcome for key, outcome in zip(keys, changes, strict=True) if outcome.bits}
    tables = {key: _quantized(outcome, group_size) for key, outcome in wanted.items()}
    holders = holders_of_tensors(model)

    for outcome, kind, key in zip(changes, classes, keys, strict=True):
        module: Any = outcome.module
        if outcome.bits:
            del module.weight
        module.__class__ = kind
        if outcome.bits:
            module.weight = tables[key]
        elif grad_layout is not None:
            module.grad_layout = grad_layout
    for key, outcome in wanted.items():
        head: Any
        for _, head, _ in holders[key]:
            if type(head) is torch.nn.Linear:
                del head.weight
                head.__class__ = TiedHead
                TiedHead.tie_to(head, outcome.module)  # type: ignore[arg-type]
    _LOG.info("convert:\n%s", report)
    return model


def _quantized(outcome: Outcome, group_size: int | None) -> QuantizedTable:
    try:
        return quantize(outcome.module.weight, outcome.bits, group_size)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"convert: in {outcome.name or 'the model'}, {error}") from None


def _class_for(kind: type, quantized: bool) -> type:
    """Our class, or for a user's subclass one that also has its methods."""
    is_bag = issubclass(kind, torch.nn.EmbeddingBag)
    floats: type = nn.EmbeddingBag if is_bag else nn.Embedding
    codes: type = nn.QuantizedEmbeddingBag if is_bag else nn.QuantizedEmbedding
    if kind in (floats, torch.nn.Embedding, torch.nn.EmbeddingBag):
        return codes if quantized else floats
    if issubclass(kind, floats) and not quantized:
        return kind
    return _mixed(
        vars(kind).get("_converted_from", kind), codes if quantized else floats, quantized
    )


@functools.cache
def _mixed(kind: type, ours: type, quantized: bool) -> type:
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _restore, (kind, quantized), module.__getstate__()

    members = {"__reduce_ex__": reduce, "_converted_from": kind}
    return type(kind.__name__, (ours, kind) if quantized else (kind, ours), members)


def _restore(kind: type, quantized: bool) -> Module:
    """Pickles name this function, since they cannot name a class that was made at run time."""
    return object.__new__(_class_for(kind, quantized))
