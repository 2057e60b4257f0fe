"""RowGrad: a table-shaped gradient that stores only the rows that were looked up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import (
    OpOverload,
    aliased_arguments,
    guard_data_pointer,
    hidden_from_dynamo,
    make_wrapper_subclass,
    no_torch_function,
    tree_map_only,
)
from .row_store import RowStore

# Filled by handlers.py. A handler returns NotImplemented for the cases that it leaves to torch.
HANDLERS: dict[OpOverload, Callable[..., Any]] = {}


class RowGrad(Tensor):
    """The gradient of a table under grad_layout="rows".

    Any torch function gives what it would for the dense gradient. Adding two, scaling, norms,
    clipping, unscaling and zeroing cost only as much as the stored rows. Writing to it in any other
    way, or taking a view of it, fills it in densely until it is next zeroed.
    """

    __torch_function__ = no_torch_function
    store: RowStore

    def __new__(cls, store: RowStore) -> "RowGrad":
        # torch refuses an inference tensor as the view of an ordinary one.
        if torch.is_inference_mode_enabled() and (
            store.dense is None or not store.dense.is_inference()
        ):
            with torch.inference_mode(False):
                return cls(store)
        grad = make_wrapper_subclass(
            cls, store.shape, store.strides, dtype=store.dtype, device=store.device
        )
        guard_data_pointer(grad)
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

    def data_ptr(self) -> int:
        return self.store.become_dense().data_ptr()

    def share_memory_(self) -> "RowGrad":
        self.store.become_dense().share_memory_()
        return self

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
        handler = HANDLERS.get(op)
        result = NotImplemented if handler is None else handler(op, *args, **kwargs)
        return run_densely(op, args, kwargs) if result is NotImplemented else result


def run_densely(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    kept = [arg for arg in aliased_arguments(op, args, kwargs) if isinstance(arg, RowGrad)]
    if torch.Tag.inplace_view in op.tags and kept:
        raise RuntimeError(f"{op} cannot reshape a RowGrad in place. Call to_dense() first.")
    wrappers = {id(grad.store.become_dense()): grad for grad in kept}
    args, kwargs = tree_map_only(RowGrad, lambda grad: grad.store.read_dense(), (args, kwargs))
    return tree_map_only(Tensor, lambda out: wrappers.get(id(out), out), op(*args, **kwargs))
