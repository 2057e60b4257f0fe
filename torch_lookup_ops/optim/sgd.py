"""Stochastic gradient descent, with or without momentum."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from ..backends.types import Rule, Update
from .base import RowOptimizer
from .settings import Group, scalar

_SETTINGS = (
    "lr",
    "momentum",
    "dampening",
    "weight_decay",
    "nesterov",
    "maximize",
    "foreach",
    "fused",
)


class SGD(RowOptimizer):
    """torch.optim.SGD. With a RowGrad or COO gradient, only the rows looked up move."""

    _own_setting = "dampening"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        values = (lr, momentum, dampening, weight_decay, nesterov, maximize, foreach, fused)
        super().__init__(
            params, dict(zip(_SETTINGS, values, strict=True), differentiable=differentiable)
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._check_numbers(group, "momentum", "dampening")
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("SGD: nesterov=True needs a momentum above 0 and a dampening of 0.")

    def _state_shapes(self, group: Group, parameter: Tensor) -> dict[str, torch.Size]:
        return {"momentum_buffer": parameter.shape} if group["momentum"] else {}

    def _next_update(self, group: Group, parameter: Tensor) -> Update:
        is_first = self.state[parameter].get("momentum_buffer") is None
        self._filled_state(group, parameter)
        return Update(
            Rule.SGD,
            scalar(group["lr"]),
            float(group["weight_decay"]),
            beta1=float(group["momentum"]),
            gain=1.0 if is_first else 1.0 - group["dampening"],  # As in torch.
            maximize=group["maximize"],
            nesterov=group["nesterov"],
        )

    def _torch_step(self, group: Group, parameters: list[Tensor], grads: list[Tensor]) -> None:
        buffers = [self.state.get(p, {}).get("momentum_buffer") for p in parameters]
        sgd(parameters, grads, buffers, **{name: group[name] for name in _SETTINGS})
        if group["momentum"]:
            for parameter, buffer in zip(parameters, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer
