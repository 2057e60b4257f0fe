"""The primitives of types.Backend as Triton kernels, for CUDA and ROCm.

A kernel's arguments are named tuples, which Triton flattens. It compiles a field that is None, 1 or
a constexpr into the kernel, so any integer argument may turn out to be a constant.

Two rules keep Triton 3.6 compiling. A tuple that holds other tuples ends with a constexpr field, or
their constants are forgotten at the first loop. A tuple that holds None or a string is never
itself compared with None.
"""

from typing import Any

from .. import portable
from .bags import *
from .collection import *
from .grouping import *
from .log_softmax import *
from .matrices import *
from .products import *
from .row_sums import *
from .select import *
from .update import *


def __getattr__(name: str) -> Any:
    """A primitive without a kernel here is the plain-torch one."""
    return getattr(portable, name)
