"""Modules around the operators."""

from .collection import EmbeddingBagCollection
from .embedding import Embedding, EmbeddingBag
from .take import TakeAlongAxis

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "TakeAlongAxis"]
