"""log_softmax_take: the log-probabilities of labels, and its gradient."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager, is_known, may_hold
from ..backends import BY_DEVICE, backend_for, cpu
from ..backends.types import Labels, accumulator_of
from ..checks import (
    check_dense,
    check_floats,
    check_indices,
    check_int64,
    check_is_tensor,
    check_shape,
)
from ..indexing import MISSING, PADDING, first_marked, resolve
from .operator import REFUSALS, Operator, batch_first, define_composite, is_final
from .take import take

_NAME = "log_softmax_take"
_COLDEST, _HOTTEST = 1e-30, 1e30  # A temperature's reciprocal must be an ordinary float32.
_ARGUMENTS = "Tensor logits, Tensor indices, int axis, float temperature, SymInt ignore_index"


def log_softmax_take(
    logits: Tensor,
    indices: Tensor,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    """`take_along_axis(log_softmax(logits / temperature, axis), indices, axis)`, in one pass.

    Nothing of the logits' size is allocated but their gradient. Half-precision logits give a
    float32 result.

    Args:
        logits: A float32, float64, float16 or bfloat16 tensor of any strides.
        indices: Labels, of any integer dtype. They may lack `axis`; the result then lacks it too.
        axis: The axis of the classes.
        temperature: A number from 1e-30 to 1e30 that divides the logits.
        ignore_index: A label that gives 0 and no gradient. Other negative labels are refused.
    """
    if (result := _shortcut(logits, indices, axis, temperature, ignore_index)) is not None:
        return result
    check_is_tensor(_NAME, logits=logits, indices=indices)
    if isinstance(logits, torch.fx.Proxy):
        return _OP(logits, indices, axis, temperature=temperature, ignore_index=ignore_index)
    if not isinstance(temperature, (float, int, Real, torch.SymFloat)):
        raise TypeError(f"{_NAME}: temperature must be a number, but is {temperature!r}.")
    check_int64(_NAME, "axis", axis)
    check_int64(_NAME, "ignore_index", ignore_index)
    return _take_labels(logits, indices, axis, float(temperature), ignore_index)[0]


def _is_in_order(logits: Tensor, indices: Tensor, axis: int) -> bool:
    """Whether the primitives can take the tensors as they are, but for the labels' last axis."""
    positions = logits.shape[:-1]
    return axis in (-1, len(positions)) and indices.shape[: len(positions)] == positions


def _take_in_order(logits: Tensor, indices: Tensor, _: int, *options: Any) -> tuple[Tensor, Tensor]:
    labels = _with_axis(indices, logits, -1)
    values, norms = backend_for(logits).log_softmax_take(logits, Labels(labels, *options))
    return (values if labels is indices else values.squeeze_(-1)), norms


def _with_axis(tensor: Tensor, logits: Tensor, axis: int) -> Tensor:
    return tensor if tensor.dim() == logits.dim() else tensor.unsqueeze(axis)


def _check_axis(rank: int, axis: int) -> None:
    if not -rank <= axis < rank:
        raise ValueError(f"{_NAME}: axis is {axis}, but must be from {-rank} to {rank - 1}.")


def _result_shape(
    logits: Tensor, indices: Tensor, axis: int, temperature: float, ignore_index: int
) -> list[int]:
    check_dense(_NAME, "logits", logits)
    check_floats(_NAME, "logits", logits)
    check_indices(_NAME, "indices", indices, logits)
    if not _COLDEST <= temperature <= _HOTTEST:
        raise ValueError(f"{_NAME}: temperature is {temperature}, but must be from 1e-30 to 1e30.")
    rank, shape = logits.dim(), list(indices.shape)
    if rank == 0 or len(shape) not in (rank, rank - 1):
        raise ValueError(
            f"{_NAME}: indices has shape {shape} and logits {list(logits.shape)}, but logits "
            "needs an axis of classes, and indices the same rank or one less."
        )
    _check_axis(rank, axis)
    positions = list(logits.shape)
    if len(shape) == rank:
        positions[axis] = 1
    else:
        del positions[axis]
    for at, size in enumerate(positions):
        if is_known(size == 1):
            continue
        if not (is_known(shape[at] == 1) or may_hold(shape[at] == size)):
            raise ValueError(
                f"{_NAME}: indices has shape {list(indices.shape)}, but its axis {at} must have "
                f"size {size} or 1 to fit logits of shape {list(logits.shape)}."
            )
        shape[at] = size
    return shape


class _Positions:
    """Views with the axes that tell positions apart first, and all else as one last axis.

    Where logits broadcast against the labels, a position has more labels, so that it is read once.
    """

    def __init__(self, logits: Tensor, indices: Tensor, axis: int) -> None:
        self.logits, self.axis = logits, axis % logits.dim()
        sizes = _with_axis(indices, logits, axis).shape
        self.shape = list(sizes)
        first, last = [], [self.axis]
        for other, size in enumerate(logits.shape):
            if other != self.axis and is_known(size == 1) and not is_known(sizes[other] == 1):
                last.append(other)
            elif other != self.axis:
                first.append(other)
                self.shape[other] = size
        self.order, self.count = first + last, len(first)
        self.in_place = self.count == self.axis == logits.dim() - 1

    def of_classes(self, tensor: Tensor) -> Tensor:
        return tensor if self.in_place else tensor.permute(self.order).flatten(self.count)

    def of_labels(self, tensor: Tensor) -> Tensor:
        tensor = _with_axis(tensor, self.logits, self.axis)
        fits = list(tensor.shape) == self.shape
        return self.of_classes(tensor if fits else tensor.expand(self.shape))

    def restore(self, values: Tensor, has_axis: bool) -> Tensor:
        if not self.in_place:
            values = values.view([self.shape[axis] for axis in self.order])
            values = values.movedim(tuple(range(len(self.order))), self.order).contiguous()
        # detach: autograd forbids in-place changes to a view that a custom function returns.
        return (values if has_axis else values.squeeze(self.axis)).detach()


class _Softmax:
    """Forward and second derivatives, in operators that can be differentiated in their turn."""

    def __init__(
        self, logits: Tensor, indices: Tensor, axis: int, temperature: float, ignore_index: int
    ) -> None:
        self.logits, self.axis, self.temperature = logits, axis, temperature
        self.has_axis = indices.dim() == logits.dim()
        labels = _with_axis(indices, logits, axis)
        self.classes = resolve(labels, logits.shape[axis], "error", 0, ignore_index)
        unwanted = self._per_position(self.classes != PADDING) == 0
        wide = logits.to(accumulator_of(logits.dtype)).masked_fill(unwanted, 0)
        if not is_known(logits.shape[axis] == 0):  # Dividing first would round the gaps away.
            wide = wide - wide.detach().amax(axis, keepdim=True)
        self.probabilities = (wide / temperature).softmax(axis)

    def slope(self, direction: Tensor) -> Tensor:
        """The change in the result, as the logits move in `direction`."""
        change = take(self._centred(direction), self.classes, self.axis, True, "zero")
        change = change.masked_fill(self.classes == PADDING, 0)
        return change if self.has_axis else change.squeeze(self.axis)

    def curvature(self, upstream: Tensor, direction: Tensor) -> Tensor:
        """The change in the gradient, likewise."""
        upstream = _with_axis(upstream, self.logits, self.axis)
        total = self._per_position(upstream.masked_fill(self.classes == PADDING, 0))
        change = self.probabilities * self._centred(direction) * (-total / self.temperature)
        return change.to(self.logits.dtype)

    def _centred(self, direction: Tensor) -> Tensor:
        mean = (self.probabilities * direction).sum(self.axis, keepdim=True)
        return (direction - mean) / self.temperature

    def _per_position(self, tensor: Tensor) -> Tensor:
        shared = [axis for axis, size in enumerate(self.logits.shape) if is_known(size == 1)]
        return tensor.sum(list({*shared, self.axis % tensor.dim()}), keepdim=True)


def _batched(size: int, dims: Sequence[int | None], args: Sequence[Any]) -> list[Any]:
    """For vmap rules: every tensor with the batch first."""
    batched = [
        batch_first(arg, dim, size) if isinstance(arg, Tensor) else arg
        for arg, dim in zip(args, dims, strict=True)
    ]
    _check_axis(batched[0].dim() - 1, args[2])
    batched[2] += args[2] >= 0
    return batched


class TakeLabels(Operator):
    """The second result only saves the gradient a pass: derivatives come from the logits alone."""

    schema = f"_log_softmax_take({_ARGUMENTS}) -> (Tensor, Tensor)"
    check = staticmethod(_result_shape)

    def fake(self, *args: Any) -> tuple[Tensor, Tensor]:
        shape, (logits, indices, axis) = self.check(*args), args[:3]
        positions, dtype = _Positions(logits, indices, axis), accumulator_of(logits.dtype)
        norms = [*positions.of_classes(logits).shape[:-1], 2]
        return logits.new_empty(shape, dtype=dtype), logits.new_empty(norms, dtype=dtype)

    def compute(
        self, logits: Tensor, indices: Tensor, axis: int, *options: Any
    ) -> tuple[Tensor, Tensor]:
        positions = _Positions(logits, indices, axis)
        labels = Labels(positions.of_labels(indices), *options)
        values, norms = backend_for(logits).log_softmax_take(positions.of_classes(logits), labels)
        return positions.restore(values, indices.dim() == logits.dim()), norms

    def shortcut(  # type: ignore[override]
        self, logits: Tensor, indices: Tensor, axis: int, *options: Any
    ) -> Any:
        """Takes a CPU call whose classes come last."""
        if not (is_eager(logits, indices) and logits.is_cpu and BY_DEVICE["cpu"] is cpu):
            return None
        temperature, ignore_index = options
        if not (type(axis) is type(ignore_index) is int and type(temperature) is float):
            return None
        try:
            if not (_COLDEST <= temperature <= _HOTTEST and _is_in_order(logits, indices, axis)):
                return None
            if logits.requires_grad and torch.is_grad_enabled():
                return self.function.apply(logits, indices, axis, *options, _take_in_order)
            return _take_in_order(logits, indices, axis, *options)
        except REFUSALS:
            return None

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        if not isinstance(error, IndexError):
            return error
        logits, indices, axis, _, ignore_index = args
        size = logits.shape[axis]
        refused = resolve(indices, size, "error", 0, ignore_index) == MISSING
        classes = f"has classes 0 to {size - 1}" if size else "is empty"
        return IndexError(
            f"{_NAME}: {first_marked('indices', indices, refused)[0]}, but axis {axis} of logits "
            f"{classes}, and ignore_index is {ignore_index}."
        )

    def save(self, needs: Sequence[bool], result: Any, *args: Any) -> Sequence[Any]:
        return (*args, result[1].detach())

    def backward(self, grad: Tensor, needs: Sequence[bool], *saved: Any) -> list[Tensor]:
        final = is_final(grad, saved[0]) and is_final(saved[1], saved[5])
        return [(_gradient.compute if final else _gradient)(*saved, grad)]

    def jvp(self, tangents: Sequence[Any], result: Any, *args: Any) -> Tensor:
        return _Softmax(*args).slope(tangents[0])

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return self(*_batched(size, dims, args)), (0, 0)


class Gradient(Operator):
    schema = f"_log_softmax_gradient({_ARGUMENTS}, Tensor norms, Tensor upstream) -> Tensor"
    differentiable = (0, 6)

    def check(self, *args: Any) -> Sequence[int]:
        check_shape(_NAME, "the gradient", args[6], _result_shape(*args[:5]))
        if args[5].dtype != accumulator_of(args[0].dtype):
            raise TypeError(f"{_NAME}: norms of {args[5].dtype} are not those of these logits.")
        return args[0].shape

    def fake(self, *args: Any) -> Tensor:
        self.check(*args)
        return torch.empty_like(args[0])

    def compute(self, logits: Tensor, indices: Tensor, axis: int, *args: Any) -> Tensor:
        *options, norms, upstream = args
        gradient = out = torch.empty_like(logits)
        if _is_in_order(logits, indices, axis):
            indices, upstream = _with_axis(indices, logits, -1), _with_axis(upstream, logits, -1)
        else:
            positions = _Positions(logits, indices, axis)
            indices, upstream = positions.of_labels(indices), positions.of_labels(upstream)
            logits, out = positions.of_classes(logits), positions.of_classes(gradient)
        labels = Labels(indices, *options)
        backend_for(logits).log_softmax_gradient(logits, labels, upstream, norms, out)
        return gradient

    def save(self, needs: Sequence[bool], result: Any, *args: Any) -> Sequence[Any]:
        return args

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
        softmax = _Softmax(*args[:5])
        return [
            softmax.curvature(args[6], grad) if needs[0] else None,
            *[None] * 5,
            softmax.slope(grad) if needs[6] else None,
        ]

    def jvp(self, tangents: Sequence[Any], result: Any, *args: Any) -> Tensor:
        terms = [] if tangents[6] is None else [self(*args[:6], tangents[6])]
        if tangents[0] is not None:
            terms.append(_Softmax(*args[:5]).curvature(args[6], tangents[0]))
        return sum(terms[1:], terms[0]) if terms else torch.zeros_like(result)

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        return self(*_batched(size, dims, args)), 0


def _shortcut(
    logits: Tensor,
    indices: Tensor,
    axis: int = -1,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Tensor | None:
    results = _take_labels.shortcut(logits, indices, axis, temperature, ignore_index)
    return results and results[0]


_take_labels = TakeLabels()
_gradient = Gradient()
_OP = define_composite(
    "log_softmax_take(Tensor logits, Tensor indices, int axis=-1, *, float temperature=1.0, "
    "SymInt ignore_index=-100) -> Tensor",
    log_softmax_take,
    _shortcut,
)
