"""One step of an einsum in plain torch. Shapes may be symbolic throughout."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..checks import HALF_DTYPES
from .parse import distinct
from .plan import matrix_axes


def plain_step(
    inputs: Sequence[str],
    output: str,
    *operands: Tensor,
    matmul: Callable[[Tensor, Tensor], Tensor] | None = torch.bmm,
) -> Tensor:
    """One step, with any strides and perhaps as a view. `matmul` multiplies batches of matrices."""
    terms, tensors = zip(*map(_take_diagonals, inputs, operands), strict=True)
    kept = distinct(output)
    summed = "".join(label for label in distinct("".join(terms)) if label not in kept)
    if matmul is not None and len(terms) == 2 and summed and _is_matrix_product(terms, summed):
        result = _matrix_product(terms, tensors, kept, summed, matmul)
    else:
        result = _sum_of_products(terms, tensors, kept, summed)
    return _put_diagonals(result, output)


def _take_diagonals(term: str, tensor: Tensor) -> tuple[str, Tensor]:
    for label in distinct(term):
        while term.count(label) > 1:
            first = term.index(label)
            tensor = tensor.diagonal(0, first, term.index(label, first + 1))
            term = term.replace(label, "", 2) + label
    return term, tensor


def _put_diagonals(tensor: Tensor, output: str) -> Tensor:
    for axis, label in enumerate(output):
        if (first := output.index(label)) < axis:
            tensor = tensor.movedim(first, -1).diag_embed(0, first, axis)
    return tensor


def _aligned(term: str, tensor: Tensor, labels: str) -> Tensor:
    """A view with one axis for each of `labels`, of size 1 where `term` lacks the label."""
    if term == labels:
        return tensor
    tensor = tensor.permute([term.index(label) for label in labels if label in term])
    for axis, label in enumerate(labels):
        if label not in term:
            tensor = tensor.unsqueeze(axis)
    return tensor


def _sum_of_products(
    terms: Sequence[str], tensors: Sequence[Tensor], kept: str, summed: str
) -> Tensor:
    dtype = tensors[0].dtype
    product, *others = (_aligned(t, x, kept + summed) for t, x in zip(terms, tensors, strict=True))
    if dtype in HALF_DTYPES and len(others) + bool(summed) > 1:
        product = product.float()
    for other in others:
        product = product * other
    if summed:
        product = product.sum(list(range(len(kept), product.dim())), dtype=product.dtype)
    return product.to(dtype)


def _is_matrix_product(terms: Sequence[str], summed: str) -> bool:
    left, right = map(set, terms)
    return left != right and set(summed) <= left & right


def _matrix_product(
    terms: Sequence[str],
    tensors: Sequence[Tensor],
    kept: str,
    summed: str,
    matmul: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    if kept[-1] not in terms[1]:  # The other order gives the result's last axis a stride of 1.
        terms, tensors = terms[::-1], tensors[::-1]
    left, right = terms
    sizes = dict(zip(left + right, (*tensors[0].shape, *tensors[1].shape), strict=True))
    batch, rows, columns = matrix_axes(left, right, kept)

    def matrices(at: int, *groups: str) -> Tensor:
        shape = [math.prod([sizes[label] for label in group]) for group in groups]
        return _aligned(terms[at], tensors[at], "".join(groups)).reshape(shape)

    product = matmul(matrices(0, batch, rows, summed), matrices(1, batch, summed, columns))
    labels = batch + rows + columns
    return _aligned(labels, product.reshape([sizes[label] for label in labels]), kept)
