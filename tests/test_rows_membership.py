import pytest
import torch
from membership import Membership, Sample

import torch_lookup_ops as tlo
from torch_lookup_ops import Rows


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ids(*shape):
    return torch.randint(6, shape)


TIMES_MATRIX = tlo.nn.Einsum("...i,...ij->...j")
SAMPLES = [
    Sample(
        "dots",
        lambda n: (floats(6, 4), floats(n, 4), ids(n, 5)),
        lambda t, x, i: tlo.einsum("bd,bd,bkd->bk", x, Rows(t, i[:, 0]), Rows(t, i)),
    ),
    Sample(
        "weighted-sum-of-shard",
        lambda n: (floats(4, 2, 3), ids(n, 5), floats(5, n)),
        lambda t, i, w: tlo.einsum(
            "kb,bkij->bij", w, Rows(t, i, row_offset=1, out_of_range="zero")
        ),
    ),
    Sample(
        "matrix",
        lambda n: (floats(6, 4, 5), ids(n, 1), floats(n, 2, 4)),
        lambda t, i, x: TIMES_MATRIX(x, Rows(t, i)),
    ),
]


@pytest.mark.usefixtures("always_fused")
@Membership.of(SAMPLES)
class TestMembership(Membership):
    pass
