"""Random equations, shapes and strides against NumPy, with gradients."""

import math
import random

import numpy as np
import pytest
import torch

import torch_lookup_ops as tlo

SMALL = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, 7]
LARGE = [2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 33, 48, 64, 70, 130, 300, 600, 1100, 2500, 20000]


def scattered(rng, shape, dtype):
    """Small integers, whose sums are exact, in memory that is permuted, spaced or expanded."""
    order = list(range(len(shape)))
    if rng.random() < 0.3:
        rng.shuffle(order)
    kinds = rng.choices(["plain", "spaced", "padded", "expanded"], [12, 1, 1, 1], k=len(shape))
    stored = [
        {"plain": n, "spaced": 2 * n, "padded": n + 3, "expanded": min(n, 1)}[kind]
        for n, kind in zip(shape, kinds, strict=True)
    ]
    tensor = torch.randint(-2, 3, [stored[axis] for axis in order]).to(dtype)
    if dtype.is_complex:
        tensor = tensor + 1j * torch.randint_like(tensor.real, -2, 3)
    tensor = tensor.permute([order.index(axis) for axis in range(len(shape))])
    cuts = {"spaced": slice(None, None, 2), "padded": slice(1, -2)}
    return tensor[tuple(cuts.get(kind, slice(None)) for kind in kinds)].expand(shape)


def draw(rng, choices, most_operands, most_terms):
    while True:
        sizes = {label: rng.choice(choices) for label in "abcDE"[: rng.randint(1, 5)]}
        if math.prod(sizes.values()) <= most_terms:
            break
    terms, shapes = [], []
    for _ in range(rng.choice([2, rng.randint(1, most_operands)])):
        term = rng.sample(list(sizes), rng.randint(len(sizes) // 2, len(sizes)))
        if rng.random() < 0.5:
            term.sort()
        if term and sizes[term[0]] < 10 and rng.random() < 0.15:
            term.insert(rng.randint(0, len(term)), term[0])
        broadcast = {label for label in term if rng.random() < 0.05}
        terms.append("".join(term))
        shapes.append([1 if label in broadcast else sizes[label] for label in term])
    used = sorted(set("".join(terms)))
    output = rng.sample(used, rng.randint(0, len(used)))
    return terms, "".join(sorted(output) if rng.random() < 0.5 else output), shapes


def exact(tensor):
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


def gradient(terms, output, arrays, upstream, at):
    """The transpose of a linear map, with a one for each term of the sum."""
    others = [(t, a.conj()) for k, (t, a) in enumerate(zip(terms, arrays, strict=True)) if k != at]
    labels = "".join(dict.fromkeys(terms[at]))
    shape = [arrays[at].shape[terms[at].index(label)] for label in labels]
    equation = ",".join([output, labels, *(term for term, _ in others)]) + "->" + labels
    full = np.einsum(equation, upstream, np.ones(shape), *(array for _, array in others))
    sums = full.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    result = np.zeros(arrays[at].shape, full.dtype)
    places = np.indices(shape, sparse=True)
    result[tuple(places[labels.index(label)] for label in terms[at])] = sums
    return result


def check(rng, dtype, *limits):
    terms, output, shapes = draw(rng, *limits)
    equation = f"{','.join(terms)}->{output}"
    differentiable = dtype in (torch.float32, torch.float64, torch.complex64)
    operands = [scattered(rng, shape, dtype).requires_grad_(differentiable) for shape in shapes]
    arrays = list(map(exact, operands))
    call = f"{equation} {shapes} {[operand.stride() for operand in operands]}"
    result = tlo.einsum(equation, *operands)
    expected = torch.as_tensor(np.einsum(equation, *arrays).copy()).to(dtype)
    assert result.is_contiguous() and result.dtype == dtype, call
    assert torch.equal(result, expected), call
    if differentiable:
        upstream = scattered(rng, result.shape, dtype)
        for at, grad in enumerate(torch.autograd.grad(result, operands, upstream)):
            expected = gradient(terms, output, arrays, exact(upstream), at)
            np.testing.assert_array_equal(exact(grad), expected, f"operand {at} of {call}")


DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64, torch.int32], ids=str)
def test_many_small_operands(dtype, backend):
    rng = random.Random(str(dtype))
    for _ in range(120):
        check(rng, dtype, SMALL, 6, 2000)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes_around_the_kernels_blocks(dtype):
    rng = random.Random(str(dtype))
    for _ in range(250):
        check(rng, dtype, LARGE, 3, 200_000)
