"""Adagrad, with one accumulator per element or per row."""

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.optimizer import ParamsT

from ..backends.types import Rule, Update
from .base import RowOptimizer
from .settings import Group, scalar
from .state import State

_SETTINGS = (
    "lr",
    "lr_decay",
    "weight_decay",
    "eps",
    "foreach",
    "maximize",
    "differentiable",
    "fused",
)


class Adagrad(RowOptimizer):
    """torch.optim.Adagrad. With a RowGrad or COO gradient, only the rows looked up move."""

    _own_setting = "lr_decay"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        values = (lr, lr_decay, weight_decay, eps, foreach, maximize, differentiable, fused)
        defaults = dict(zip(_SETTINGS, values, strict=True))
        super().__init__(
            params, defaults | {"initial_accumulator_value": initial_accumulator_value}
        )

    def share_memory(self) -> None:
        """Moves the accumulators to shared memory, for training in several processes."""
        for group in self.param_groups:
            for parameter in group["params"]:
                self._state_of(group, parameter)["sum"].share_memory_()

    def _is_rowwise(self, parameter: Tensor) -> bool:
        return False

    def _torch_can_step(self, parameter: Tensor) -> bool:
        return super()._torch_can_step(parameter) and not self._is_rowwise(parameter)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._check_numbers(group, "lr_decay", "initial_accumulator_value", "eps")

    def _capture_obstacle(self, group: Group) -> str | None:
        return "with lr_decay" if group["lr_decay"] else None

    def _state_shapes(self, group: Group, parameter: Tensor) -> dict[str, torch.Size]:
        return {"sum": parameter.shape[:1] if self._is_rowwise(parameter) else parameter.shape}

    def _state_of(self, group: Group, parameter: Tensor) -> State:
        return self._counted_state(group, parameter, group["initial_accumulator_value"])

    def _next_update(self, group: Group, parameter: Tensor) -> Update:
        step = scalar(self._state_of(group, parameter)["step"].add_(1))
        return Update(
            Rule.ROWWISE_ADAGRAD if self._is_rowwise(parameter) else Rule.ADAGRAD,
            scalar(group["lr"]) / (1 + (step - 1) * group["lr_decay"]),
            float(group["weight_decay"]),
            group["eps"],
            maximize=group["maximize"],
        )

    def _torch_step(self, group: Group, parameters: list[Tensor], grads: list[Tensor]) -> None:
        states = [self._state_of(group, parameter) for parameter in parameters]
        adagrad(
            parameters,
            grads,
            [state["sum"] for state in states],
            [state["step"] for state in states],
            has_complex=any(parameter.is_complex() for parameter in parameters),
            **{name: group[name] for name in _SETTINGS},
        )


class RowwiseAdagrad(Adagrad):
    """Adagrad that sums each row's mean squared gradient, for parameters of rank 2 or more."""

    def _is_rowwise(self, parameter: Tensor) -> bool:
        return parameter.dim() >= 2
