"""einsum: grammar, dtypes, errors, and its place among PyTorch's tools."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops.backends.cpu import contract as cpu_contract

op = torch.ops.torch_lookup_ops.einsum


def draw(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def numpy_einsum(equation, *operands):
    return torch.tensor(np.einsum(equation, *[x.detach().double().numpy() for x in operands]))


GRAMMAR = [
    ("ij,jk", [(2, 3), (3, 4)]),
    ("bA", [(2, 3)]),
    (" i j , j k -> k i ", [(2, 3), (3, 4)]),
    ("ii", [(3, 3)]),
    ("iji,j->ji", [(2, 3, 2), (3,)]),
    ("...ij,...jk", [(2, 1, 2, 3), (4, 3, 2)]),
    ("i...j,j->j...", [(2, 3, 4, 5), (5,)]),
    ("ij,jk->ik", [(2, 1), (3, 4)]),
    (",i,->i", [(), (3,), ()]),
    ("ij,kl->ik", [(2, 3), (4, 5)]),
    ("ij,jk->ik", [(2, 0), (0, 4)]),
    ("ab,bc,cd,de,ea->", [(2, 3), (3, 4), (4, 5), (5, 6), (6, 2)]),
]


@pytest.mark.parametrize(("equation", "shapes"), GRAMMAR)
def test_every_interface_follows_numpy(equation, shapes, backend):
    operands = draw(*shapes)
    expected = numpy_einsum(equation, *operands)
    assert_close(tlo.einsum(equation, *operands), expected)
    assert_close(tlo.einsum(equation, operands), expected)
    assert_close(op(equation, operands), expected)
    assert_close(tlo.nn.Einsum(equation)(*operands), expected)
    checked = tlo.validate(tlo.einsum, equation, *operands)
    assert (checked.is_meta, checked.shape, checked.dtype) == (True, expected.shape, expected.dtype)


def test_an_ellipsis_that_the_output_lacks_is_summed():
    (x,) = draw((2, 3, 4))
    assert_close(tlo.einsum("...i->i", x), x.sum((0, 1)))


def test_sublists():
    a, b = draw((5, 2, 3), (3, 4))
    assert_close(tlo.einsum(a, [..., 0, 51], b, (51, 2), [..., 2, 0]), (a @ b).mT)
    assert_close(tlo.einsum(b, [26, 25]), b.T)
    for label in (52, 1.0):
        with pytest.raises(ValueError, match=f"{label}, but labels are 0 to 51"):
            tlo.einsum(b, [0, label])
    with pytest.raises(TypeError, match="list of labels"):
        tlo.einsum(a, b)


def test_more_axes_than_letters(backend):
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXY"
    a, b = draw((2, 3, 4), (3, 4))
    result = tlo.einsum(f"...Z,...Z,{letters}->...", a, b, torch.ones([1] * 51))
    assert_close(result, (a * b).sum(-1))


def test_repeated_output_labels_write_diagonals(backend):
    x, v = draw((2, 3), (3,))
    assert_close(tlo.einsum("i->ii", v), v.diag())
    assert_close(tlo.einsum("ij,j->ii", x, v), (x @ v).diag())
    expected = torch.zeros(3, 2, 3, 3, dtype=x.dtype)
    for j in range(3):
        expected[j, :, j, j] = x[:, j]
    assert_close(tlo.einsum("ij->jijj", x), expected)
    assert tlo.einsum("i->ii", torch.tensor([torch.inf, torch.nan]))[0, 1] == 0


@pytest.mark.parametrize("equation", ["ij->ij", "ij->ji", "ii->i"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_result_never_shares_memory_with_an_operand(equation, dtype):
    x = torch.ones(3, 3, dtype=dtype)
    tlo.einsum(equation, x).zero_()
    assert x.sum() == 9


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk->ik", [(2, 3), (4, 5)], "label 'j' has size 3 in operand 0.* size 4 in operand 1"),
        ("...i,...i", [(2, 3), (4, 3)], r"axis -1 of '\.\.\.' has size 2 .* size 4"),
        ("ii", [(1, 3)], "label 'i' has sizes 1 and 3 in operand 0"),
        ("ijk", [(2, 3)], r"operand 0 has shape \[2, 3\], but its term 'ijk' needs rank 3"),
        ("i...jk", [(2, 3)], "needs rank at least 3"),
        ("ij,jk", [(2, 3)], "terms for 2 operands, but got 1"),
        ("i", [], "terms for 1 operands, but got 0"),
        ("ij->k", [(2, 3)], "output label 'k' is in no operand"),
        ("i1", [(2, 3)], "'1' is not a label"),
        ("..i", [(2, 3)], r"'\.' is not a label"),
        ("i->i->i", [(2,)], "'-' is not a label"),
        ("...i...", [(2, 3)], "more than one ellipsis"),
    ],
)
def test_errors_quote_the_equation_and_name_the_cause(equation, shapes, message):
    operands = draw(*shapes)
    calls = [
        lambda: tlo.einsum(equation, *operands),
        lambda: tlo.nn.Einsum(equation)(*operands),
        lambda: tlo.validate(tlo.einsum, equation, *operands),
        lambda: tlo.einsum_plan(equation, *shapes),
    ]
    for call in [*calls, lambda: op(equation, operands)] if operands else calls:
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert repr(equation) in str(caught.value)


def test_module_checks_its_equation_when_built():
    with pytest.raises(ValueError, match="output label 'k'"):
        tlo.nn.Einsum("ij->k")
    assert repr(tlo.nn.Einsum("ij->i")) == "Einsum('ij->i')"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_operands_that_are_not_dense_tensors_are_refused(requires_grad):
    x = torch.ones(2, 2, requires_grad=requires_grad)
    with pytest.raises(TypeError, match=r"operand 1 must be a tensor.* float"):
        tlo.einsum("ij,", x, 2.0)
    with pytest.raises(TypeError, match="operand 1 must be a dense tensor"):
        tlo.einsum("ij,ij", x, x.to_sparse())
    with pytest.raises(ValueError, match="operand 1 is on meta"):
        tlo.einsum("ij,ij", x, x.to("meta"))


def test_the_operator_of_a_step_checks_it():
    step, x = torch.ops.torch_lookup_ops._contract, torch.ones(2, dtype=torch.int32)
    with pytest.raises(ValueError, match="no second"):
        step(x, None, x, "i,i->")
    with pytest.raises(TypeError, match="mixes"):
        step(x, x.long(), None, "i,i->")
    with pytest.raises(TypeError, match="bool"):
        step(x.bool(), None, None, "i->")


def test_kernel_refuses_what_would_take_it_outside_its_buffers():
    kernel = cpu_contract._KERNELS[2]
    a, b = torch.ones(2, 3), torch.ones(3)
    for labels in ([0, 1], [0, 1, 0], [0, 1, 1, 3], [0, 1, -1], [0, 1, 9], [0, 1, 1, 0, 0]):
        with pytest.raises(ValueError):
            kernel(labels, a, b)
    with pytest.raises(ValueError, match="one dtype"):
        kernel([0, 1, 1], a, b.half())
    huge = torch.ones(1).expand(2**40)
    with pytest.raises(ValueError, match=r"2\^63"):
        kernel([0, 1], huge, huge)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.int64, torch.float16, torch.float16),
        (torch.bool, torch.float32, torch.float32),
        (torch.uint8, torch.int8, torch.int16),
        (torch.float64, torch.complex64, torch.complex128),
        (torch.uint16, torch.uint16, torch.uint16),
        (torch.uint64, torch.uint64, torch.uint64),
    ],
)
def test_dtypes_promote(first, second, result):
    a, b = torch.randint(2, (3, 4)), torch.randint(5, (4, 2))
    assert_close(tlo.einsum("ij,jk", a.to(first), b.to(second)), (a @ b).to(result))


def test_gradients_have_their_operands_dtypes():
    a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3).bfloat16().requires_grad_()
    tlo.einsum("ij,j->", a, b).backward()
    assert_close((a.grad, b.grad), (torch.ones(2, 3), torch.full((3,), 2.0).bfloat16()))


def test_integers_are_exact_and_keep_their_dtype():
    big = torch.tensor([2**31 + 1, 3])
    assert tlo.einsum("i,i", big, big).item() == (2**31 + 1) ** 2 + 9
    assert_close(tlo.einsum("i->", torch.tensor([100, 100]).char()), torch.tensor(-56).char())


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn])
def test_unsupported_dtypes_are_refused_by_name(dtype):
    with pytest.raises(TypeError, match=str(dtype)):
        tlo.einsum("i,i", *[torch.ones(2).to(dtype)] * 2)


def test_lazily_negated_and_conjugated_operands(backend):
    (z,) = draw((3, 3), dtype=torch.complex128)
    assert_close(tlo.einsum("ij->j", z.conj().imag), -z.imag.sum(0))
    assert_close(tlo.einsum("ij,jk", z.conj(), z), z.conj() @ z)
    assert_close(tlo.einsum("ij->ij", z.conj()), z.conj())


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [*GRAMMAR, ("ij,ij->ij", [(2, 3)] * 2), ("i,i", [(3,)] * 2), ("i,j", [(3,)] * 2)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_acts_as_on_torch_einsum(equation, shapes, dtype, backend):
    operands = [x.requires_grad_() for x in draw(*shapes, dtype=dtype)]
    with torch.autocast("cpu"):
        result, expected = tlo.einsum(equation, *operands), torch.einsum(equation, *operands)
        assert op(equation, operands).dtype == result.dtype == expected.dtype
    rounded = [x.to(result.dtype) for x in operands]
    assert_close(result, numpy_einsum(equation, *rounded).to(result.dtype))
    assert [grad.dtype for grad in torch.autograd.grad(result.sum(), operands)] == [dtype] * len(
        shapes
    )


class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 5))
        self.einsum = tlo.nn.Einsum("...i,ij,...j->...")

    def forward(self, x, y):
        return tlo.einsum(self.einsum(x, self.weight, y), [0, 1], [1, 0])


def inputs(batch):
    return torch.randn(batch, 3, 4), torch.randn(batch, 1, 5)


def test_compiled_under_autocast(fresh_compiler):
    model, (x, y) = Scores(), inputs(6)
    with torch.autocast("cpu"):
        result = torch.compile(model, fullgraph=True, backend="aot_eager")(x, y)
        assert_close(result, model(x, y))
    assert result.dtype == torch.bfloat16


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    model, batch = Scores(), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, inputs(6), dynamic_shapes=(batch, batch), strict=strict)
    x, y = inputs(9)
    expected = ((x @ model.weight) * y).sum(-1).T
    assert_close(program.module()(x, y), expected)
    assert_close(program.run_decompositions().module()(x, y), expected)


def test_sizes_that_depend_on_data(fresh_compiler):
    def gram(x, mask):
        return tlo.einsum("ni,nj,jk->ik", x[mask], x[mask].sin(), x[:3])

    x, mask = torch.randn(8, 3), torch.arange(8) > 2
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = torch.compile(gram, fullgraph=True, backend="aot_eager")(x, mask)
    assert_close(result, x[3:].T @ x[3:].sin() @ x[:3])


def test_symbolic_trace():
    model, (x, y) = Scores(), inputs(6)
    assert_close(torch.fx.symbolic_trace(model)(x, y), model(x, y))


def test_backward_keeps_only_the_factors_that_it_needs():
    a, b = torch.randn(2, 3, requires_grad=True), torch.randn(3, 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tlo.einsum("ij,jk", a, b)
    assert [x.shape for x in saved] == [b.shape]
