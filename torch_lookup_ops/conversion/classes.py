"""The class that convert gives a module."""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .. import nn
from ..nn.quantized import QuantizedEmbeddingBagCollection


class Family(NamedTuple):
    """A kind of module that convert knows, and our classes for it."""

    base: Any
    floats: Any
    quantized: Any


_FAMILIES = (
    Family(torch.nn.Embedding, nn.Embedding, nn.QuantizedEmbedding),
    Family(torch.nn.EmbeddingBag, nn.EmbeddingBag, nn.QuantizedEmbeddingBag),
    Family(nn.EmbeddingBagCollection, nn.EmbeddingBagCollection, QuantizedEmbeddingBagCollection),
)
BASES = tuple(family.base for family in _FAMILIES)
QUANTIZED = tuple(family.quantized for family in _FAMILIES)


def family_of(kind: type) -> Family:
    return next(family for family in _FAMILIES if issubclass(kind, family.base))


def class_for(kind: type, quantized: bool) -> type:
    """Our class, or for a user's subclass one that also has its methods."""
    family = family_of(kind)
    ours = family.quantized if quantized else family.floats
    if kind in family:
        return ours
    if issubclass(kind, ours):
        return kind
    return _mixed(vars(kind).get("_converted_from", kind), ours, quantized)


@functools.cache
def _mixed(kind: type, ours: type, quantized: bool) -> type:
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _restore, (kind, quantized), module.__getstate__()

    members = {"__reduce_ex__": reduce, "_converted_from": kind}
    return type(kind.__name__, (ours, kind) if quantized else (kind, ours), members)


def _restore(kind: type, quantized: bool) -> Module:
    """Pickles name this function, since they cannot name a class that was made at run time."""
    return object.__new__(class_for(kind, quantized))
