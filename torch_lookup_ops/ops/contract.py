"""One step of an einsum: a sum of products of up to three tensors. So are its derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.types import Backend, Engine
from ..checks import check_dense
from ..contraction.dtypes import promoted
from ..contraction.parse import distinct, spell, unused_labels
from ..contraction.steps import split, step_sizes
from .operator import Operator


def _choose_engine(
    backend: Backend, equation: str, dtype: torch.dtype, *shapes: torch.Size
) -> Engine:
    sizes = step_sizes(equation, shapes)
    return backend.contraction(*split(equation), sizes, promoted(equation, [dtype]))


engine_for: Callable[..., Engine] = functools.lru_cache(maxsize=4096)(_choose_engine)


@functools.lru_cache(maxsize=1024)
def _gradient_equation(equation: str, at: int) -> tuple[str, tuple[int, ...], bool]:
    """The step that gives operand `at` its gradient, and the axes along which that is constant.

    The flag says that those axes must be added to the upstream gradient rather than to the result,
    because the result is zero off a diagonal.
    """
    inputs, output = split(equation)
    term = inputs.pop(at)
    lone = [label for label in distinct(term) if label not in "".join(inputs) + output]
    axes = tuple(map(term.index, lone))
    if lone and term != distinct(term):
        return spell(["".join(lone) + output, *inputs], term), axes, True
    return spell([output, *inputs], "".join(x for x in term if x not in lone)), axes, False


class Contract(Operator):
    """The equation has an explicit output and no ellipsis, and sizes of 1 do not broadcast."""

    schema = "_contract(Tensor a, Tensor? b, Tensor? c, str equation) -> Tensor"
    differentiable = (0, 1, 2)

    def of(self, equation: str, a: Tensor, b: Tensor | None = None, c: Tensor | None = None) -> Any:
        return self(a, b, c, equation)

    def check(self, a: Tensor, b: Tensor | None, c: Tensor | None, equation: str) -> Sequence[int]:
        if b is None and c is not None:
            raise ValueError("einsum: a step has a third operand, but no second.")
        operands = [operand for operand in (a, b, c) if operand is not None]
        for operand in operands:
            check_dense("einsum", "an operand", operand, a)
            if operand.dtype != a.dtype:
                raise TypeError(f"einsum: a step mixes {a.dtype} and {operand.dtype}.")
        sizes = step_sizes(equation, [operand.shape for operand in operands])
        return [sizes[label] for label in split(equation)[1]]

    def _run(self, *args: Any) -> Tensor:
        # Shapes are checked when an engine is chosen, and layouts and devices by the engine.
        operands, dtype = [operand for operand in args[:3] if operand is not None], args[0].dtype
        shapes = [operand.shape for operand in operands if operand.dtype == dtype]
        if len(shapes) < len(operands) or args[len(operands) - 1] is None:
            self.check(*args)
        return engine_for(backend_for(args[0]), args[3], dtype, *shapes).run(*operands)

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
        operands = [operand for operand in args[:3] if operand is not None]
        return [
            self._gradient(grad, operands, args[3], at) if needs[at] else None
            for at in range(len(operands))
        ]

    def _gradient(self, grad: Tensor, operands: list[Any], equation: str, at: int) -> Tensor:
        step, constant_axes, widens_grad = _gradient_equation(equation, at)
        shape, others = operands[at].shape, operands[:at] + operands[at + 1 :]
        if grad.is_complex():
            others = [other.conj() for other in others]
        if widens_grad:
            return self.of(
                step, grad.expand(*[shape[x] for x in constant_axes], *grad.shape), *others
            )
        result = self.of(step, grad, *others)
        for axis in constant_axes:
            result = result.unsqueeze(axis)
        return result.expand(shape) if constant_axes else result

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        inputs, output = split(args[3])
        batch = next(unused_labels(args[3]))
        inputs = [
            term if dim is None else term[:dim] + batch + term[dim:]
            for term, dim in zip(inputs, dims, strict=False)
        ]
        return self(*args[:3], spell(inputs, batch + output)), 0


contract = Contract()
