"""Each method of the kernels, and the libraries: exact sums, accuracy, and thread counts."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops.backends.cpu import contract as cpu_contract
from torch_lookup_ops.ops import contract, einsum_tensors

# Sizes that leave ragged vectors, tiles and blocks, named for the method that they suit.
METHODS = {
    "dots": ("bd,bd,d->b", dict(b=700, d=203)),
    "dots-in-parts": ("ij,ij->", dict(i=301, j=999)),
    "dots-strided": ("bii->b", dict(b=5000, i=9)),
    "rows": ("bi,bj->bij", dict(b=301, i=7, j=70)),
    "rows-summed": ("bd,b->d", dict(b=300, d=2100)),
    "rows-in-parts": ("bd,bd->d", dict(b=9000, d=37)),
    "tiles": ("bqhd,bkhd->bhqk", dict(b=2, q=37, k=75, h=3, d=21)),
    "tiles-small": ("bij,bkj->bik", dict(b=1001, i=7, j=6, k=7)),
    "tiles-blocks": ("ji,jk->ik", dict(i=53, j=300, k=333)),
    "tiles-tall": ("aib,bj->aji", dict(a=2, i=1100, b=9, j=19)),
    "tiles-in-parts": ("bix,bjx->ij", dict(b=700, i=13, j=18, x=5)),
    "stacks": ("bikc,bjkc->bijc", dict(b=2, i=9, j=53, k=70, c=29)),
    "stacks-in-parts": ("ikc,kjc->ijc", dict(i=8, j=12, k=600, c=32)),
    "squares": ("bij,bji->bij", dict(b=9, i=70, j=45)),
    "squares-summed": ("bij,bji->b", dict(b=300, i=23, j=40)),
    "squares-rows-summed": ("bij,bji->j", dict(b=30, i=50, j=77)),
    "squares-columns-summed": ("ij,ji->i", dict(i=50, j=3000)),
    "shuffles": ("bij,bkj->bik", dict(b=10001, i=3, j=3, k=3)),
    "shuffles-vectors": ("bij,bj->bi", dict(b=20001, i=3, j=4)),
    "shuffles-outer": ("bi,bj->bij", dict(b=5001, i=4, j=3)),
    "shuffles-shared": ("ij,bjk->bik", dict(b=5001, i=4, j=4, k=3)),
    "shuffles-transposed": ("bji,bjk->bki", dict(b=5001, i=5, j=5, k=2)),
    "shuffles-three": ("bd,bd,bd->b", dict(b=30001, d=3)),
}
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
each_method = pytest.mark.parametrize(("equation", "sizes"), METHODS.values(), ids=list(METHODS))


def operands_of(equation, sizes, fill):
    terms = equation.partition("->")[0].split(",")
    return [fill([sizes[label] for label in term]) for term in terms]


def small_integers(shape):
    return torch.randint(-2, 3, shape).double()


def numpy_einsum(equation, operands):
    arrays = [operand.double().numpy() for operand in operands]
    return torch.tensor(np.einsum(equation, *arrays, optimize=True))


@each_method
def test_exact_sums_are_rounded_once(equation, sizes):
    operands = operands_of(equation, sizes, small_integers)
    expected = numpy_einsum(equation, operands)
    for dtype in FLOATS:
        result = tlo.einsum(equation, *[operand.to(dtype) for operand in operands])
        assert torch.equal(result, expected.to(dtype)), dtype


@each_method
def test_infinities_reach_only_their_own_sums(equation, sizes):
    operands = operands_of(equation, sizes, torch.ones)
    for operand in operands:
        operand.view(-1)[-1] = torch.inf
    expected = torch.tensor(np.einsum(equation, *[operand.numpy() for operand in operands]))
    assert_close(tlo.einsum(equation, *operands), expected, rtol=0, atol=0)


@each_method
def test_same_bits_at_any_thread_count(equation, sizes, threads):
    operands = operands_of(equation, sizes, torch.randn)
    results = []
    for count in (1, 2, 3, 7):
        threads(count)
        results.append(tlo.einsum(equation, *operands))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("equation", "sizes"),
    [
        ("i->", dict(i=5_000_000)),
        ("ij,ij->j", dict(i=1_000_000, j=3)),
        ("ij,ik->jk", dict(i=500_000, j=4, k=8)),
        ("bii->", dict(b=500_000, i=3)),
        ("ij,ji->", dict(i=2000, j=2000)),
    ],
)
def test_long_sums_stay_accurate(equation, sizes):
    """Adding these one by one in float32 is wrong by a percent or so."""
    operands = operands_of(equation, sizes, lambda shape: torch.full(shape, 0.1))
    expected = numpy_einsum(equation, operands)
    assert_close(tlo.einsum(equation, *operands).double(), expected, rtol=3e-6, atol=0)


@pytest.mark.parametrize("equation", ["i,i->", "ji,i->j", "ij,ik->jk"])
def test_long_complex_sums_stay_accurate(equation):
    sizes = dict(i=1_000_000, j=2, k=2)
    operands = operands_of(equation, sizes, lambda shape: torch.full(shape, 0.1 + 0.3j))
    result = tlo.einsum(equation, *operands)
    assert_close(result, torch.full_like(result, (0.1 + 0.3j) ** 2 * sizes["i"]), rtol=3e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(dtype, backend):
    ones = torch.ones(20_000, dtype=dtype)
    for equation in ("i->", "i,i->", "i,i,i->"):
        result = tlo.einsum(equation, *[ones] * equation.count("i"))
        assert_close(result, torch.tensor(20_000).to(dtype), rtol=0, atol=0)


def test_half_intermediates_do_not_overflow(backend):
    large, small = torch.full((4, 4), 256.0).half(), torch.full((4, 40), 2.0**-12).half()
    assert_close(tlo.einsum("ij,jk,kl", large, large, small), torch.full((4, 40), 256.0).half())


@pytest.fixture
def rules(monkeypatch):
    """Sets what the choice of an engine knows about the processor."""

    def forget():
        contract.engine_for.cache_clear()
        einsum_tensors._prepared.cache_clear()

    def set_rules(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(cpu_contract, name, value)
        forget()

    yield set_rules
    forget()


@pytest.mark.parametrize("engine", ["oneDNN", "torch"])
@pytest.mark.parametrize("equation", ["bij,jk->bik", "kj,bij->bik", "jbi,jk->kib"])
def test_large_products_on_the_libraries(engine, equation, rules):
    if engine == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    rules(_HAS_WIDE_VECTORS=True, _BLAS_IS_SLOW=engine == "oneDNN")
    operands = operands_of(equation, dict(b=2, i=257, j=515, k=520), small_integers)
    expected = numpy_einsum(equation, operands).float()
    operands = [operand.float() for operand in operands]
    needs_copies = engine == "oneDNN" and equation.startswith("jbi")
    assert tlo.einsum_plan(equation, *operands).steps[0].engine == (
        "kernel" if needs_copies else engine
    )
    for layout in (
        operands,
        [x.mT.contiguous().mT for x in operands],
        [x.repeat_interleave(2, -1)[..., ::2] for x in operands],
    ):
        result = tlo.einsum(equation, *layout)
        assert result.is_contiguous() and torch.equal(result, expected)
    leaf = operands[0].requires_grad_()
    tlo.einsum(equation, leaf, operands[1]).mul_(2).sum().backward()
    assert_close(
        leaf.grad, torch.autograd.grad(2 * torch.einsum(equation, *operands).sum(), leaf)[0]
    )


def test_onednn_can_be_switched_off(rules):
    rules(_HAS_WIDE_VECTORS=True, _BLAS_IS_SLOW=True, onednn_linear=None)
    x = small_integers((512, 512))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert torch.equal(tlo.einsum("ij,jk", x.float(), x.float()), (x @ x).float())
