"""The primitives of types.Backend as Triton kernels, for CUDA and ROCm.

A kernel's arguments are named tuples, which Triton flattens. It compiles a field that is None, 1 or
a constexpr into the kernel, so any integer argument may turn out to be a constant.
A tuple that holds other tuples must end with a constexpr field: Triton 3.6 otherwise forgets the
inner tuples' constants at the first loop.
"""

from typing import Any

from .. import portable
from .bags import bag_dots as bag_dots
from .bags import bag_max as bag_max
from .bags import bag_sum as bag_sum
from .collection import stack_ids as stack_ids
from .grouping import group as group
from .log_softmax import log_softmax_gradient as log_softmax_gradient
from .log_softmax import log_softmax_take as log_softmax_take
from .quantized import quantized_dots as quantized_dots
from .quantized import quantized_lookup as quantized_lookup
from .quantized import quantized_max as quantized_max
from .quantized import quantized_sum as quantized_sum
from .row_sums import sums_compact as sums_compact
from .row_sums import sums_dense as sums_dense
from .row_sums import sums_norm as sums_norm
from .select import lookup as lookup
from .select import lookup_into as lookup_into
from .select import lookup_transpose as lookup_transpose
from .select import take as take
from .select import take_into as take_into
from .select import take_transpose as take_transpose
from .update import sums_update as sums_update


def __getattr__(name: str) -> Any:
    """A primitive without a kernel here is the plain-torch one."""
    return getattr(portable, name)
