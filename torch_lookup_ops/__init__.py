"""Fast, exact embedding lookup, take_along_axis and einsum for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import data_parallel as data_parallel
from . import nn, optim
from . import onnx as onnx
from .conversion.convert import convert
from .conversion.plan import conversion_report
from .gradients.row_grad import RowGrad
from .ops.bag import embedding_bag
from .ops.einsum import einsum
from .ops.einsum_plan import einsum_plan
from .ops.log_softmax import log_softmax_take
from .ops.lookup import embedding_lookup
from .ops.rows import Rows
from .ops.take import take_along_axis
from .ops.validate import validate
from .quantized.quantize import quantize
from .quantized.table import QuantizedTable

if TYPE_CHECKING:
    from . import distributed as distributed

__all__ = [
    "QuantizedTable",
    "RowGrad",
    "Rows",
    "conversion_report",
    "convert",
    "einsum",
    "einsum_plan",
    "embedding_bag",
    "embedding_lookup",
    "log_softmax_take",
    "nn",
    "optim",
    "quantize",
    "take_along_axis",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name == "distributed":  # It is slow to import, and not every build of torch can.
        return importlib.import_module(f"{__name__}.distributed")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
