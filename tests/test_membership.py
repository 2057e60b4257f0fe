import numpy as np
import pytest
import torch
from membership import Membership, Sample

import torch_lookup_ops as tlo


def floats(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def ids(*shape, low=0, high=6):
    return torch.randint(low, high, shape)


def offsets(bags, entries):
    return torch.cat([torch.zeros(1, dtype=torch.int64), ids(bags - 1, high=entries).sort().values])


def distinct_ids(bags):
    """Finite differences cannot follow a tie in max."""
    return torch.rand(bags, 6).argsort()[:, :4].contiguous()


def ragged(n):
    return floats(6, 2), ids(3 * n), offsets(n, 3 * n), floats(3 * n)


def bag(reduce, **options):
    return lambda t, i, w=None: tlo.embedding_bag(t, i, reduce=reduce, weights=w, **options)


def ragged_bag(reduce, **options):
    return lambda t, i, o, w: tlo.embedding_bag(t, i, o, reduce=reduce, weights=w, **options)


SAMPLES = [
    Sample("lookup", lambda n: (floats(6, 4), ids(n, 2)), tlo.embedding_lookup),
    Sample(
        "lookup-op-of-vector",
        lambda n: (floats(6), ids(n)),
        lambda t, i: torch.ops.torch_lookup_ops.embedding_lookup(t, i),
    ),
    Sample(
        "lookup-complex-shard",
        lambda n: (floats(4, 2, 3, dtype=torch.complex128), ids(n)),
        lambda t, i: tlo.embedding_lookup(t, i, row_offset=1, out_of_range="zero"),
    ),
    Sample("take", lambda n: (floats(n, 6), ids(n, 4, low=-6)), tlo.take_along_axis),
    Sample(
        "take-op-broadcast",
        lambda n: (floats(1, 6, 4), ids(n, 2, 1)),
        lambda x, i: torch.ops.torch_lookup_ops.take_along_axis(x, i, 1),
    ),
    Sample(
        "take-complex-gather",
        lambda n: (floats(5, 4, dtype=torch.complex128), ids(n, 2)),
        lambda x, i: tlo.take_along_axis(x, i, 0, broadcast=False, out_of_range="wrap"),
    ),
    Sample(
        "take-flat",
        lambda n: (floats(2, 4), ids(n, 2)),
        lambda x, i: tlo.take_along_axis(x, i, None),
    ),
    Sample("bag-sum", lambda n: (floats(6, 2, 3), ids(n, 2, 4)), bag("sum")),
    Sample("bag-mean-weighted", lambda n: (floats(6, 3), ids(n, 4), floats(n, 4)), bag("mean")),
    Sample("bag-max-weighted", lambda n: (floats(6, 3), distinct_ids(n), floats(n, 4)), bag("max")),
    Sample("bag-ragged-mean-padding", ragged, ragged_bag("mean", padding_idx=2)),
    Sample("bag-ragged-max", ragged, ragged_bag("max", row_offset=1, out_of_range="zero")),
    Sample(
        "bag-op",
        lambda n: (floats(6, 3), ids(n, 4)),
        lambda t, i: torch.ops.torch_lookup_ops.embedding_bag(t, i, reduce="mean"),
    ),
]


@Membership.of(SAMPLES)
class TestMembership(Membership):
    pass


def test_vmap_over_an_empty_batch():
    tables, batch = floats(0, 6, 3), ids(0, 2, 4)
    assert torch.vmap(tlo.embedding_lookup)(tables, batch).shape == (0, 2, 4, 3)
    assert torch.vmap(bag("max"))(tables, batch).shape == (0, 2, 3)


@pytest.mark.parametrize("fraction", [np.float32(0.5), torch.tensor(0.5)])
def test_a_fractional_option_is_not_truncated(fraction):
    with pytest.raises(TypeError, match="row_offset"):
        tlo.embedding_lookup(floats(6, 3), ids(2), row_offset=fraction)
    with pytest.raises(TypeError, match="row_offset"):
        tlo.embedding_bag(floats(6, 3), ids(2), reduce="sum", row_offset=fraction)
    with pytest.raises(TypeError, match="axis"):
        tlo.take_along_axis(floats(6), ids(2), fraction)
