"""einsum on equations from real models: forward, backward, other dtypes and tiny calls."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import around, compiled, filled, short

# The seed varies the sizes that are given as floats.
EQUATIONS: list[tuple[str, str, dict[str, float]]] = [
    ("row dots", "bd,bd->b", dict(b=32768.0, d=128)),
    ("candidate scores", "bd,bkd->bk", dict(b=1024.0, k=50.0, d=96)),
    ("attention pooling", "bk,bkd->bd", dict(b=1024.0, k=50.0, d=128)),
    ("DistMult", "bd,bd,bd->b", dict(b=16384.0, d=200.0)),
    ("weighted row dots", "bnd,bnd,d->bn", dict(b=256.0, n=100.0, d=64)),
    ("rotations 3x3", "bij,bjk->bik", dict(b=100000.0, i=3, j=3, k=3)),
    ("transforms 4x4", "bij,bjk->bik", dict(b=65536.0, i=4, j=4, k=4)),
    ("covariances 8x8", "bij,bkj->bik", dict(b=16384.0, i=8, j=8, k=8)),
    ("blocks 16x16", "bij,bjk->bik", dict(b=4096.0, i=16, j=16, k=16)),
    ("blocks 32x32", "bij,bjk->bik", dict(b=1024.0, i=32, j=32, k=32)),
    ("skinning", "bvij,bvj->bvi", dict(b=16.0, v=6890, i=4, j=4)),
    ("DLRM interaction", "bnd,bmd->bnm", dict(b=2048.0, n=27, m=27, d=64)),
    ("attention scores", "bqhd,bkhd->bhqk", dict(b=8.0, q=128.0, k=128.0, h=12, d=64)),
    ("attention values", "bhqk,bkhd->bqhd", dict(b=8.0, q=128.0, k=128.0, h=12, d=64)),
    ("decoding scores", "bhd,bshd->bhs", dict(b=16.0, s=1024.0, h=8, d=64)),
    ("decoding values", "bhs,bshd->bhd", dict(b=16.0, s=1024.0, h=8, d=64)),
    ("grouped-query scores", "bghd,bshd->bhgs", dict(b=8.0, s=1024.0, g=4, h=8, d=128)),
    ("relative positions", "bhld,lrd->bhlr", dict(b=4.0, h=12, l=128.0, r=128.0, d=64)),
    ("linear attention", "bshd,bshe->bhde", dict(b=8.0, s=1024.0, h=8, d=32, e=32)),
    ("bilinear form", "bi,ij,bj->b", dict(b=8192.0, i=128.0, j=128.0)),
    ("RESCAL", "bi,bij,bj->b", dict(b=1024.0, i=64, j=64)),
    ("bilinear layer", "bi,oij,bj->bo", dict(b=512.0, o=32.0, i=64, j=64)),
    ("outer products", "bi,bj->bij", dict(b=4096.0, i=32, j=48.0)),
    ("rotary angles", "i,j->ij", dict(i=32768.0, j=64)),
    ("traces", "bii->b", dict(b=32768.0, i=8)),
    ("traces of products", "bij,bji->b", dict(b=4096.0, i=24, j=24)),
    ("CP reconstruction", "ir,jr,kr->ijk", dict(i=128.0, j=128.0, k=128.0, r=16)),
    ("MTTKRP", "ijk,jr,kr->ir", dict(i=160.0, j=160.0, k=160.0, r=16)),
    ("Tucker", "abc,ia,jb,kc->ijk", dict(a=16, b=16, c=16, i=128.0, j=128.0, k=128.0)),
    ("tensor train", "aib,bjc,ckd->aijkd", dict(a=4, b=16, c=16, d=4, i=48.0, j=48.0, k=48.0)),
    ("triangle update", "ikc,jkc->ijc", dict(i=96.0, j=96.0, k=96.0, c=128)),
    ("graph convolution", "nctv,vw->nctw", dict(n=16.0, c=64, t=100.0, v=25, w=25)),
    ("experts", "ecd,edf->ecf", dict(e=8, c=128.0, d=512, f=1024.0)),
    ("projection to heads", "bsd,dhe->bshe", dict(b=4, s=512.0, d=768, h=12, e=64)),
    ("large matmul", "ij,jk->ik", dict(i=1024.0, j=1024.0, k=1024.0)),
]
OTHER_DTYPES = (
    "row dots",
    "blocks 16x16",
    "attention scores",
    "decoding values",
    "RESCAL",
    "large matmul",
)
TINY = ("ij,jk->ik", "i,i->", "bij,bjk->bik", "i,j->ij", "ij->i", "ii->", "bi,ij,bj->b")


def draw(rng: random.Random) -> Iterator[tuple[str, str, list[list[int]]]]:
    for name, equation, typical in EQUATIONS:
        sizes = {
            k: size if isinstance(size, int) else around(rng, size) for k, size in typical.items()
        }
        shapes = [
            [sizes[label] for label in term] for term in equation.partition("->")[0].split(",")
        ]
        listed = " ".join(f"{label}={size}" for label, size in sizes.items())
        yield f"{name} `{equation}` {listed}", equation, shapes


def jax_einsum(equation: str, operands: list[Tensor]) -> Call:
    import jax

    function = jax.jit(functools.partial(jax.numpy.einsum, equation))
    arrays = [jax.numpy.asarray(operand.numpy()) for operand in operands]
    return lambda _: function(*arrays).block_until_ready()


def calling(function: Callable[..., Any], *arguments: Any) -> Call:
    return lambda _: function(*arguments)


def against_torch(name: str, equation: str, operands: list[Tensor], ours: Any = tlo.einsum) -> Case:
    stock = calling(torch.einsum, equation, *operands)
    return Case(name, calling(ours, equation, *operands), {"torch": lambda: stock})


def forward_case(name: str, equation: str, operands: list[Tensor]) -> Case:
    case = against_torch(name, equation, operands)
    case.peers["compile"] = lambda: calling(
        compiled(lambda *xs: torch.einsum(equation, *xs)), *operands
    )
    case.peers["jax"] = lambda: jax_einsum(equation, operands)
    return case


def forward(rng: random.Random) -> Iterator[Case]:
    for name, equation, shapes in draw(rng):
        yield forward_case(name, equation, list(map(filled, shapes)))


def backward_case(name: str, equation: str, operands: list[Tensor]) -> Case:
    def gradients(einsum: Callable[..., Tensor]) -> Call:
        result = einsum(equation, *operands)
        upstream = filled(result.shape)
        return lambda _: torch.autograd.grad(result, operands, upstream, retain_graph=True)

    return Case(name, gradients(tlo.einsum), {"torch": lambda: gradients(torch.einsum)})


def backward(rng: random.Random) -> Iterator[Case]:
    for name, equation, shapes in draw(rng):
        yield backward_case(name, equation, [filled(shape).requires_grad_() for shape in shapes])


def dtypes(rng: random.Random) -> Iterator[Case]:
    for name, equation, shapes in draw(rng):
        if name.startswith(OTHER_DTYPES):
            for dtype in (torch.float64, torch.bfloat16):
                operands = [filled(shape, dtype) for shape in shapes]
                yield against_torch(f"{name} {short(dtype)}", equation, operands)


def tiny(rng: random.Random) -> Iterator[Case]:
    op = torch.ops.torch_lookup_ops.einsum
    for equation in TINY:
        size = around(rng, 6)
        operands = [filled([size] * len(term)) for term in equation.partition("->")[0].split(",")]
        yield against_torch(f"`{equation}`", equation, operands)
        if equation == TINY[0]:
            for name, ours in (("torch.ops", op), ("module", tlo.nn.Einsum(equation))):
                case = against_torch(f"`{equation}` {name}", equation, operands)
                case.ours = calling(ours, *([equation, operands] if ours is op else operands))
                yield case
            leaves = [operand.clone().requires_grad_() for operand in operands]
            yield against_torch(f"`{equation}` recording", equation, leaves)
            yield backward_case(f"`{equation}` backward", equation, leaves)


SUITES = {
    "einsum": forward,
    "einsum-backward": backward,
    "einsum-dtypes": dtypes,
    "einsum-tiny": tiny,
}
