"""Adam with decoupled weight decay."""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ..backends.types import Rule, Update
from .base import RowOptimizer
from .settings import Group, check_number, scalar

_FLAGS = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused")
_SETTINGS = ("lr", "eps", "weight_decay", *_FLAGS)
_STATES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class AdamW(RowOptimizer):
    """torch.optim.AdamW. With a RowGrad or COO gradient, only the rows looked up move or decay."""

    _own_setting = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        values = (
            lr,
            eps,
            weight_decay,
            amsgrad,
            maximize,
            foreach,
            capturable,
            differentiable,
            fused,
        )
        super().__init__(params, dict(zip(_SETTINGS, values, strict=True), betas=betas))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        betas = group["betas"]
        if not isinstance(betas, Sized) or len(betas) != 2:
            raise ValueError(f"AdamW: betas is {betas}, but must be two numbers.")
        self._check_numbers(group, "eps")
        for beta in group["betas"]:
            check_number("AdamW", "one of betas", beta, below=1)

    def _check_torch_step(self, group: Group, parameter: Tensor) -> None:
        super()._check_torch_step(group, parameter)
        if group["capturable"]:
            if parameter.is_cpu and not group["fused"]:
                raise ValueError("AdamW: capturable=True cannot step a dense gradient on the CPU.")
        elif group["foreach"] and any(map(torch.is_tensor, (group["lr"], *group["betas"]))):
            raise ValueError("AdamW: with foreach=True, a tensor lr or beta needs capturable=True.")

    def _lack_in(self, saved: dict[str, Any]) -> str | None:
        """Adamax and Lion have betas and a mean too. With squares of zero, a step would be huge."""
        for state in saved["state"].values():
            if "exp_avg" in state and "exp_avg_sq" not in state:
                return "'exp_avg_sq'"
        return super()._lack_in(saved)

    def _capture_obstacle(self, group: Group) -> str | None:
        return None if group["capturable"] else "without capturable=True"

    def _state_shapes(self, group: Group, parameter: Tensor) -> dict[str, torch.Size]:
        return dict.fromkeys(_STATES if group["amsgrad"] else _STATES[:2], parameter.shape)

    def _next_update(self, group: Group, parameter: Tensor) -> Update:
        step = scalar(self._counted_state(group, parameter)["step"].add_(1))
        lr, (beta1, beta2) = scalar(group["lr"]), map(float, group["betas"])
        return Update(
            Rule.ADAMW,
            lr / (1 - beta1**step),
            lr * float(group["weight_decay"]),
            group["eps"],
            beta1,
            beta2,
            gain=1 - beta1,
            correction=(1 - beta2**step) ** -0.5,
            maximize=group["maximize"],
        )

    def _torch_step(self, group: Group, parameters: list[Tensor], grads: list[Tensor]) -> None:
        states = [self._counted_state(group, parameter) for parameter in parameters]
        means, squares, largest, steps = (
            [state[name] for state in states if name in state] for name in (*_STATES, "step")
        )
        adamw(
            parameters,
            grads,
            means,
            squares,
            largest,
            steps,
            has_complex=any(parameter.is_complex() for parameter in parameters),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in _SETTINGS},
        )
