"""Log-probabilities of labels, and their gradient."""

import math
from collections.abc import Iterator

from torch import Tensor

from ...indexing import resolve
from ..types import Labels, accumulator_of
from .rows import accepted, gather
from .select import take_transpose

# Logits are widened and exponentiated about this many at a time.
_PIECE = 1 << 22


def _classes(logits: Tensor, labels: Labels) -> Tensor:
    size = logits.shape[-1]
    return accepted(resolve(labels.indices, size, "error", 0, labels.ignore_index), size, "error")


def _pieces(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of a few positions each."""
    if logits.numel() <= _PIECE or math.prod(logits.shape[:-1]) == 1:
        yield logits, *others
        return
    axis = next(axis for axis, size in enumerate(logits.shape) if size > 1)
    size = max(1, _PIECE * logits.shape[axis] // logits.numel())
    for views in zip(*(tensor.split(size, axis) for tensor in (logits, *others)), strict=True):
        yield from _pieces(*views)


def log_softmax_take(logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    classes, dtype = _classes(logits, labels), accumulator_of(logits.dtype)
    norms = logits.new_zeros((*logits.shape[:-1], 2), dtype=dtype)
    for piece, norm in _pieces(logits, norms) if logits.numel() else ():
        norm[..., 0] = piece.amax(-1)
        norm[..., 1] = (piece - norm[..., :1]).div_(labels.temperature).exp_().sum(-1).log_()
    norms.masked_fill_((classes < 0).all(-1, keepdim=True), 0)
    values = (gather(logits, -1, classes) - norms[..., :1]) / labels.temperature - norms[..., 1:]
    return values.masked_fill_(classes < 0, 0).contiguous(), norms


def log_softmax_gradient(
    logits: Tensor, labels: Labels, upstream: Tensor, norms: Tensor, out: Tensor
) -> None:
    classes = _classes(logits, labels)
    upstream = upstream.to(norms.dtype).masked_fill(classes < 0, 0) / labels.temperature
    factors = -upstream.sum(-1, keepdim=True) * norms[..., 1:].neg().exp()
    classes = classes.masked_fill(classes < 0, logits.shape[-1])
    for piece, largest, factor, own, named, target in _pieces(
        logits, norms[..., :1], factors, upstream, classes, out
    ):
        shares = (piece - largest).div_(labels.temperature).exp_().mul_(factor)
        shares.masked_fill_(factor == 0, 0)
        target.copy_(shares.add_(take_transpose(own, named, piece.shape, -1, False, "zero")))
