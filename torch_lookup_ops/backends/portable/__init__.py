"""The primitives of types.Backend in plain torch, for devices without kernels of ours."""

from .bags import *
from .contract import *
from .fused_rows import *
from .log_softmax import *
from .quantized import *
from .row_sums import *
from .select import *
