"""What the optimizers share: checking a whole step first, then routing each parameter."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from .._compat import never_compiled
from ..backends import backend_for
from ..backends.matrices import as_matrix, as_summable
from ..backends.types import RowSums, Rule, Update
from ..checks import HALF_DTYPES, check_shape
from ..shards import local_part
from .gradients import gradient_of
from .settings import Group, check_implementation, check_number, is_in_capture
from .sharded import has_split_rows, update_split_rows
from .state import (
    State,
    check_state,
    loaded_state,
    new_state,
    next_rounding_seed,
    step_count,
)

_FULL_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class RowOptimizer(torch.optim.Optimizer):
    """A subclass names its state, and gives its rule as an Update and as torch's function."""

    instances: ClassVar["weakref.WeakSet[RowOptimizer]"] = weakref.WeakSet()
    # A setting that tells this rule's saved groups from those of other rules.
    _own_setting: ClassVar[str]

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
        self._check_numbers(group, "lr", "weight_decay")
        check_implementation(type(self).__name__, group)

    def _check_torch_step(self, group: Group, parameter: Tensor) -> None:
        """What torch's function would refuse only after other parameters have moved."""
        if group["fused"] and parameter.is_complex():
            raise TypeError(f"{type(self).__name__}: fused=True cannot step complex parameters.")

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

        def check(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            if lacking := self._lack_in(saved):
                raise ValueError(
                    f"{type(self).__name__}: the state has no {lacking}, so another kind of "
                    "optimizer saved it."
                )
            loaded.append(saved)

        # Hooks see the dictionary after the user's own hooks have changed it.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(lambda _: self._adopt(*loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _lack_in(self, saved: dict[str, Any]) -> str | None:
        """Something that this rule always saves, and that is missing."""
        has_setting = all(self._own_setting in group for group in saved["param_groups"])
        return None if has_setting else f"{self._own_setting!r} setting"

    def _adopt(self, state_dict: dict[str, Any]) -> None:
        """Completes what torch has loaded. Old releases and SparseAdam save fewer settings."""
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            group.update(self.defaults | group)
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if name == "step":
                        self.state[parameter][name] = step_count(group, parameter, float(value))
                    elif isinstance(value, Tensor):
                        self.state[parameter][name] = loaded_state(value, parameter)

    def _check_numbers(self, group: Group, *names: str) -> None:
        for name in names:
            check_number(type(self).__name__, name, group[name])

    def _checked_gradients(self, group: Group) -> list[RowSums | Tensor | None]:
        self._check_group(group)
        gradients = [gradient_of(parameter) for parameter in group["params"]]
        for parameter, gradient in zip(group["params"], gradients, strict=True):
            if gradient is not None:
                self._check_parameter(group, parameter, isinstance(gradient, Tensor))
        return gradients

    def _check_parameter(self, group: Group, parameter: Tensor, is_dense: bool) -> None:
        name = type(self).__name__
        if parameter.dtype not in HALF_DTYPES + _FULL_DTYPES:
            raise TypeError(
                f"{name}: a parameter has dtype {parameter.dtype}, which cannot be trained."
            )
        check_shape(name, "a parameter's gradient", cast(Tensor, parameter.grad), parameter.shape)
        if is_dense and self._torch_can_step(parameter):
            self._check_torch_step(group, parameter)
        elif group["differentiable"]:
            raise ValueError(f"{name}: differentiable=True needs dense, full-precision gradients.")
        if is_in_capture(parameter) and (obstacle := self._capture_obstacle(group)):
            raise RuntimeError(f"{name}: a step cannot be captured in a CUDA graph {obstacle}.")
        state = self.state.get(parameter, {})
        for key, shape in self._state_shapes(group, parameter).items():
            if (held := state.get(key)) is not None:
                check_state(name, key, held, parameter, shape)

    def _filled_state(self, group: Group, parameter: Tensor, value: float = 0.0) -> State:
        """The parameter's state, with any missing tensor filled with `value`."""
        state = self.state[parameter]
        for name, shape in self._state_shapes(group, parameter).items():
            if state.get(name) is None:
                state[name] = new_state(parameter, shape, value)
        return state

    def _counted_state(self, group: Group, parameter: Tensor, value: float = 0.0) -> State:
        """_filled_state with a count of steps."""
        state = self._filled_state(group, parameter, value)
        if "step" not in state:
            state["step"] = step_count(group, parameter)
        return state

    def _step_rows(
        self, group: Group, parameter: Tensor, gradient: RowSums | Tensor, number: int
    ) -> None:
        update = self._next_update(group, parameter)
        if parameter.dtype in HALF_DTYPES:
            update = update._replace(
                seed=next_rounding_seed(self.state[parameter], parameter, number)
            )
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
