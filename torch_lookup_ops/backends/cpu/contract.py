"""Steps of an einsum."""

from ..portable.contract import contraction

__all__ = ["contraction"]
