"""take_along_axis as a module."""

import torch
from torch import Tensor

from ..checks import check_choice
from ..indexing import POLICIES
from ..ops.take import take_along_axis


class TakeAlongAxis(torch.nn.Module):
    """Calls take_along_axis with fixed options."""

    def __init__(
        self, axis: int | None = -1, *, broadcast: bool = True, out_of_range: str = "error"
    ) -> None:
        super().__init__()
        check_choice("TakeAlongAxis", "out_of_range", out_of_range, POLICIES)
        self.axis, self.broadcast, self.out_of_range = axis, broadcast, out_of_range

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return take_along_axis(
            x, indices, self.axis, broadcast=self.broadcast, out_of_range=self.out_of_range
        )

    def extra_repr(self) -> str:
        return f"axis={self.axis}, broadcast={self.broadcast}, out_of_range={self.out_of_range!r}"
