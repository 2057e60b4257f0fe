"""The primitives of types.Backend on the C++ kernels."""

from .bags import *
from .calls import INSTRUCTION_SET as INSTRUCTION_SET
from .contract import *
from .fused_rows import *
from .log_softmax import *
from .quantized import *
from .row_sums import *
from .select import *
