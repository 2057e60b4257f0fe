"""Log-probabilities of labels, and their gradient."""

from torch import Tensor

from ..types import Labels
from .calls import native, summable

_log_softmax_take = native("log_softmax_take")
_log_softmax_gradient = native("log_softmax_gradient")


def log_softmax_take(logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    return _log_softmax_take(logits, *labels)


def log_softmax_gradient(
    logits: Tensor, labels: Labels, upstream: Tensor, norms: Tensor, out: Tensor
) -> None:
    _log_softmax_gradient(logits, *labels, summable(upstream, logits), summable(norms, logits), out)
