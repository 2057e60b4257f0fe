"""Fast, exact embedding lookup, take_along_axis and einsum for PyTorch."""

from . import nn, optim
from .gradients.row_grad import RowGrad
from .ops.bag import embedding_bag
from .ops.einsum import einsum
from .ops.log_softmax import log_softmax_take
from .ops.lookup import embedding_lookup
from .ops.take import take_along_axis
from .ops.validate import validate
from .quantized.quantize import quantize
from .quantized.table import QuantizedTable

__all__ = [
    "QuantizedTable",
    "RowGrad",
    "einsum",
    "embedding_bag",
    "embedding_lookup",
    "log_softmax_take",
    "nn",
    "optim",
    "quantize",
    "take_along_axis",
    "validate",
]
