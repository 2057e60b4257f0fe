"""Lookups and bags of quantized rows."""

from torch import Tensor

from ...indexing import POLICIES
from ..coding import Coding
from ..types import Bags
from .bags import _bag_dots, _bag_max, _bag_sum
from .calls import bag_arguments, coding_number, native, summable

quantized_lookup_kernel = native("quantized_lookup")


def quantized_lookup(
    packed: Tensor, coding: Coding, ids: Tensor, row_offset: int, out_of_range: str
) -> Tensor:
    return quantized_lookup_kernel(
        packed, coding_number(coding), ids, row_offset, POLICIES[out_of_range]
    )


def quantized_sum(
    packed: Tensor, coding: Coding, weights: Tensor | None, mean: bool, bags: Bags
) -> Tensor:
    factors = summable(weights, packed)
    return _bag_sum(packed, coding_number(coding), factors, mean, *bag_arguments(bags))


def quantized_max(
    packed: Tensor, coding: Coding, weights: Tensor | None, with_winners: bool, bags: Bags
) -> tuple[Tensor, Tensor]:
    factors = summable(weights, packed)
    return _bag_max(packed, coding_number(coding), factors, with_winners, *bag_arguments(bags))


def quantized_dots(packed: Tensor, coding: Coding, vectors: Tensor, bags: Bags) -> Tensor:
    return _bag_dots(packed, coding_number(coding), summable(vectors, packed), *bag_arguments(bags))
