import torch
from membership import Membership, Sample

import torch_lookup_ops as tlo


def sample(name, equation, shapes, dtype=torch.float64, call=tlo.einsum):
    def make(n):
        return tuple(torch.randn(shape, dtype=dtype) for shape in shapes(n))

    return Sample(name, make, lambda *operands: call(equation, *operands))


def through_op(equation, *operands):
    return torch.ops.torch_lookup_ops.einsum(equation, list(operands))


SAMPLES = [
    sample("op-broadcast", "...ij,...jk", lambda n: [(n, 2, 3), (1, 3, 4)], call=through_op),
    sample("three-way", "bd,bd,d->b", lambda n: [(n, 4), (n, 4), (4,)]),
    sample("trace-and-diagonal", "iij,k->kk", lambda n: [(n, n, 2), (3,)]),
    sample("complex-chain", "bi,ij,bj->b", lambda n: [(n, 2), (2, 3), (n, 3)], torch.complex128),
]


@Membership.of(SAMPLES)
class TestMembership(Membership):
    pass
