"""Builds a table's gradient in the layout that the user asked for."""

from typing import Any

import torch
from torch import Tensor

from .._compat import holds_data, is_being_compiled, is_exporting, is_in_control_flow
from ..backends.types import Bags
from ..checks import check_choice
from .deferred import DeferredGradient, Transposition, allow_subclass_gradients

GRAD_LAYOUTS = ("dense", "rows", "coo")
# Marks a layout in a compiled graph whose backward may return a tensor subclass.
_DEFERRED = "deferred "
ALL_LAYOUTS = (*GRAD_LAYOUTS, _DEFERRED + "rows", _DEFERRED + "coo")


def check_grad_layout(op: str, grad_layout: str) -> None:
    if grad_layout not in ALL_LAYOUTS:
        check_choice(op, "grad_layout", grad_layout, GRAD_LAYOUTS)


def layout_for_graph(grad_layout: str, table: Any) -> str:
    """What an operator's function passes on as its layout. Only torch.compile changes it."""
    if (
        grad_layout in ("rows", "coo")
        and torch.compiler.is_dynamo_compiling()
        and not is_exporting()
        and table.requires_grad
        and torch.is_grad_enabled()
        and not is_in_control_flow()
    ):
        allow_subclass_gradients()
        return _DEFERRED + grad_layout
    return grad_layout


def sparse_gradient(
    grad_layout: str,
    shape: torch.Size,
    dtype: torch.dtype,
    vectors: Tensor,
    weights: Tensor | None,
    bags: Bags,
) -> Tensor | None:
    """Returns None where the gradient must be dense: to be differentiated, batched or traced."""
    tensors = [tensor for tensor in (vectors, weights, bags.ids) if tensor is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    has_data = all(map(holds_data, tensors))
    if not has_data and not (grad_layout.startswith(_DEFERRED) and is_being_compiled(vectors)):
        return None
    part = Transposition(vectors, weights, bags)
    layout = grad_layout.removeprefix(_DEFERRED)
    return DeferredGradient.build(layout, shape, dtype, [part])
