"""Makes an operator a full member of PyTorch: dispatcher, fake tensors, autograd and vmap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _compat
from .._compat import OpOverload, hidden_from_dynamo, is_eager

NAMESPACE = "torch_lookup_ops"
LIBRARY = torch.library.Library(NAMESPACE, "DEF")
# What a kernel, or the conversion of its arguments, raises for a bad call.
REFUSALS = (LookupError, TypeError, ValueError, RuntimeError)
# Checking for these first is quicker than isinstance(value, Tensor).
_OPTION_TYPES = frozenset({int, bool, float, str, type(None)})


@dataclass(slots=True)
class Spec:
    """What backward is told of a tensor whose values it does not need."""

    shape: torch.Size
    dtype: torch.dtype


def define(schema: str) -> OpOverload:
    name, _, overload = schema.partition("(")[0].partition(".")
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    return getattr(getattr(getattr(torch.ops, NAMESPACE), name), overload or "default")


def define_composite(
    schema: str, function: Callable[..., Any], shortcut: Callable[..., Any] | None = None
) -> OpOverload:
    """Registers an operator that `function` expresses in other operators.

    `shortcut` computes ordinary eager calls, and gives None for others.
    """
    op = define(schema)
    if shortcut is not None:
        _compat.try_before_dispatch(op, shortcut)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(op, function, key)
    return op


def is_final(grad: Tensor, other: Tensor) -> bool:
    """Whether backward may call a backend directly, since nothing records what it does."""
    return not torch.is_grad_enabled() and is_eager(grad, other)


def is_in_cpu_graph(tensor: Tensor) -> bool:
    """Whether torch.compile is tracing for the CPU, where each of our operators calls Python."""
    return _compat.is_being_compiled(tensor) and tensor.is_cpu and not _compat.is_exporting()


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with the batch as its first axis, expanded if it has none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _without_waiting(argument: Any) -> Any:
    """Forward has accepted the ids, so backward need not wait for a GPU to accept them again."""
    return "zero" if type(argument) is str and argument == "error" else argument


class Operator:
    """Subclass this and make one instance, which registers the operator and calls it.

    Every method gets all of the schema's arguments, by position. Only the first result is
    differentiable. The defaults of `save` and `jvp` suit an operator that is linear in each of its
    `differentiable` arguments.
    """

    schema: ClassVar[str]
    differentiable: ClassVar[tuple[int, ...]] = (0,)

    # Raises for bad shapes, dtypes and options, and returns the result's shape.
    check: Callable[..., Sequence[int]]
    # Computes the result of checked arguments on their backend.
    compute: Callable[..., Any]
    # (grad, which arguments need one, *what `save` returned) -> gradients of the first arguments.
    backward: Callable[..., Sequence[Tensor | None]]

    def __init__(self) -> None:
        self.op = define(self.schema)
        self._names, self._defaults = _compat.argument_names(self.op), _compat.defaults_of(self.op)
        self.function = self._make_function()
        kernel = self._with_defaults(self._run)
        LIBRARY.impl(self.op, kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(self.op, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, self._with_defaults(self.fake), lib=LIBRARY)
        torch.library.register_vmap(self.op, self._vmap_kernel, lib=LIBRARY)
        _compat.try_before_dispatch(self.op, self._try_eagerly)

    def __call__(self, *args: Any) -> Any:
        """Ordinary eager calls skip the dispatcher, which would call back into Python twice."""
        return self._call_eagerly(args) if self._all_eager(args) else self.op(*args)

    def fake(self, *args: Any) -> Any:
        shape = self.check(*args)
        return args[0].new_empty(shape)

    def shortcut(self, *args: Any, **named: Any) -> Any:
        """May compute a common call without `check`, which can wait until a kernel refuses it.

        It gets the arguments as the caller gave them, so it needs the schema's names and defaults.
        """
        return None

    def on_shards(self, *args: Any) -> Tensor | None:
        """May compute a call with DTensors from differentiable calls on their local parts."""
        return None

    def explain(self, error: IndexError | ValueError, *args: Any) -> Exception:
        """Turns a backend's bare refusal of the data into an error that names the cause."""
        return error

    def save(self, needs: Sequence[bool], result: Any, *args: Any) -> Sequence[Any]:
        """What backward gets. A factor's values matter only to the other factors' gradients."""
        saved = list(args)
        wanted = needs.count(True)
        for at in self.differentiable:
            if args[at] is not None and wanted == needs[at]:
                saved[at] = Spec(args[at].shape, args[at].dtype)
        return saved

    def jvp(self, tangents: Sequence[Tensor | None], result: Any, *args: Any) -> Tensor:
        terms = [
            self(*args[:at], tangent, *args[at + 1 :])
            for at, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return sum(terms[1:], terms[0])

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """Returns the result and its batch axis. Subclasses leave their rare cases to this loop."""
        if size == 0:
            return self._vmap_over_nothing(dims, args), 0
        results = [
            self(*(a if d is None else a.select(d, i) for a, d in zip(args, dims, strict=True)))
            for i in range(size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    def all_arguments(self, *args: Any) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that have their default values."""
        return args + self._defaults[len(args) :]

    def run(self, compute: Callable[..., Any], *args: Any) -> Any:
        try:
            return compute(*args)
        except (IndexError, ValueError) as error:
            raise self.explain(error, *args) from None

    def _run(self, *args: Any) -> Any:
        self.check(*args)
        return self.run(self.compute, *args)

    def _with_defaults(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return hidden_from_dynamo(lambda *args: method(*self.all_arguments(*args)))

    def _all_eager(self, args: Sequence[Any]) -> bool:
        last = args[0]
        for other in args[1:]:
            if type(other) not in _OPTION_TYPES and isinstance(other, (Tensor, torch.fx.Proxy)):
                if last is not args[0] and not is_eager(last, last):
                    return False
                last = other
        return is_eager(args[0], last)

    def needs_grad(self, args: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for at in self.differentiable:
                if args[at] is not None and args[at].requires_grad:
                    return True
        return False

    def _call_eagerly(self, args: Sequence[Any]) -> Any:
        return self.function.apply(*args, self._run) if self.needs_grad(args) else self._run(*args)

    def _try_eagerly(self, *args: Any, **named: Any) -> Any:
        if (result := self.shortcut(*args, **named)) is not None:
            return result
        args += tuple(map(named.pop, self._names[len(args) :], self._defaults[len(args) :]))
        return self._call_eagerly(args) if not named and self._all_eager(args) else None

    @hidden_from_dynamo
    def _autograd_kernel(self, keyset: Any, *args: Any) -> Any:
        args = self.all_arguments(*args)
        if self._all_eager(args):
            return self._call_eagerly(args)
        if (result := self.on_shards(*args)) is not None:
            return result
        call = _compat.below_autograd(self.op, keyset)
        if self.needs_grad(args):
            with _compat.reverse_mode_only():
                result = self.function.apply(*args, call)
        else:
            result = call(*args)
        return self._with_tangent(result, args) if _compat.may_have_tangents() else result

    def _with_tangent(self, result: Any, args: Sequence[Any]) -> Any:
        # Not autograd.Function.jvp: torch turns forward mode off in there, so that a second
        # forward derivative would silently be zero.
        primals, tangents = zip(*map(_compat.unpack_dual, args), strict=True)
        if all(tangent is None for tangent in tangents):
            return result
        tangent = self.jvp(tangents, result, *primals)
        if isinstance(result, Tensor):
            return _compat.make_dual(result, tangent)
        return _compat.make_dual(result[0], tangent), *result[1:]

    def _vmap_over_nothing(self, dims: Sequence[int | None], args: Sequence[Any]) -> Any:
        sample = [
            arg if dim is None else arg.new_empty(arg.movedim(dim, 0).shape[1:])
            for arg, dim in zip(args, dims, strict=True)
        ]
        return _compat.tree_map_only(Tensor, lambda t: t.new_empty(0, *t.shape), self.fake(*sample))

    def _vmap_kernel(self, info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        missing = self._defaults[len(args) :]
        axes = [dim if isinstance(dim, int) else None for dim in dims] + [None] * len(missing)
        return self.vmap(info.batch_size, axes, *args, *missing)

    def _make_function(self) -> Any:
        """An autograd function of the operator's arguments, then a callable that computes it."""

        def forward(ctx: Any, *args: Any) -> Any:
            call, args = args[-1], args[:-1]
            result = call(*args)
            saved = list(self.save(ctx.needs_input_grad, result, *args))
            if args[0].is_cuda and _compat.holds_data(args[0]):
                saved = list(map(_without_waiting, saved))
            places, tensors = [], []
            for at, value in enumerate(saved):
                if type(value) not in _OPTION_TYPES and isinstance(value, Tensor):
                    places.append(at)
                    tensors.append(value)
                    saved[at] = None
            ctx.save_for_backward(*tensors)
            ctx.others = saved, places
            return result

        @hidden_from_dynamo
        def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
            others, places = ctx.others
            saved, needs = others.copy(), ctx.needs_input_grad
            for at, tensor in zip(places, ctx.saved_tensors, strict=True):
                saved[at] = tensor
            grads = self.backward(grad, needs, *saved)
            return (*grads, *[None] * (len(needs) - len(grads)))

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(type(self).__name__, (_compat.SingleLevelFunction,), members)
