"""Tables that are split over the ranks of torch.distributed, or replicated on them."""

import torch

if not torch.distributed.is_available():
    raise ImportError("tlo.distributed needs torch.distributed, which this build of torch lacks.")

from ..ops import lookup_sharded  # noqa: F401
from . import ddp  # noqa: F401
from .checkpoint import load_checkpoint, save_checkpoint
from .clip import clip_grad_norm_
from .replicas import exchange_rows
from .tables import ShardedEmbedding, ShardedEmbeddingBag

__all__ = [
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "clip_grad_norm_",
    "exchange_rows",
    "load_checkpoint",
    "save_checkpoint",
]
