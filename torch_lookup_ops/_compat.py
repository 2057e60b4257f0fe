"""Every private torch name that the package uses, so that a torch upgrade is checked here."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_leaves, tree_map_only

__all__ = [
    "OpOverload",
    "tree_leaves",
    "tree_map_only",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_compiling = torch.compiler.is_dynamo_compiling
_is_jit_tracing = _C._is_tracing
_transforms_active = _C._are_functorch_transforms_active
# Also true for sparse and meta tensors, and under any dispatch mode.
_is_subclass_like = _C._dispatch_isTensorSubclassLike
_has_function_mode = _C._is_torch_function_mode_enabled
_is_below_autograd = functools.partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality
)

no_torch_function = _C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
never_compiled: Any = torch._disable_dynamo  # Unlike compiler.disable, imports Dynamo lazily.
# Native code that asks such a tensor for its memory gets an error, not a null pointer.
guard_data_pointer = _C._set_throw_on_mutable_data_ptr
assert_on_device = torch._assert_async
is_zero_tensor = Tensor._is_zerotensor
AMP_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
TO_COPY = torch.ops.aten._to_copy.default


class SingleLevelFunction(_SingleLevelFunction):
    """An autograd.Function for one level of torch.func, which compiled autograd can record."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def hidden_from_dynamo(function: _Function) -> _Function:
    """For code that torch calls back, which Dynamo would otherwise compile frame by frame when
    backward() is called inside a compiled function. Unlike compiler.disable, this is free to call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_eager(first: object, second: object) -> bool:
    """Whether both are ordinary tensors that no tracer, mode or transform is watching."""
    return (
        not _is_compiling()
        and type(first) in _PLAIN_TYPES
        and type(second) in _PLAIN_TYPES
        and forward_ad._current_level < 0
        and not (
            _is_subclass_like(first)
            or _is_subclass_like(second)
            or _transforms_active()
            or _is_jit_tracing()
        )
    )


def holds_data(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read now, rather than being traced or batched."""
    return (
        not _is_compiling()
        and type(tensor) in _PLAIN_TYPES
        and not tensor.is_meta
        and forward_ad._current_level < 0
        and not _transforms_active()
        and not _C._functorch.is_functorch_wrapped_tensor(tensor)
        and not _C._functorch.is_legacy_batchedtensor(tensor)
        and not torch._is_functional_tensor(tensor)
        and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is None
    )


def is_being_compiled(tensor: Tensor) -> bool:
    """Whether this is a tensor of the graph that AOTAutograd traces, outside any torch.func."""
    return isinstance(tensor, FunctionalTensor) and not _transforms_active()


def _constant_to_dynamo(function: _Function) -> _Function:
    """Dynamo calls it and does not trace it. compiler.assume_constant_result imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant_to_dynamo
def is_exporting() -> bool:
    """Where torch 2.11 traces compiler.is_exporting, it takes torch.compile for an export."""
    return torch.compiler.is_exporting()


@_constant_to_dynamo
def is_in_control_flow() -> bool:
    """Whether Dynamo is tracing the body of torch.cond or its like, which takes no subclasses."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while str(tracer.source_target) in ("tag_activation_checkpoint", "invoke_subgraph"):
        tracer = tracer.parent
    return tracer.parent is not None


def is_known(condition: Any) -> bool:
    """A condition on sizes, taken as false if it depends on data that is being traced."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def may_hold(condition: Any) -> bool:
    """A condition on sizes, left to a check at run time if it depends on traced data."""
    if isinstance(condition, bool):
        return condition
    if is_known(torch.sym_not(condition)):
        return False
    torch._check(condition)
    return True


def size_hint(size: Any) -> int:
    """The value that a symbolic size has while it is traced, or a guess, without a guard."""
    if isinstance(size, int):
        return size
    return 64 if size.node.hint is None else int(size.node.hint)


is_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Any = _C._DisableAutocast


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` on oneDNN, which torch's own float32 products do not use on x86."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0 or _transforms_active()


def unpack_dual(value: Any) -> tuple[Any, Tensor | None]:
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        primal, tangent = forward_ad.unpack_dual(value, level=0)
        if tangent is not None:
            return primal, tangent
    return value, None


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    return torch._make_dual(primal, tangent, 0)


@contextlib.contextmanager
def reverse_mode_only() -> Iterator[None]:
    """Lets a SingleLevelFunction without a jvp run under torch.func and on dual tensors."""
    with enable_single_level_autograd_function(), forward_ad._set_fwd_grad_enabled(False):
        yield


def below_autograd(op: OpOverload, keyset: Any) -> Callable[..., Any]:
    """`op` without this level's autograd. Outer torch.func levels keep today's grad modes."""
    backward, forward = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def call(*args: Any) -> Any:
        with (
            torch.set_grad_enabled(backward),
            forward_ad._set_fwd_grad_enabled(forward),
            _C._AutoDispatchBelowAutograd(),
        ):
            return op.redispatch(keyset & _C._after_autograd_keyset, *args)

    return call


def fastest_call(op: OpOverload) -> Callable[..., Any]:
    """`op` without the search for __torch_function__, which is a tenth of a small call."""
    return functools.partial(_C._dispatch_call_boxed, op._handle)


def try_before_dispatch(op: OpOverload, shortcut: Callable[..., Any]) -> None:
    """Offers `shortcut` the calls of `op` from Python, which include those of compiled graphs.

    The way through the dispatcher and back costs more than a small kernel. A call still takes it if
    `shortcut` gives None or finds the arguments malformed, or if something watches operators.
    torch has no hook for this, so `op` and its packet each become an instance of a subclass.
    """
    positional = sum(not argument.kwarg_only for argument in op._schema.arguments)

    @hidden_from_dynamo
    def call(self: Any, /, *args: Any, **named: Any) -> Any:
        if not (
            len(args) > positional
            or _has_function_mode()
            or profiler._is_profiler_enabled
            # A dispatch mode passes on a call that autograd has recorded already.
            or (torch.is_grad_enabled() and _is_below_autograd())
        ):
            try:
                if (result := shortcut(*args, **named)) is not None:
                    return result
            except (TypeError, AttributeError):
                pass
        return self._op(*args, **named)

    for target in (op, op.overloadpacket):
        target.__class__ = type(type(target).__name__, (type(target),), {"__call__": call})


def defaults_of(op: OpOverload) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in op._schema.arguments)


def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def foreach_overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, f"_foreach_{name}")
    return [getattr(packet, overload) for overload in packet.overloads() if "out" not in overload]


def aliased_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` may write to or return a view of."""
    given = dict(zip(argument_names(op), args, strict=False)) | kwargs
    undeclared = op.namespace != "aten"  # Collectives write to their arguments without saying so.
    return tree_leaves(
        [given.get(arg.name) for arg in op._schema.arguments if arg.alias_info or undeclared]
    )


def register_container(
    cls: type, take_apart: Callable[..., Any], put_together: Callable[..., Any], *attributes: str
) -> None:
    """Lets torch.export and tree_map see the tensors in a `cls`. Its other parts are JSON."""

    def with_keys(value: Any) -> Any:
        tensors, rest = take_apart(value)
        return list(zip(map(GetAttrKey, attributes), tensors, strict=True)), rest

    name = f"{cls.__module__}.{cls.__name__}"
    register_pytree_node(
        cls, take_apart, put_together, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def decompose_if(
    condition: Callable[[], bool], op: OpOverload, form: Callable[..., Any], library: Any
) -> None:
    """While `condition()` holds, a graph that is being decomposed gets `form` in place of `op`.

    torch's own table of decompositions has no conditions, and fake tensors and Inductor read it.
    """
    defaults = defaults_of(op)

    def rule(mode: Any, _: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        if not condition():
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            return form(*args, *defaults[len(args) :])

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """A copy of the module's __dict__ that keeps the parameters and buffers it has now."""
    registries = ("_parameters", "_buffers", "_non_persistent_buffers_set")
    return vars(module) | {name: vars(module)[name].copy() for name in registries}


def coo_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The first index and the values of each entry, without coalescing them."""
    return tensor._indices()[0], tensor._values()


def has_views(tensor: Tensor) -> bool:
    """Whether another tensor shares this one's storage."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage` hold it.


def same_raggedness(nested: Any, values: Tensor) -> Tensor:
    """A jagged tensor of `values` whose ragged axis torch recognises as that of `nested`."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    return nested_view_from_values_offsets_lengths(
        values,
        nested.offsets(),
        nested.lengths(),
        ragged_idx=nested._ragged_idx,
        min_seqlen=nested._maybe_min_seqlen,
        max_seqlen=nested._maybe_max_seqlen,
    )


def distributed_like(model: Any, local: Tensor) -> Any:
    """A DTensor laid out as `model`. DTensor.from_local takes a view, which fills in a RowGrad."""
    return type(model)(local, model._spec, requires_grad=False)


def dispatch_dtensors(op: OpOverload, function: Callable[..., Any]) -> None:
    """Has `function` compute `op` for DTensors, in place of a sharding strategy."""
    from torch.distributed.tensor import DTensor

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[op] = lambda _, args, kwargs: function(*args, **kwargs)


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def timeout_of(group: Any, device_type: str) -> Any:
    return group._get_backend(torch.device(device_type)).options._timeout


def hide_from_fsdp(module: torch.nn.Module) -> None:
    """fully_shard passes over a module that says it has its own kind of data parallelism."""
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    setattr(module, REGISTRY_KEY, {"replicate": RegistryItem()})


def is_joining(ddp: Any) -> bool:
    """Whether ranks that ran out of data may be mimicking DDP's collectives, and no others."""
    return ddp._join_config.enable


def reduces_in_python(ddp: Any) -> bool:
    return ddp._use_python_reducer


def output_tensors(output: Any) -> list[Tensor]:
    """The tensors that DDP finds in what a model returns."""
    return list(torch.nn.parallel.distributed._find_tensors(output))


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when this backward pass ends, after DDP has written its gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
