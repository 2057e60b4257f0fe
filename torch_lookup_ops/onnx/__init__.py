"""Makes torch.onnx.export write each of our operators as standard ones. Importing it is enough."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .._compat import decompose_if
from ..ops import collection, contract, contract_rows, log_softmax, lookup, renorm  # noqa: F401
from ..ops.operator import LIBRARY, NAMESPACE
from . import bags, products, select

FORMS: dict[str, Callable[..., Any]] = {
    "embedding_lookup": select.lookup,
    "take_along_axis": select.take,
    "_quantized_lookup": select.quantized_lookup,
    "_log_softmax_take": select.log_softmax_take,
    "_renorm_rows_": select.renorm_rows_,
    "_bag_sum": bags.bag_sum,
    "_bag_max": bags.bag_max,
    "_quantized_sum": bags.quantized_sum,
    "_quantized_max": bags.quantized_max,
    "_stack_ids": bags.stack_ids,
    "_contract": products.contract,
    "_contract_rows": products.contract_rows,
}


def _is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


for _name, _form in FORMS.items():
    _op = getattr(getattr(torch.ops, NAMESPACE), _name).default
    decompose_if(_is_exporting, _op, _form, LIBRARY)
