import random

import numpy as np
import oracles
import pytest
import torch
from numpy.testing import assert_array_equal
from oracles import bits, doubles

import torch_lookup_ops as tlo

pytestmark = pytest.mark.usefixtures("backend")
OP = torch.ops.torch_lookup_ops.take_along_axis


def picked_elements(shape, rows, axis, broadcast):
    """The flat element of x behind each element of the result, or -1."""
    numbers = np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
    numbers = np.insert(numbers, shape[axis], -1, axis)
    if not broadcast:
        kept = [slice(size) for size in rows.shape]
        kept[axis] = slice(None)
        numbers = numbers[tuple(kept)]
    return np.take_along_axis(numbers, rows, axis)


def expected_gradient(shape, picked, upstream):
    sums = np.bincount(picked.ravel() + 1, doubles(upstream).ravel(), int(np.prod(shape)) + 1)
    return sums[1:].reshape(shape)


def draw_call(rng, dtypes, make):
    shape = rng.choices([0, 1, 2, 3, 9, 12], [1, 4, 4, 4, 4, 4], k=rng.randint(1, 4))
    axis, broadcast = rng.randrange(-len(shape), len(shape)), rng.random() < 0.6
    if broadcast:
        index_shape = [rng.choice([1, size, size] if size != 1 else [1, 3]) for size in shape]
    else:
        index_shape = [rng.choice([size, rng.randint(0, size)]) for size in shape]
    index_shape[axis] = rng.choice([0, 1, 1, 4, 4, 20])
    policy = rng.choice(oracles.POLICIES)
    reach = shape[axis] + (0 if policy == "error" and rng.random() < 0.8 else 4)
    indices = oracles.draw_indices(rng, index_shape, rng.choice([0, -reach]), reach)
    if indices.numel() and rng.random() < 0.3:
        indices = indices.narrow(rng.randrange(len(shape)), 0, 1).expand(index_shape)
    x = oracles.restrided(make(shape, rng.choice(dtypes)), rng)
    return x, indices, axis, {"broadcast": broadcast, "out_of_range": policy}


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_copy_the_right_bits(seed):
    rng = random.Random(seed)
    for _ in range(80):
        x, indices, axis, options = draw_call(rng, oracles.ALL_DTYPES, oracles.random_bits)
        call = rng.choice([tlo.take_along_axis, OP])
        try:
            rows = oracles.resolve(indices, x.shape[axis], options["out_of_range"], from_end=True)
        except IndexError:
            with pytest.raises(IndexError, match="take_along_axis: indices"):
                call(x, indices, axis, **options)
            continue
        elements = np.pad(bits(x).reshape(-1, x.element_size()), [(0, 1), (0, 0)])
        expected = elements[picked_elements(x.shape, rows, axis, options["broadcast"])]
        result = call(x, indices, axis, **options)
        assert_array_equal(bits(result), expected, strict=True)
        out = oracles.restrided(torch.empty_like(result), rng)
        assert_array_equal(bits(call(x, indices, axis, **options, out=out)), expected)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_give_the_right_gradient(seed):
    rng = random.Random(seed)
    for _ in range(80):
        x, indices, axis, options = draw_call(rng, oracles.FLOAT_DTYPES, oracles.small_integers)
        try:
            rows = oracles.resolve(indices, x.shape[axis], options["out_of_range"], from_end=True)
        except IndexError:
            continue
        result = tlo.take_along_axis(x.requires_grad_(), indices, axis, **options)
        upstream = oracles.restrided(oracles.small_integers(result.shape, x.dtype), rng)
        result.backward(upstream)
        picked = picked_elements(x.shape, rows, axis, options["broadcast"])
        expected = oracles.rounded(expected_gradient(x.shape, picked, upstream), x.dtype)
        assert_array_equal(doubles(x.grad), expected)


@pytest.mark.large
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("index_shape", [(1500, 13), (1, 13), (1500, 2), (1500, 50)], ids=str)
@pytest.mark.parametrize("odd_index", [0, -1, 12])
def test_short_lists_with_one_index_that_is_not_plain(odd_index, index_shape, index_dtype):
    x = oracles.small_integers((1500, 12), torch.float32).requires_grad_()
    indices = torch.randint(12, (index_shape[0], 64), dtype=index_dtype)[:, : index_shape[1]]
    indices[len(indices) // 2, 1] = odd_index
    picked = picked_elements(x.shape, oracles.resolve(indices, 12, "zero", from_end=True), 1, True)
    result = tlo.take_along_axis(x, indices, out_of_range="zero")
    result.backward(upstream := oracles.small_integers(picked.shape, torch.float32))
    assert_array_equal(doubles(result), np.append(doubles(x), 0)[picked])
    assert_array_equal(doubles(x.grad), expected_gradient(x.shape, picked, upstream))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape, index_shape, axis",
    [
        ((300, 700), (300, 650), 1),
        ((3000, 7), (3000, 3), 1),
        ((900, 333), (500, 333), 0),
        ((5, 200), (3000, 200), 0),
        ((3, 700, 210), (3, 90, 210), 1),
        ((30, 90, 24), (30, 200, 1), 1),
        ((1, 500), (600, 300), 1),
        ((500, 400), (1, 300), 1),
        ((7, 9, 30, 50), (1, 1, 30, 40), 3),
        ((40, 1, 60), (40, 70, 20), 2),
        ((40, 9000), (40, 1), 1),
        ((200_000,), (150_000,), 0),
    ],
)
def test_large_calls_at_any_thread_count(shape, index_shape, axis, dtype, threads, backend):
    x = torch.randn(shape).to(dtype).requires_grad_()
    indices = torch.randint(-shape[axis], shape[axis] + 1, index_shape)
    rows = np.where(indices.cpu() == shape[axis], -1, indices.cpu() % shape[axis])
    picked = picked_elements(shape, rows, axis, True)
    upstream = torch.randn(picked.shape).to(dtype)
    gradients = []
    for number in (1, 2, 5) if backend == "cpu" else (2,):
        threads(number)
        result = tlo.take_along_axis(x, indices, axis, out_of_range="zero")
        assert_array_equal(doubles(result), np.append(doubles(x), 0)[picked])
        gradients.append(torch.autograd.grad(result, x, upstream)[0])
        assert torch.equal(gradients[0], gradients[-1])
    expected = expected_gradient(shape, picked, upstream)
    rounding = torch.finfo(dtype).eps
    np.testing.assert_allclose(doubles(gradients[0]), expected, rtol=rounding, atol=2e-4)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape, index_shape, axis",
    [
        ((90_000,), (400_001,), 0),
        ((20_000,), (330_000,), 0),
        ((2, 50_000), (2, 140_000), 1),
        ((3000, 70), (4000, 70), 0),
    ],
)
def test_many_threads_share_one_long_list(shape, index_shape, axis, dtype, threads, backend):
    x = torch.zeros(shape, dtype=dtype, requires_grad=True)
    indices, upstream = torch.randint(shape[axis], index_shape), torch.randn(index_shape).to(dtype)
    result, gradients = tlo.take_along_axis(x, indices, axis), []
    for number in (1, 13) if backend == "cpu" else (2,):
        threads(number)
        gradients += torch.autograd.grad(result, x, upstream, retain_graph=True)
    assert torch.equal(gradients[0], gradients[-1])
    expected = expected_gradient(
        shape, picked_elements(shape, indices.cpu().numpy(), axis, True), upstream
    )
    np.testing.assert_allclose(doubles(gradients[0]), expected, torch.finfo(dtype).eps, 2e-4)


@pytest.mark.parametrize("index", [3, 100, -7, -4, 2**32 + 1, -(2**63)])
def test_indices_never_wrap_or_truncate_silently(index):
    message = rf"indices\[1\] is {index}, but axis 0 of x takes indices -3 to 2"
    with pytest.raises(IndexError, match=message):
        tlo.take_along_axis(torch.tensor([10, 20, 30]), torch.tensor([0, index]), 0)


def test_the_largest_uint64_is_not_minus_one():
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        tlo.take_along_axis(torch.zeros(3), torch.tensor([2**64 - 1], dtype=torch.uint64))


def test_no_axis_flattens_both():
    x = torch.arange(6.0).view(2, 3).t().requires_grad_()
    result = tlo.take_along_axis(x, torch.tensor([[1, -1], [1, 2]]), None)
    result.sum().backward()
    assert result.tolist() == [3, 5, 3, 1]
    assert x.grad.tolist() == [[0, 2], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    "index_shape, options, message",
    [
        ((2,), {}, "same rank"),
        ((2, 2), {}, "axis 0 must have size 3 or 1"),
        ((4, 2), {"broadcast": False}, "size at most 3"),
        ((3, 2), {"axis": 2}, "axis is 2, but must be from -2 to 1"),
        ((3, 2), {"out_of_range": "fill"}, "out_of_range is 'fill'"),
    ],
)
@pytest.mark.parametrize("call", [tlo.take_along_axis, OP])
def test_bad_arguments_are_named(call, index_shape, options, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(3, 4), torch.zeros(index_shape, dtype=torch.int64), **options)
