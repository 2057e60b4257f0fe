"""RowGrad: a table-shaped gradient that stores only the rows that were looked up."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._compat import (
    AMP_UNSCALE,
    TO_COPY,
    OpOverload,
    aliased_arguments,
    hidden_from_dynamo,
    make_wrapper_subclass,
    no_torch_function,
    tree_map_only,
)
from .row_store import RowStore

aten = torch.ops.aten


class RowGrad(Tensor):
    """The gradient of a table under grad_layout="rows".

    Any torch function gives what it would for the dense gradient. Adding two, scaling, norms,
    clipping, unscaling and zeroing cost only as much as the stored rows. Writing to it in any other
    way, or taking a view of it, fills it in densely until it is next zeroed.
    """

    __torch_function__ = no_torch_function
    store: RowStore

    def __new__(cls, store: RowStore) -> "RowGrad":
        grad = make_wrapper_subclass(cls, store.shape, dtype=store.dtype, device=store.device)
        grad.store = store
        return grad

    def to_dense(self, dtype: torch.dtype | None = None, **_: Any) -> Tensor:  # type: ignore[override]
        """A new ordinary tensor with the same values."""
        store = self.store
        return store.read_dense().to(dtype or self.dtype, copy=store.dense is not None)

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """A coalesced COO tensor with one entry per stored row."""
        return (
            self.to_dense().to_sparse(*args, **kwargs) if args or kwargs else self.store.to_sparse()
        )

    # These would read the wrapper's own storage, which is empty.

    def numpy(self, *, force: bool = False) -> Any:
        return self.store.become_dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.store.read_dense().tolist()

    def __dlpack__(self, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.store.become_dense().__dlpack__(**kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowGrad":
        return RowGrad(self.store.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        stored = "dense" if self.store.dense is not None else len(self.store.row_sums().rows)
        return f"RowGrad(size={tuple(self.shape)}, rows={stored}, dtype={self.dtype})"

    @property
    def data(self) -> Tensor:
        return RowGrad(self.store)

    @data.setter
    def data(self, value: Tensor) -> None:
        store = value.store if isinstance(value, RowGrad) else RowStore.of_dense(value)
        Tensor.data.__set__(self, RowGrad(store))  # type: ignore[attr-defined]
        self.store = store

    def __coerce_same_metadata_as_tangent__(self, *_: Any) -> Tensor:
        """A compiled backward that was traced for an ordinary gradient asks for one here."""
        return self.to_dense()

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = _HANDLERS.get(op)
        result = NotImplemented if handler is None else handler(op, *args, **kwargs)
        return _run_densely(op, args, kwargs) if result is NotImplemented else result


def _run_densely(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    kept = [arg for arg in aliased_arguments(op, args, kwargs) if isinstance(arg, RowGrad)]
    wrappers = {id(grad.store.become_dense()): grad for grad in kept}
    if torch.Tag.inplace_view in op.tags and kept:
        raise RuntimeError(f"{op} cannot reshape a RowGrad in place. Call to_dense() first.")
    args, kwargs = tree_map_only(RowGrad, lambda grad: grad.store.read_dense(), (args, kwargs))
    return tree_map_only(Tensor, lambda out: wrappers.get(id(out), out), op(*args, **kwargs))


# A handler returns NotImplemented for the cases that it cannot keep sparse.
_HANDLERS: dict[OpOverload, Callable[..., Any]] = {}


def _handles(*ops: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _is_sparse(value: Any) -> bool:
    return isinstance(value, RowGrad) and value.store.dense is None


def _is_in_place(op: OpOverload) -> bool:
    return op.overloadpacket.__name__.endswith("_")


def _target(op: OpOverload, grad: RowGrad) -> RowGrad:
    return grad if _is_in_place(op) else RowGrad(grad.store.copy())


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
def _clone(op: OpOverload, grad: RowGrad, **_: Any) -> RowGrad:
    return RowGrad(grad.store.copy())


@_handles(TO_COPY)
def _convert(op: OpOverload, grad: RowGrad, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype, device = dtype or grad.dtype, device or grad.device
    if not (_is_sparse(grad) and dtype.is_floating_point and grad.is_floating_point()):
        return NotImplemented
    return NotImplemented if device.type == "meta" else RowGrad(grad.store.converted(dtype, device))


@_handles(aten.new_empty_strided.default)
def _new_like(op: OpOverload, grad: RowGrad, shape: Any, strides: Any, **options: Any) -> Any:
    """Autograd copies a gradient that someone else holds, such as a hook, by this and copy_."""
    dtype, device = options.get("dtype") or grad.dtype, options.get("device") or grad.device
    if (tuple(shape), dtype, device) != (grad.shape, grad.dtype, grad.device):
        return NotImplemented
    return RowGrad(RowStore(grad.shape, dtype, device))


def _match(first: Tensor, second: Any) -> bool:
    return isinstance(second, Tensor) and (first.shape, first.dtype, first.device) == (
        second.shape,
        second.dtype,
        second.device,
    )


@_handles(aten.copy_.default)
def _copy(op: OpOverload, target: Tensor, source: Tensor, *_: Any) -> Any:
    if not (isinstance(target, RowGrad) and isinstance(source, RowGrad) and _match(target, source)):
        return NotImplemented
    if _is_sparse(target) and _is_sparse(source):
        target.store.terms = list(source.store.terms)
        return target
    target.store.covers_all_rows = source.store.covers_all_rows
    return NotImplemented


@_handles(aten.zero_.default)
def _zero(op: OpOverload, grad: RowGrad) -> RowGrad:
    grad.store.zero()
    return grad


@_handles(aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor)
def _add(op: OpOverload, first: Tensor, second: Any, alpha: Any = 1) -> Any:
    factor = _as_number(-alpha if "sub" in op.__name__ else alpha, first)
    if not _match(first, second) or factor is None or not math.isfinite(factor):
        return NotImplemented
    if isinstance(first, RowGrad) and not isinstance(second, RowGrad):
        if second.is_sparse and second.sparse_dim() == 1:
            second = RowGrad(RowStore.of_sparse(second))
        elif _is_in_place(op):
            first.store.covers_all_rows = True
    if not _is_sparse(second):
        return NotImplemented
    addend = second.store.copy()
    addend.scale(factor)
    if isinstance(first, RowGrad) and _is_sparse(first):
        total = _target(op, first)
        total.store.add_terms(addend.terms)
        return total
    if first.is_sparse:
        return op(first, second.to_sparse(), alpha=alpha)
    result = first if _is_in_place(op) else first.clone()
    rows, values = addend.compact()
    dense = result.store.become_dense() if isinstance(result, RowGrad) else result
    dense.index_add_(0, rows, values.to(dense.dtype))
    return result


@_handles(aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar, aten.mul_.Scalar)
@_handles(aten.div.Tensor, aten.div_.Tensor, aten.div.Scalar, aten.div_.Scalar)
@_handles(aten.neg.default, aten.neg_.default)
def _scale(op: OpOverload, grad: Any, by: Any = -1) -> Any:
    if op is aten.mul.Tensor and not isinstance(grad, RowGrad):
        grad, by = by, grad
    factor = _as_number(by, grad) if _is_sparse(grad) else None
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
    if not _is_sparse(grad) or op(zero, *args, **kwargs) != 0:
        return NotImplemented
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
    **options: Any,
) -> Any:
    covers_all_axes = not dim or len({axis % grad.dim() for axis in dim}) == grad.dim()
    if not _is_sparse(grad) or order < 0 or not covers_all_axes:
        return NotImplemented
    if order == 2:
        norm = grad.store.norm()
    else:
        values = grad.store.compact()[1]
        norm = op(values if values.numel() else values.new_zeros(1), order)
    norm = norm.to((options.get("dtype") or grad.dtype).to_real())
    return norm.view([1] * grad.dim()) if keepdim else norm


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
    _packet = getattr(aten, f"_foreach_{_name}")
    _overloads = [getattr(_packet, name) for name in _packet.overloads() if "out" not in name]
    _handles(*_overloads)(_for_each(_single))
