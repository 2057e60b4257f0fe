"""Carries a sparse gradient out of a compiled backward graph.

A graph's outputs have static shapes, so the graph does not group the ids. It returns what the
grouping needs inside a DeferredGradient, and torch's call to rebuild that subclass from real
tensors builds the RowGrad instead. Since this is an ordinary gradient to autograd, hooks,
torch.autograd.grad and tables that are not leaves behave as they do in eager mode.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import (
    TO_COPY,
    hidden_from_dynamo,
    holds_data,
    make_wrapper_subclass,
    no_torch_function,
    tree_map_only,
)
from ..backends.types import Bags, accumulator_of
from ..checks import FLOAT_DTYPES
from .row_grad import RowGrad
from .row_store import RowStore

aten = torch.ops.aten
_COPIES = (aten.detach.default, aten.alias.default, aten.clone.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.neg.default)


class Transposition(NamedTuple):
    """The arguments of one bag_transpose that has not been computed."""

    vectors: Tensor
    weights: Tensor | None
    bags: Bags


class _Traceable(Tensor):
    __torch_function__ = no_torch_function

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)})"

    def _stable_hash_for_caching(self) -> str:
        return type(self).__name__


class _Marker(_Traceable):
    empty: Tensor

    def __new__(cls, empty: Tensor) -> "_Marker":
        marker = make_wrapper_subclass(cls, (0,), dtype=empty.dtype, device=empty.device)
        marker.empty = empty
        return marker

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["empty"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "_Marker":
        return _Marker(tensors["empty"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _Marker(op(args[0].empty))


_MARKER = _Marker(torch.empty(0, dtype=torch.float32, device="cpu"))


def allow_subclass_gradients() -> None:
    """AOTAutograd handles subclass gradients only in a graph with a subclass input: adds one."""
    _MARKER.detach()


class DeferredGradient(_Traceable):
    grad_layout: str
    parts: list[Transposition]

    @staticmethod
    def build(
        grad_layout: str, shape: Sequence[int], dtype: torch.dtype, parts: Sequence[Transposition]
    ) -> Tensor:
        """The sum of `parts`: a RowGrad or COO tensor if they hold data, and deferred if not."""
        device = parts[0].vectors.device
        if holds_data(parts[0].vectors):
            store = RowStore(torch.Size(shape), dtype, device)
            for part in parts:
                store.add_transposed(*part)
            return RowGrad(store) if grad_layout == "rows" else store.to_sparse()
        deferred = make_wrapper_subclass(DeferredGradient, shape, dtype=dtype, device=device)
        deferred.grad_layout, deferred.parts = grad_layout, list(parts)
        for name, value in deferred.fields().items():
            setattr(deferred, name, value)
        return deferred

    def fields(self) -> dict[str, Any]:
        return {
            f"part{number}_{place}": value
            for number, (vectors, weights, bags) in enumerate(self.parts)
            for place, value in enumerate((vectors, weights, *bags))
        }

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        fields = self.fields()
        constants = [None if isinstance(value, Tensor) else value for value in fields.values()]
        names = [name for name, value in fields.items() if isinstance(value, Tensor)]
        return names, (self.grad_layout, self.dtype, tuple(zip(fields, constants, strict=True)))

    @staticmethod
    @hidden_from_dynamo
    def __tensor_unflatten__(tensors: dict[str, Tensor], meta: Any, shape: Any, _: Any) -> Tensor:
        grad_layout, dtype, fields = meta
        values: list[Any] = [tensors.get(name, constant) for name, constant in fields]
        step = 2 + len(Bags._fields)
        parts = [
            Transposition(values[at], values[at + 1], Bags(*values[at + 2 : at + step]))
            for at in range(0, len(values), step)
        ]
        return DeferredGradient.build(grad_layout, shape, dtype, parts)

    def traced_dense(self) -> Tensor:
        transpose = torch.ops.torch_lookup_ops._bag_transpose
        terms = [transpose(*part[:2], self.shape[0], self.dtype, *part.bags) for part in self.parts]
        return sum(terms[1:], terms[0])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (parts := _parts_after(op, *args, **kwargs)) is not None:
            terms = [arg for arg in args if isinstance(arg, cls)]
            layout = "rows" if any(term.grad_layout == "rows" for term in terms) else "coo"
            return cls.build(layout, terms[0].shape, kwargs.get("dtype") or terms[0].dtype, parts)
        args, kwargs = tree_map_only(cls, cls.traced_dense, (args, kwargs))
        return op(*args, **kwargs)


def _parts_after(op: Any, grad: Any, *rest: Any, **options: Any) -> list[Transposition] | None:
    """The parts of the result, for the derivatives that keep a RowGrad sparse in eager mode."""
    if not isinstance(grad, DeferredGradient):
        return None
    if op in _COPIES or (op is aten.view.default and tuple(rest[0]) == grad.shape):
        return grad.parts
    if op is aten.add.Tensor and not options and isinstance(rest[0], DeferredGradient):
        return grad.parts + rest[0].parts
    if op is TO_COPY:
        is_float = grad.dtype in FLOAT_DTYPES and options.get("dtype") in FLOAT_DTYPES
        return grad.parts if is_float and options.get("device") in (None, grad.device) else None
    if op in _SCALINGS and all(_is_real_scalar(factor) for factor in rest):
        precise = grad.dtype if grad.is_complex() else accumulator_of(grad.dtype)
        return [part._replace(vectors=op(part.vectors.to(precise), *rest)) for part in grad.parts]
    return None


def _is_real_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not value.is_complex()
    return not isinstance(value, complex)
