"""Models read their embedding's `weight` directly, so a quantized table stands in for a tensor."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import tree_leaves, tree_map_only

# These work on the dequantized table. `data` is left out, since writes to it would be lost.
_METHODS = (
    *("bfloat16", "clone", "contiguous", "detach", "double", "float", "half", "type_as"),
    *("expand", "flatten", "permute", "repeat", "reshape", "t", "transpose", "unsqueeze", "view"),
    *("chunk", "index_select", "matmul", "mean", "narrow", "norm", "split", "sum"),
    *("abs", "add", "div", "max", "min", "mm", "mul", "pow", "squeeze", "std", "sub", "var"),
    *("numpy", "tolist"),
    *(f"__{side}{op}__" for op in ("add", "sub", "mul", "truediv", "matmul") for side in ("", "r")),
    *("__neg__", "__pow__"),
)


class TensorLike:
    """A read-only tensor, whose values a subclass computes when they are needed."""

    requires_grad = False
    grad = None
    shape: torch.Size

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    def _rows(self, index: Any) -> Tensor:
        """`self.dequantize()[index]` for an index into the first axis, reading only those rows."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        in_place = name.endswith("_") and not name.endswith("__")
        written = [kwargs.get("out"), *([*args[:1], kwargs.get("tensor")] if in_place else [])]
        if any(map(_is_table, tree_leaves(written, _is_table))):
            raise TypeError(f"{cls.__name__}: {name} would change the table, which is read-only.")
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs), _is_table)
        return function(*args, **kwargs)

    def __getitem__(self, index: Any) -> Tensor:
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if not (_names_rows(first) and all(map(_is_basic, others))):
            return self.dequantize()[index]
        rows = self._rows(first)
        return rows[(slice(None),) * (rows.dim() - self.dim() + 1) + tuple(others)]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.dequantize())

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        return self.dequantize().T


def _is_table(value: Any) -> bool:
    return isinstance(value, TensorLike)


def _names_rows(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dtype in (torch.int32, torch.int64)
    return isinstance(index, slice) or type(index) is int


def _is_basic(index: Any) -> bool:
    return index is None or index is ... or isinstance(index, slice) or type(index) is int


def _on_values(name: str) -> Callable[..., Any]:
    def method(table: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return getattr(table.dequantize(), name)(*args, **kwargs)

    return method


for _name in _METHODS:
    setattr(TensorLike, _name, _on_values(_name))
