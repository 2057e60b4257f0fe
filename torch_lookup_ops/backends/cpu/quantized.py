"""Lookups and bags of quantized rows."""

from torch import Tensor

from ...indexing import POLICIES
from ..coding import Coding
from ..types import Bags
from .calls import bag_arguments, native, summable

quantized_lookup_kernel = native("quantized_lookup")
quantized_sum_kernel = native("quantized_sum")
_quantized_max = native("quantized_max")
_quantized_dots = native("quantized_dots")


def quantized_lookup(
    packed: Tensor, coding: Coding, ids: Tensor, row_offset: int, out_of_range: str
) -> Tensor:
    return quantized_lookup_kernel(packed, *coding, ids, row_offset, POLICIES[out_of_range])


def quantized_sum(
    packed: Tensor, coding: Coding, weights: Tensor | None, mean: bool, bags: Bags
) -> Tensor:
    factors = summable(weights, packed)
    return quantized_sum_kernel(packed, *coding, factors, mean, *bag_arguments(bags))


def quantized_max(
    packed: Tensor, coding: Coding, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    factors = summable(weights, packed)
    return _quantized_max(packed, *coding, factors, with_winners, *bag_arguments(bags))


def quantized_dots(packed: Tensor, coding: Coding, vectors: Tensor, bags: Bags) -> Tensor:
    return _quantized_dots(packed, *coding, summable(vectors, packed), *bag_arguments(bags))
