"""Modules around the operators."""

from .collection import EmbeddingBagCollection
from .einsum import Einsum
from .embedding import Embedding, EmbeddingBag
from .quantized import QuantizedEmbedding, QuantizedEmbeddingBag
from .take import TakeAlongAxis

__all__ = [
    "Einsum",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "QuantizedEmbedding",
    "QuantizedEmbeddingBag",
    "TakeAlongAxis",
]
