"""The torch operations that a RowGrad performs on its stored rows alone."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._compat import AMP_UNSCALE, TO_COPY, OpOverload, foreach_overloads
from .row_grad import HANDLERS, RowGrad, run_densely
from .row_store import RowStore

aten = torch.ops.aten


def _handles(*ops: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _is_sparse(value: Any) -> bool:
    return isinstance(value, RowGrad) and value.store.dense is None


def _is_in_place(op: OpOverload) -> bool:
    return op.overloadpacket.__name__.endswith("_")


def _target(op: OpOverload, grad: RowGrad) -> RowGrad:
    return grad if _is_in_place(op) else RowGrad(grad.store.copy())


def _on_filled(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """For gradients that were filled in: the result is a RowGrad, as it would be had they not."""
    covers_all_rows = any(isinstance(arg, RowGrad) and arg.store.covers_all_rows for arg in args)
    result = run_densely(op, args, kwargs)
    if not isinstance(result, RowGrad):
        result = RowGrad(RowStore.of_dense(result))
    result.store.covers_all_rows = covers_all_rows
    return result


def _stand_in(grad: Tensor) -> Tensor:
    """For questions about dtypes, which torch would otherwise ask of the dense gradient."""
    return torch.empty([1] * grad.dim(), dtype=grad.dtype, device="meta")


def _as_number(value: Any, grad: Tensor) -> float | None:
    """A real scalar that would leave the gradient's shape and dtype as they are."""
    if type(value) is Tensor and value.numel() == 1 and value.dim() <= grad.dim():
        keeps_dtype = torch.result_type(_stand_in(grad), value) == grad.dtype
        value = value.item() if keeps_dtype else None
    return float(value) if isinstance(value, Real) else None


@_handles(aten.detach.default, aten.alias.default)
def _alias(op: OpOverload, grad: RowGrad) -> RowGrad:
    return RowGrad(grad.store)


@_handles(aten.view.default)
def _view(op: OpOverload, grad: RowGrad, shape: Any) -> Any:
    """DTensor takes a view of the same shape whenever it wraps or unwraps a gradient."""
    return RowGrad(grad.store) if tuple(shape) == grad.shape else NotImplemented


@_handles(aten.clone.default)
def _clone(op: OpOverload, grad: RowGrad, memory_format: Any = None) -> Any:
    if not _is_sparse(grad):
        return _on_filled(op, grad, memory_format=memory_format)
    store = grad.store.copy()
    if memory_format not in (None, torch.preserve_format):
        store.strides = torch.empty(grad.shape, device="meta", memory_format=memory_format).stride()
    return RowGrad(store)


@_handles(TO_COPY)
def _convert(op: OpOverload, grad: RowGrad, **options: Any) -> Any:
    dtype, device = options.get("dtype") or grad.dtype, options.get("device") or grad.device
    if not (dtype.is_floating_point and grad.is_floating_point()) or device.type == "meta":
        return NotImplemented
    if not _is_sparse(grad):
        return _on_filled(op, grad, **options)
    converted = RowGrad(grad.store.converted(dtype, device))
    memory_format = options.get("memory_format")
    return converted if memory_format is None else _clone(op, converted, memory_format)


@_handles(aten.new_empty_strided.default)
def _new_like(op: OpOverload, grad: RowGrad, shape: Any, strides: Any, **options: Any) -> Any:
    """With copy_, how autograd copies a gradient that a hook holds, or gives it other strides."""
    dtype, device = options.get("dtype") or grad.dtype, options.get("device") or grad.device
    if (tuple(shape), dtype, device) != (grad.shape, grad.dtype, grad.device):
        return NotImplemented
    return RowGrad(RowStore(grad.shape, dtype, device, strides))


def _match(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


@_handles(aten.copy_.default)
def _copy(op: OpOverload, target: Tensor, source: Tensor, *_: Any) -> Any:
    if not (isinstance(target, RowGrad) and isinstance(source, RowGrad) and _match(target, source)):
        return NotImplemented
    target.store.covers_all_rows = source.store.covers_all_rows
    if _is_sparse(target) and _is_sparse(source):
        target.store.terms = list(source.store.terms)
        return target
    return NotImplemented


@_handles(aten.zero_.default)
def _zero(op: OpOverload, grad: RowGrad) -> RowGrad:
    grad.store.zero()
    return grad


@_handles(aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor)
def _add(op: OpOverload, first: Tensor, second: Any, alpha: Any = 1) -> Any:
    if not _match(first, second):
        return NotImplemented
    factor = _as_number(-alpha if "sub" in op.__name__ else alpha, first)
    if factor is None or not math.isfinite(factor):
        return NotImplemented
    if second.is_sparse and second.sparse_dim() == 1:
        second = RowGrad(RowStore.of_sparse(second))
    if not isinstance(second, RowGrad):
        if isinstance(first, RowGrad) and _is_in_place(op):
            first.store.covers_all_rows = True
        return NotImplemented
    if not _is_sparse(second):
        return (
            _on_filled(op, first, second, alpha=alpha)
            if isinstance(first, RowGrad)
            else NotImplemented
        )
    if first.is_sparse:
        return op(first, second.to_sparse(), alpha=alpha)
    addend = second.store.copy()
    addend.scale(factor)
    if not isinstance(first, RowGrad):
        return addend.add_to(first if _is_in_place(op) else first.clone())
    total = _target(op, first)
    if total.store.dense is None:
        total.store.add_terms(addend.terms)
    else:
        addend.add_to(total.store.dense)
    return total


@_handles(aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar, aten.mul_.Scalar)
@_handles(aten.div.Tensor, aten.div_.Tensor, aten.div.Scalar, aten.div_.Scalar)
@_handles(aten.neg.default, aten.neg_.default)
def _scale(op: OpOverload, grad: Any, *by: Any) -> Any:
    if op is aten.mul.Tensor and not isinstance(grad, RowGrad):
        grad, by = by[0], (grad,)
    if not isinstance(grad, RowGrad):
        return NotImplemented
    if not _is_sparse(grad):
        by_number = not (by and isinstance(by[0], Tensor) and by[0].numel() != 1)
        return _on_filled(op, grad, *by) if by_number else NotImplemented
    factor = _as_number(by[0], grad) if by else -1
    if factor is not None and "div" in op.__name__:
        factor = 1 / factor if factor else math.inf
    # Zero times a factor that is not finite is NaN, in every row.
    if factor is None or not abs(factor) <= torch.finfo(torch.float32).max:
        return NotImplemented
    scaled = _target(op, grad)
    scaled.store.scale(factor)
    return scaled


@_handles(
    aten.clamp.default, aten.clamp_.default, aten.nan_to_num.default, aten.nan_to_num_.default
)
@_handles(aten.clamp_min.default, aten.clamp_min_.default)
@_handles(aten.clamp_max.default, aten.clamp_max_.default)
def _map_elements(op: OpOverload, grad: RowGrad, *args: Any, **kwargs: Any) -> Any:
    zero = torch.zeros((), dtype=grad.dtype, device="cpu")
    if op(zero, *args, **kwargs) != 0:
        return NotImplemented
    if not _is_sparse(grad):
        return _on_filled(op, grad, *args, **kwargs)
    mapped = _target(op, grad)
    # nan_to_num's replacements for infinity depend on the dtype.
    dtype = grad.dtype if "nan_to_num" in op.__name__ else None
    mapped.store.map_rows(lambda values: op(values.to(dtype or values.dtype), *args, **kwargs))
    return mapped


@_handles(aten.linalg_vector_norm.default)
def _norm(
    op: OpOverload,
    grad: RowGrad,
    order: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    rank, dtype = grad.dim(), dtype or grad.dtype
    axes = sorted(axis + rank if axis < 0 else axis for axis in dim or range(rank))
    narrows = dtype != grad.dtype and torch.promote_types(dtype, grad.dtype) != dtype
    if not _is_sparse(grad) or order < 0 or axes != list(range(rank)) or narrows:
        return NotImplemented
    if order == 2:
        norm = grad.store.norm()
    else:
        values = grad.store.compact()[1]
        norm = op(values if values.numel() else values.new_zeros(1), order)
    norm = norm.to(dtype.to_real())
    return norm.view([1] * rank) if keepdim else norm


@_handles(AMP_UNSCALE)
def _unscale(op: OpOverload, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    def unscale(values: Tensor) -> Tensor:
        op([values], found_inf, inverse_scale)
        return values

    for grad in grads:
        if isinstance(grad, RowGrad) and _is_sparse(grad):
            grad.store.map_rows(unscale)
        else:
            unscale(grad.store.become_dense() if isinstance(grad, RowGrad) else grad)


def _for_each(single: Callable[..., Any]) -> Callable[..., Any]:
    def handler(op: OpOverload, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if op.__name__.endswith(".Tensor") and args[0].dim():
            return NotImplemented
        results = [
            single(tensor, *(arg[at] if isinstance(arg, list) else arg for arg in args), **kwargs)
            for at, tensor in enumerate(tensors)
        ]
        return None if _is_in_place(op) else results

    return handler


def _vector_norm(tensor: Tensor, order: Any = 2, dtype: Any = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, dtype=dtype)


_FOR_EACH: dict[str, Any] = {
    f"{name}{suffix}": getattr(Tensor, f"{name}{suffix}")
    for name in ("add", "sub", "mul", "div", "neg", "clamp_min", "clamp_max")
    for suffix in ("", "_")
} | {"zero_": Tensor.zero_, "norm": _vector_norm}
for _name, _single in _FOR_EACH.items():
    _handles(*foreach_overloads(_name))(_for_each(_single))
