"""One step of an einsum: a sum of products of up to three tensors. So are its derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import may_hold
from ..backends import backend_for
from ..backends.types import Backend, Engine
from ..checks import check_dense
from ..contraction.parse import distinct, refusal, spell, unused_labels
from .operator import Operator


def _terms(equation: str) -> tuple[list[str], str]:
    inputs, _, output = equation.partition("->")
    return inputs.split(","), output


def _label_sizes(equation: str, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    inputs, output = _terms(equation)
    sizes: dict[str, int] = {}
    fits = list(map(len, inputs)) == list(map(len, shapes)) and set(output) <= set("".join(inputs))
    for term, shape in zip(inputs, shapes, strict=False):
        for label, size in zip(term, shape, strict=False):
            fits = fits and may_hold(sizes.setdefault(label, size) == size)
    if not fits:
        raise refusal(equation, f"the shapes {list(map(list, shapes))} do not fit the labels")
    return sizes


def _choose_engine(
    backend: Backend, equation: str, dtype: torch.dtype, *shapes: torch.Size
) -> Engine:
    return backend.contraction(*_terms(equation), _label_sizes(equation, shapes), dtype)


engine_for: Callable[..., Engine] = functools.lru_cache(maxsize=4096)(_choose_engine)


@functools.lru_cache(maxsize=1024)
def _gradient_equation(equation: str, at: int) -> tuple[str, tuple[int, ...], bool]:
    """The step that gives operand `at` its gradient, and the axes along which that is constant.

    The flag says that those axes must be added to the upstream gradient rather than to the result,
    because the result is zero off a diagonal.
    """
    inputs, output = _terms(equation)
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
        operands = [operand for operand in (a, b, c) if operand is not None]
        for operand in operands:
            check_dense("einsum", "an operand", operand, a)
            if operand.dtype != a.dtype:
                raise TypeError(f"einsum: a step mixes {a.dtype} and {operand.dtype}.")
        sizes = _label_sizes(equation, [operand.shape for operand in operands])
        return [sizes[label] for label in _terms(equation)[1]]

    def _run(self, *args: Any) -> Tensor:
        # Shapes are checked when an engine is chosen, and the rest by the engine.
        operands = [operand for operand in args[:3] if operand is not None]
        shapes = [operand.shape for operand in operands]
        return engine_for(backend_for(args[0]), args[3], args[0].dtype, *shapes).run(*operands)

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
        inputs, output = _terms(args[3])
        batch = next(unused_labels(args[3]))
        inputs = [
            term if dim is None else term[:dim] + batch + term[dim:]
            for term, dim in zip(inputs, dims, strict=False)
        ]
        return self(*args[:3], spell(inputs, batch + output)), 0


contract = Contract()
