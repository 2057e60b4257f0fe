"""What the optimizers share: routing each parameter, checking first, and precise state."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._compat import distributed_like, never_compiled
from ..backends import backend_for
from ..backends.matrices import as_matrix, as_summable
from ..backends.types import RowSums, Rule, Update
from ..gradients.row_grad import RowGrad
from ..gradients.row_store import RowStore
from ..shards import empty_like_shards, is_dtensor, local_part
from .sharded import has_split_rows, placed_gradient, shard_number, update_split_rows

Group = dict[str, Any]
State = dict[str, Any]

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_FULL_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_SEED_LIMIT = 2**62
_SEED_STRIDE = 0x9E3779B97F4A7C15


def scalar(value: float | Tensor) -> Any:
    """A setting as a float, unless the host would have to wait for a GPU to read it."""
    if isinstance(value, Tensor) and value.is_cuda:
        return value.double().reshape(())
    return float(value)


def _is_in_capture(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and torch.cuda.is_current_stream_capturing()


def _state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in _HALF_DTYPES else parameter.dtype


def _row_gradient(grad: Tensor) -> RowSums | None:
    """The rows that were looked up, or None if the gradient is dense."""
    grad = local_part(grad)
    if isinstance(grad, RowGrad):
        return None if grad.store.covers_all_rows else grad.store.padded_sums()
    if grad.is_sparse and grad.sparse_dim() == 1:
        return RowStore.of_sparse(grad).padded_sums()
    return None


def _dense_gradient(grad: Tensor) -> Tensor:
    if is_dtensor(grad):
        return distributed_like(grad, _dense_gradient(local_part(grad)))
    if isinstance(grad, RowGrad):
        return grad.store.read_dense()
    return grad if grad.layout == torch.strided else grad.to_dense()


class RowOptimizer(torch.optim.Optimizer):
    """A subclass names its state, and gives its rule as an Update and as torch's function."""

    instances: ClassVar["weakref.WeakSet[RowOptimizer]"] = weakref.WeakSet()

    def __new__(cls, *_: Any, **__: Any) -> Any:
        optimizer = super().__new__(cls)  # Copies come through here too, unlike __init__.
        RowOptimizer.instances.add(optimizer)
        return optimizer

    def _state_shapes(self, group: Group, parameter: Tensor) -> dict[str, torch.Size]:
        """The state tensors that the rule needs, in the order that Update takes them."""
        raise NotImplementedError

    def _next_update(self, group: Group, parameter: Tensor) -> Update:
        """Creates any missing state, counts the step, and describes it."""
        raise NotImplementedError

    def _torch_step(self, group: Group, parameters: list[Tensor], grads: list[Tensor]) -> None:
        raise NotImplementedError

    def _torch_can_step(self, parameter: Tensor) -> bool:
        return parameter.dtype in _FULL_DTYPES

    def _capture_obstacle(self, group: Group) -> str | None:
        """Why a step depends on a count on the host, which a CUDA graph would not advance."""
        return None

    def _check_group(self, group: Group) -> None:
        self._check_range(group, "lr", "weight_decay")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. If it raises, no parameter or state has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            work = [self._checked_gradients(group) for group in self.param_groups]
            number = 0
            for group, gradients in zip(self.param_groups, work, strict=True):
                # torch's functions take ordinary tensors, or the DTensors of one mesh.
                by_mesh: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
                for parameter, gradient in zip(group["params"], gradients, strict=True):
                    number += 1
                    if isinstance(gradient, Tensor) and self._torch_can_step(parameter):
                        mesh = getattr(parameter, "device_mesh", None)
                        parameters, grads = by_mesh.setdefault(mesh, ([], []))
                        parameters.append(parameter)
                        grads.append(gradient)
                    elif gradient is not None:
                        self._step_rows(group, parameter, gradient, number)
                for parameters, grads in by_mesh.values():
                    with torch.set_grad_enabled(group["differentiable"]):
                        self._torch_step(group, parameters, grads)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, except that it does not round state to a half-precision parameter's dtype."""
        loaded: list[dict[str, Any]] = []

        def restore_precision(_: torch.optim.Optimizer) -> None:
            for saved, group in zip(loaded[0]["param_groups"], self.param_groups, strict=True):
                for key, parameter in zip(saved["params"], group["params"], strict=True):
                    for name, value in loaded[0]["state"].get(key, {}).items():
                        if isinstance(value, Tensor):
                            self.state[parameter][name] = self._owned(name, value, parameter)

        # Hooks see the dictionary after the user's own hooks have changed it.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: loaded.append(saved)),
            self.register_load_state_dict_post_hook(restore_precision, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _owned(self, name: str, value: Tensor, parameter: Tensor) -> Tensor:
        if name == "step":
            return self.state[parameter][name].clone()
        dtype = _state_dtype(parameter) if value.is_complex() else _state_dtype(parameter).to_real()
        return value.to(parameter.device, dtype)

    def _check_range(self, group: Group, *names: str, below: float = math.inf) -> None:
        for name in names:
            values = group[name] if name == "betas" else [group[name]]
            if not all(_is_in_capture(value) or 0 <= value < below for value in values):
                need = "finite and at least 0" if below == math.inf else f"in [0, {below})"
                raise ValueError(
                    f"{type(self).__name__}: {name} is {group[name]}, but must be {need}."
                )

    def _checked_gradients(self, group: Group) -> list[RowSums | Tensor | None]:
        self._check_group(group)
        gradients: list[RowSums | Tensor | None] = []
        for parameter in group["params"]:
            grad = placed_gradient(parameter)
            gradient = None if grad is None else _row_gradient(grad) or _dense_gradient(grad)
            gradients.append(gradient)
            if gradient is not None:
                self._check_parameter(group, parameter, isinstance(gradient, Tensor))
        return gradients

    def _check_parameter(self, group: Group, parameter: Tensor, is_dense: bool) -> None:
        name = type(self).__name__
        if parameter.dtype not in _HALF_DTYPES + _FULL_DTYPES:
            raise TypeError(
                f"{name}: a parameter has dtype {parameter.dtype}, which cannot be trained."
            )
        if group["differentiable"] and not (is_dense and self._torch_can_step(parameter)):
            raise ValueError(f"{name}: differentiable=True needs dense, full-precision gradients.")
        if _is_in_capture(parameter) and (obstacle := self._capture_obstacle(group)):
            raise RuntimeError(f"{name}: a step cannot be captured in a CUDA graph {obstacle}.")
        state = self.state.get(parameter, {})
        for key, shape in self._state_shapes(group, parameter).items():
            held = state.get(key)
            if held is None:
                continue
            found = (held.shape, held.dtype.to_real(), held.device)
            if found != (shape, _state_dtype(parameter).to_real(), parameter.device):
                raise ValueError(
                    f"{name}: state {key!r} is {held.dtype} {list(held.shape)} on {held.device}, "
                    f"but its parameter needs {_state_dtype(parameter)} {list(shape)} on "
                    f"{parameter.device}. It was made by another optimizer, or for another model."
                )
            if local_part(held).shape != local_part(parameter).shape[: len(shape)]:
                raise ValueError(f"{name}: state {key!r} is not sharded as its parameter is.")

    def _filled_state(self, group: Group, parameter: Tensor, value: float = 0.0) -> State:
        """The parameter's state, with any missing tensor filled with `value`."""
        state = self.state[parameter]
        for name, shape in self._state_shapes(group, parameter).items():
            if state.get(name) is None:
                dtype = _state_dtype(parameter)
                dtype = dtype if shape == parameter.shape else dtype.to_real()
                if is_dtensor(parameter):
                    tensor = empty_like_shards(parameter, len(shape), dtype)
                elif shape != parameter.shape:
                    tensor = parameter.new_empty(shape, dtype=dtype)
                elif type(parameter.data) is Tensor and parameter.is_contiguous():
                    tensor = backend_for(parameter).empty_table(shape, dtype, parameter.device)
                else:
                    tensor = torch.empty_like(parameter, dtype=dtype)
                as_summable(local_part(tensor)).fill_(value)
                state[name] = tensor
        return state

    def _counted_state(self, group: Group, parameter: Tensor, value: float = 0.0) -> State:
        """_filled_state with a step count, kept where torch's functions expect it."""
        state = self._filled_state(group, parameter, value)
        if "step" not in state:
            on_device = group.get("fused") or group.get("capturable")
            device = parameter.device if on_device else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
        return state

    def _next_seed(self, parameter: Tensor, number: int) -> int:
        """Lives in the state, so that a resumed run rounds as the original would have."""
        state = self.state[parameter]
        if "rounding_seed" not in state:
            # Replicas must round alike, even where each rank has a seed of its own.
            replicated = torch.distributed.is_available() and torch.distributed.is_initialized()
            base = 0 if replicated else torch.initial_seed()
            state["rounding_seed"] = base * _SEED_STRIDE + (number << 40)
        state["rounding_seed"] = (state["rounding_seed"] + 1) % _SEED_LIMIT
        return (state["rounding_seed"] + shard_number(parameter) * _SEED_STRIDE) % _SEED_LIMIT

    def _step_rows(
        self, group: Group, parameter: Tensor, gradient: RowSums | Tensor, number: int
    ) -> None:
        update = self._next_update(group, parameter)
        if parameter.dtype in _HALF_DTYPES:
            update = update._replace(seed=self._next_seed(parameter, number))
        names = self._state_shapes(group, parameter)
        tensors: Sequence[Tensor] = [parameter, *(self.state[parameter][name] for name in names)]
        tensors = [local_part(tensor) for tensor in tensors]
        if isinstance(gradient, Tensor):
            gradient = local_part(gradient)
            if parameter.dim() < 2:  # One long row is faster than many rows of one element.
                gradient, *tensors = (tensor.unsqueeze(0) for tensor in (gradient, *tensors))
            every_row = torch.arange(gradient.shape[0], device=gradient.device)
            gradient = RowSums.of_rows(every_row, as_matrix(gradient))
        table, *states = map(as_summable, tensors)
        if update.rule == Rule.ROWWISE_ADAGRAD and has_split_rows(parameter):
            update_split_rows(parameter, gradient, table, states[0], update)
        else:
            backend_for(table).sums_update(gradient, table, states, update)
        torch.autograd.graph.increment_version(parameter)
