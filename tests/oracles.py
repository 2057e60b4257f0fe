"""Independent answers in Python integers and NumPy, and awkward inputs to ask about."""

import numpy as np
import torch

POLICIES = ["error", "zero", "clamp", "wrap"]
INDEX_DTYPES = [
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
]
FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
ALL_DTYPES = [
    torch.bool,
    *INDEX_DTYPES,
    *FLOAT_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.complex64,
    torch.complex128,
]


def resolve(indices, size, policy, offset=0, from_end=False):
    """Rows as a NumPy array, with -1 for none. Raises IndexError where the operators must."""

    def one(index):
        row = index - offset + (size if from_end and index < 0 else 0)
        if 0 <= row < size:
            return row
        if policy == "zero":
            return -1
        if policy == "error" or size == 0:
            raise IndexError(index)
        return row % size if policy == "wrap" else min(max(row, 0), size - 1)

    return np.array([one(i) for i in indices.flatten().tolist()], np.int64).reshape(indices.shape)


def bits(tensor):
    """The bytes of each element, along one more axis."""
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().reshape(*tensor.shape, tensor.element_size())


def doubles(tensor):
    return tensor.detach().to_dense().cpu().double().numpy()


def random_bits(shape, dtype):
    raw = torch.randint(2 if dtype == torch.bool else 256, (int(np.prod(shape)) * dtype.itemsize,))
    return raw.to(torch.uint8).view(dtype).view(tuple(shape))


def small_integers(shape, dtype):
    """Floats whose sums are exact in any order, so that results can be compared exactly."""
    return torch.randint(-3, 4, tuple(shape)).to(dtype)


def restrided(tensor, rng):
    """The same values with their axes stored in a random order, with gaps."""
    if rng.random() < 0.4:
        return tensor
    order = rng.sample(range(tensor.dim()), tensor.dim())
    strides, reach = [0] * tensor.dim(), rng.choice([1, 1, 2])
    for axis in order:
        strides[axis] = reach
        reach = reach * max(tensor.shape[axis], 1) + rng.choice([0, 0, 3])
    storage = torch.zeros((reach + 1) * tensor.element_size(), dtype=torch.uint8).view(tensor.dtype)
    return storage.as_strided(tensor.shape, strides, 1).copy_(tensor)


def draw_indices(rng, shape, low, high):
    """Indices in [low, high), as far as a random integer dtype can hold them."""
    dtype = rng.choice(INDEX_DTYPES)
    limits = torch.iinfo(dtype)
    values = torch.randint(low, max(high, low + 1), tuple(shape))
    return restrided(values.clamp(max(limits.min, low), min(limits.max, 2**62)).to(dtype), rng)


def rounded(array, dtype):
    return torch.from_numpy(np.asarray(array)).to(dtype).double().numpy()
