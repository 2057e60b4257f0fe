"""einsum as a module."""

from typing import Any

import torch
from torch import Tensor

from ..contraction.parse import parse
from ..ops.einsum import einsum


class Einsum(torch.nn.Module):
    """Calls einsum with a fixed equation, which is parsed and checked here."""

    def __init__(self, equation: str) -> None:
        super().__init__()
        self.equation = parse(equation).text

    def forward(self, *operands: Any) -> Tensor:
        return einsum(self.equation, *operands)

    def extra_repr(self) -> str:
        return repr(self.equation)
