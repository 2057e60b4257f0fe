"""take_along_axis: entries picked along one axis, and its transpose."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager
from ..backends import BY_DEVICE, backend_for, cpu
from ..backends.matrices import as_summable, from_summable
from ..checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dense,
    check_indices,
    check_int64,
    check_is_tensor,
    check_shape,
)
from ..indexing import MISSING, POLICIES, first_marked, resolve
from .operator import REFUSALS, Operator, Spec, batch_first, define_composite, is_final
from .out import write_out

_NAME = "take_along_axis"
_ARGUMENTS = "Tensor x, Tensor indices, int? axis=-1, bool broadcast=True, str out_of_range='error'"


def take_along_axis(
    x: Tensor,
    indices: Tensor,
    axis: int | None = -1,
    *,
    broadcast: bool = True,
    out_of_range: str = "error",
    out: Tensor | None = None,
) -> Tensor:
    """Picks the entries of `x` that `indices` name along `axis`.

    Args:
        x: A tensor of any dtype and strides.
        indices: Integers of any dtype, with the rank of `x`. Negative ones count from the end.
        axis: The axis to pick along, or None to flatten both tensors first.
        broadcast: If true, the other axes broadcast, as in NumPy. If false, the result has the
            shape of `indices`, which may be smaller than `x`, as in torch.gather.
        out_of_range: What other indices give: "error", "zero", "clamp" or "wrap".
        out: A tensor to write the result to, for inference.
    """
    if out is None:
        result = take.shortcut(x, indices, axis, broadcast, out_of_range)
        if result is not None:
            return result
    check_is_tensor(_NAME, x=x, indices=indices)
    if out is not None:
        return _take_out(x, indices, axis, broadcast, out_of_range, out=out)
    return take(x, indices, axis, broadcast, out_of_range)


def taken_shape(
    op: str, shape: Sequence[int], index_shape: Sequence[int], axis: int, broadcast: bool
) -> list[int]:
    rank = len(shape)
    if rank != len(index_shape) or rank == 0:
        raise ValueError(
            f"{op}: indices has shape {list(index_shape)}, but needs the same rank as the data, "
            f"of shape {list(shape)}, and at least one axis."
        )
    check_int64(op, "axis", axis)
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: axis is {axis}, but must be from {-rank} to {rank - 1}.")
    result = list(index_shape)
    for other in range(rank):
        have, want = shape[other], index_shape[other]
        if other == axis % rank or (broadcast and have == 1):
            continue
        if broadcast and want == 1:
            result[other] = have
        elif want != have if broadcast else want > have:
            need = f"{have} or 1" if broadcast else f"at most {have}"
            raise ValueError(
                f"{op}: indices has shape {list(index_shape)}, but its axis {other} must have "
                f"size {need} to fit data of shape {list(shape)}."
            )
    return result


def _check_indices(data: Tensor, indices: Tensor, broadcast: bool, out_of_range: str) -> None:
    check_dense(_NAME, "x", data)
    check_indices(_NAME, "indices", indices, data)
    check_choice(_NAME, "out_of_range", out_of_range, POLICIES)
    if not isinstance(broadcast, int):
        raise TypeError(f"{_NAME}: broadcast must be True or False, but is {broadcast!r}.")


def _flattened(x: Tensor, indices: Tensor, axis: int | None, *options: Any) -> tuple[Any, ...]:
    if axis is None:
        return x.reshape(-1), indices.reshape(-1), 0, *options
    return x, indices, axis, *options


def _batched_axis(axis: int) -> int:
    return axis if axis < 0 else axis + 1


class TakeAlongAxis(Operator):
    schema = f"take_along_axis({_ARGUMENTS}) -> Tensor"

    def check(
        self, x: Tensor, indices: Tensor, axis: int | None, broadcast: bool, out_of_range: str
    ) -> Sequence[int]:
        _check_indices(x, indices, broadcast, out_of_range)
        if axis is None:
            return [indices.numel()]
        return taken_shape(_NAME, x.shape, indices.shape, axis, broadcast)

    def compute(self, *args: Any) -> Tensor:
        return backend_for(args[0]).take(*_flattened(*args))

    def shortcut(  # type: ignore[override]
        self,
        x: Tensor,
        indices: Tensor,
        axis: Any = -1,
        broadcast: bool = True,
        out_of_range: str = "error",
    ) -> Tensor | None:
        if not (is_eager(x, indices) and x.is_cpu and BY_DEVICE["cpu"] is cpu):
            return None
        if type(axis) is not int or type(broadcast) is not bool:
            return None
        try:
            if x.requires_grad and torch.is_grad_enabled():
                return self.function.apply(x, indices, axis, broadcast, out_of_range, cpu.take)
            return cpu.take_kernel(x, indices, axis, broadcast, POLICIES[out_of_range])
        except REFUSALS:
            return None

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        if not isinstance(error, IndexError):
            return error
        x, indices, axis = args[:3]
        size = x.numel() if axis is None else x.shape[axis]
        refused = resolve(indices, size, "error", counts_from_end=True) == MISSING
        where = "x" if axis is None else f"axis {axis} of x"
        valid = f"takes indices {-size} to {size - 1}" if size else "is empty"
        found, _ = first_marked("indices", indices, refused)
        return IndexError(f"{_NAME}: {found}, but {where} {valid}.")

    def backward(
        self, grad: Tensor, needs: Sequence[bool], x: Spec, indices: Tensor, axis: Any, *rest: Any
    ) -> list[Tensor]:
        transpose: Any = take_transpose
        if is_final(grad, indices):
            is_float = grad.dtype in FLOAT_DTYPES
            transpose = backend_for(grad).take_transpose if is_float else take_transpose.compute
        if axis is not None:
            return [transpose(grad, indices, x.shape, axis, *rest)]
        flat = transpose(grad, indices.reshape(-1), [x.shape.numel()], 0, *rest)
        return [flat.view(x.shape)]

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        x, indices, axis, broadcast, out_of_range = args
        # An axis of 1 keeps the gradient of a shared x from being expanded over the batch.
        x = batch_first(x, dims[0], 1 if broadcast or axis is None else size)
        indices = batch_first(indices, dims[1], size)
        if axis is None:
            x, indices = (t.unsqueeze(-1).flatten(1) for t in (x, indices))
            return self(x, indices, 1, True, out_of_range), 0
        taken_shape(_NAME, x.shape[1:], indices.shape[1:], axis, broadcast)
        return self(x, indices, _batched_axis(axis), broadcast, out_of_range), 0


class TakeTranspose(Operator):
    schema = (
        "_take_transpose(Tensor values, Tensor indices, SymInt[] shape, int axis, bool broadcast, "
        "str out_of_range) -> Tensor"
    )

    def check(
        self, values: Tensor, indices: Tensor, shape: Sequence[int], axis: int, *options: Any
    ) -> Sequence[int]:
        _check_indices(values, indices, *options)
        taken = taken_shape(_NAME, shape, indices.shape, axis, options[0])
        check_shape(_NAME, "the gradient", values, taken)
        return shape

    def compute(
        self, values: Tensor, indices: Tensor, shape: Sequence[int], axis: int, *options: Any
    ) -> Tensor:
        real, real_shape = as_summable(values), shape
        if values.is_complex():
            axis, real_shape = axis % len(shape), [*shape, 2]
            indices = indices.unsqueeze(-1).expand(*indices.shape, 2)
        sums = backend_for(values).take_transpose(real, indices, real_shape, axis, *options)
        return from_summable(sums, shape, values.dtype)

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor]:
        return [take(grad, args[1], *args[3:])]

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        values, indices, shape, axis, *options = args
        values, indices = batch_first(values, dims[0], size), batch_first(indices, dims[1], size)
        return self(values, indices, [size, *shape], _batched_axis(axis), *options), 0


take = TakeAlongAxis()
take_transpose = TakeTranspose()


def _take_out(*args: Any, out: Tensor) -> Tensor:
    def compute_into(*args: Any) -> bool:
        return backend_for(out).take_into(*_flattened(*args), out)  # type: ignore[call-arg]

    return write_out(_NAME, take, compute_into, out, *take.all_arguments(*args))


define_composite(f"take_along_axis.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)", _take_out)
