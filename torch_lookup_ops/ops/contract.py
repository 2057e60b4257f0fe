"""One step of an einsum: a sum of products of up to three tensors. So are its derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.types import Backend, Engine, accumulator_of
from ..checks import FLOAT_DTYPES, check_dense
from ..contraction.dtypes import promoted
from ..contraction.parse import distinct, spell, unused_labels
from ..contraction.plain import plain_step
from ..contraction.plan import volume
from ..contraction.steps import split, step_sizes
from .operator import Operator, is_final, is_in_cpu_graph

FEW_TERMS = 1 << 17
_LONGEST_SUM = 256  # The compiler adds one by one, and cuts longer sums by the thread count.


def _choose_engine(
    backend: Backend, equation: str, dtype: torch.dtype, *shapes: torch.Size
) -> Engine:
    sizes = step_sizes(equation, shapes)
    return backend.contraction(*split(equation), sizes, promoted(equation, [dtype]))


engine_for: Callable[..., Engine] = functools.lru_cache(maxsize=4096)(_choose_engine)

_shape_of = attrgetter("shape")


def _on_engine(equation: str, *operands: Tensor) -> Tensor:
    backend, dtype = backend_for(operands[0]), operands[0].dtype
    return engine_for(backend, equation, dtype, *map(_shape_of, operands)).run(*operands)


def _for_compiler(equation: str, operands: Sequence[Tensor]) -> Tensor | None:
    """A small step in plain torch, whose compiled loop takes less time than a call of Python."""
    (inputs, output), dtype = split(equation), operands[0].dtype
    sizes = step_sizes(equation, list(map(_shape_of, operands)))
    terms = math.prod(sizes.values())
    if dtype not in FLOAT_DTYPES or type(terms) is not int or terms > FEW_TERMS:
        return None
    # The result and each gradient share the terms out among their elements.
    if any(terms > _LONGEST_SUM * volume(labels, sizes) for labels in (*inputs, output)):
        return None
    wide = [operand.to(accumulator_of(dtype)) for operand in operands]
    result = plain_step(inputs, output, *wide, matmul=None)
    return result.to(dtype).clone(memory_format=torch.contiguous_format)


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
        if is_in_cpu_graph(a):
            operands = [operand for operand in (a, b, c) if operand is not None]
            if (result := _for_compiler(equation, operands)) is not None:
                return result
        return self(a, b, c, equation)

    def recording(self, equation: str, run: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """An engine's `run` for eager operands, with this operator's derivatives."""
        count = len(split(equation)[0])
        rest = (*[None] * (3 - count), equation, lambda *args: run(*args[:count]))
        return lambda *operands: self.function.apply(*operands, *rest)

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
        # Shapes are checked when an engine is chosen, and layouts and devices by the engine. That
        # leaves the dtypes, and a third operand without a second.
        a, b, c, equation = args
        if c is not None or (b is not None and b.dtype != a.dtype):
            self.check(*args)
        return _on_engine(equation, *args[: 1 if b is None else 2 if c is None else 3])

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
        run = _on_engine if len(others) == 1 and is_final(grad, others[0]) else self.of
        if widens_grad:
            return run(step, grad.expand(*[shape[x] for x in constant_axes], *grad.shape), *others)
        result = run(step, grad, *others)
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
