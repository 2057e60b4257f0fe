import math

import numpy as np
import pytest
import torch
from membership import Membership, Sample
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops.backends.portable import log_softmax as portable

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def expected(logits, labels, upstream, axis, temperature, ignore_index=-100):
    """The values and the gradient, in float64 NumPy. Labels have the logits' rank."""
    x = logits.detach().double().numpy() / temperature
    x = x - x.max(axis, keepdims=True)
    log_p = x - np.log(np.exp(x).sum(axis, keepdims=True))
    kept = labels.numpy() != ignore_index
    classes = np.where(kept, labels.numpy().astype(np.int64), 0)
    values = np.where(kept, np.take_along_axis(log_p, classes, axis), 0)
    places = np.take_along_axis(np.arange(x.size).reshape(x.shape), classes, axis)
    own = np.zeros(x.size)
    np.add.at(own, places, np.where(kept, upstream.double().numpy(), 0))
    own = own.reshape(x.shape)
    gradient = (own - np.exp(log_p) * own.sum(axis, keepdims=True)) / temperature
    return torch.from_numpy(values), torch.from_numpy(gradient)


def check(logits, labels, axis=-1, temperature=1.0, **options):
    logits = logits.detach().requires_grad_()
    result = tlo.log_softmax_take(logits, labels, axis, temperature=temperature, **options)
    upstream = torch.rand_like(result) + 0.5
    (gradient,) = torch.autograd.grad(result, logits, upstream)
    if labels.dim() < logits.dim():
        labels, result, upstream = (t.unsqueeze(axis) for t in (labels, result, upstream))
    values, wanted = expected(logits, labels, upstream, axis, temperature, **options)
    precise = logits.dtype == torch.float64
    assert result.dtype == (torch.float64 if precise else torch.float32)
    tolerance = 1e-13 if precise else 3e-6
    assert_close(result.double(), values, rtol=tolerance, atol=tolerance)
    rounding = max(torch.finfo(logits.dtype).eps * 0.51, tolerance)
    assert_close(gradient.double(), wanted, rtol=rounding, atol=tolerance * 2 / temperature)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes_and_strides(dtype, backend):
    rng = np.random.default_rng(0)
    for _ in range(60):
        rank = int(rng.integers(1, 4))
        axis = int(rng.integers(-rank, rank))
        shape = [int(rng.choice([1, 2, 5, 37])) for _ in range(rank)]
        shape[axis] = classes = int(rng.choice([1, 3, 31, 100]))
        order, step = rng.permutation(rank).tolist(), int(rng.choice([1, 1, 2]))
        stored = (torch.randn([shape[a] * step + 1 for a in order]) * 3).to(dtype)
        logits = stored.movedim(list(range(rank)), order)[(slice(1, None, step),) * rank]
        sizes = [int(rng.choice([1, 3] if n == 1 else [1, n, n])) for n in shape]
        sizes[axis] = int(rng.choice([1, 1, 4]))
        labels = torch.randint(classes, sizes).masked_fill(torch.rand(sizes) < 0.2, -100)
        labels = labels.to([torch.int8, torch.int32, torch.int64][rng.integers(3)])
        labels = labels.squeeze(axis) if rng.random() < 0.5 else labels
        check(logits, labels, axis, float(rng.choice([1, 0.7, 2])))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_long_rows_whose_maximum_keeps_rising(dtype, axis, backend):
    logits = (torch.randn(5, 50_003) + torch.linspace(-30, 0, 50_003)).to(dtype)
    check(logits.movedim(1, axis).contiguous(), torch.randint(50_003, (5,)), axis)


def test_portable_backend_works_in_pieces(backend, monkeypatch):
    monkeypatch.setattr(portable, "_PIECE", 50)
    check(torch.randn(3, 8, 20)[:, :-1], torch.randint(20, (3, 7)))


@pytest.mark.parametrize("axis", [0, 1])
def test_masked_and_huge_logits(axis, backend):
    logits = torch.randn(5, 3000)
    logits[0, :2500] = -math.inf
    logits[1, 1:] = -math.inf
    logits[2] = logits[2] * 1e36
    logits[3] = logits[3].round() + 2**23
    logits[4] = torch.finfo(torch.float32).min
    for labels in ([2999, 0, int(logits[2].argmax()), 5, 6], [0, 1, 7, 8, 9]):
        check(logits.movedim(1, axis).contiguous(), torch.tensor(labels), axis, 0.5)


def test_forward_derivatives_of_huge_logits():
    logits = torch.tensor([[3e38, 2, 1], [2**23 + 1, 2**23, 2**23 + 2]])
    labels, direction = torch.tensor([[0], [0]]), torch.randn(2, 3)
    gaps = logits.double() - logits.amax(1, keepdim=True)
    gradient = expected(gaps, labels, torch.ones(2, 1), 1, 0.7)[1]
    _, slope = torch.func.jvp(
        lambda x: tlo.log_softmax_take(x, labels, temperature=0.7), (logits,), (direction,)
    )
    assert_close(slope, (gradient * direction).sum(1, keepdim=True).float())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_undefined_positions_are_nan_unless_ignored(axis, poison, backend):
    logits = torch.randn(3, 70)
    logits[:2, slice(None) if poison < 0 else 3] = poison
    logits = logits.movedim(1, axis).contiguous().requires_grad_()
    result = tlo.log_softmax_take(logits, torch.tensor([1, -100, 2]), axis)
    result.backward(torch.tensor([1, math.nan, 1]))
    gradient = logits.grad.movedim(axis, 1)
    assert result[0].isnan() and gradient[0].isnan().all()
    assert result[1] == 0 and not gradient[1].any()
    assert result[2].isfinite() and gradient[2].isfinite().all()


def test_agrees_with_cross_entropy(backend):
    logits, labels = torch.randn(4, 9, 5), torch.randint(9, (4, 5))
    labels[0] = 3
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none", ignore_index=3)
    assert_close(tlo.log_softmax_take(logits, labels, 1, ignore_index=3), -loss)


def test_label_minus_100_is_ignored_rather_than_counted_from_the_end(backend):
    assert tlo.log_softmax_take(torch.randn(1, 200), torch.tensor([[-100]])).tolist() == [[0]]


def test_repeated_label_is_rounded_once(backend):
    logits = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    tlo.log_softmax_take(logits, torch.zeros(20_000, dtype=torch.uint8)).sum().backward()
    assert logits.grad.tolist() == [9984, -9984]


@pytest.mark.parametrize("shape, labels", [((0, 5), (0,)), ((3, 5), (3, 0)), ((3, 0), (3,))])
def test_empty(shape, labels, backend):
    logits = torch.randn(shape, requires_grad=True)
    result = tlo.log_softmax_take(logits, torch.full(labels, -100))
    result.sum().backward()
    assert_close((result, logits.grad), (torch.zeros(labels), torch.zeros(shape)))


@pytest.mark.parametrize("label", [-1, 7, 2**32 + 1])
def test_bad_label(label, backend):
    with pytest.raises(IndexError, match=rf"indices\[1\] is {label}, .* classes 0 to 6"):
        tlo.log_softmax_take(torch.randn(2, 7), torch.tensor([-100, label]))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"temperature": 1e-45}, ValueError, "temperature is 1e-45"),
        ({"temperature": 1e300}, ValueError, r"temperature is 1e\+300"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"temperature": torch.ones(())}, TypeError, "temperature must be a number"),
        ({"axis": 2}, ValueError, "axis is 2"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"indices": torch.zeros(2)}, TypeError, "indices must have an integer dtype"),
        (
            {"indices": torch.tensor([0, 1, 2])},
            ValueError,
            r"shape \[3\], .* 2 or 1 .* \[2, 7\]",
        ),
        ({"indices": torch.tensor([[0], [1], [2]])}, ValueError, "must have size 2 or 1"),
        ({"indices": torch.tensor(0)}, ValueError, "same rank or one less"),
        ({"logits": torch.zeros(2, 7, dtype=torch.int64)}, TypeError, "logits must be float32"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"logits": torch.randn(2, 7), "indices": torch.tensor([0, 1])} | change
    with pytest.raises(error, match=message):
        tlo.log_softmax_take(**arguments)
    with pytest.raises(error, match=message):
        tlo.validate(tlo.log_softmax_take, **arguments)


def test_same_bits_at_any_thread_count(threads):
    logits, labels = torch.randn(64, 5000, requires_grad=True), torch.randint(5000, (64,))
    runs = []
    for count in (1, 3):
        threads(count)
        result = tlo.log_softmax_take(logits, labels)
        runs.append((result, *torch.autograd.grad(result.sum(), logits)))
    assert_close(*runs, rtol=0, atol=0)


def test_only_the_gradient_is_as_large_as_the_logits():
    logits = torch.randn(4, 9, 4000).bfloat16()[:, :-1].transpose(1, 2).requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = tlo.log_softmax_take(logits, torch.randint(4000, (4, 8)), 1)
        torch.autograd.grad(result.sum(), logits)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert logits.nbytes <= allocated < 1.1 * logits.nbytes


def test_compiled_with_as_many_positions_as_a_mask_keeps(fresh_compiler):
    def total(logits, labels):
        kept = (labels > 0).nonzero()[:, 0]
        return tlo.log_softmax_take(logits[kept], labels[kept]).sum()

    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    logits = torch.randn(3, 5, requires_grad=True)
    for labels in torch.tensor([[4, 0, 1], [0, 2, 0], [0, 0, 0]]):
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            ours = compiled(logits, labels)
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum", ignore_index=0)
        assert_close(*[(y, torch.autograd.grad(y, logits)) for y in (ours, -loss)])


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


SAMPLES = [
    Sample(
        "tokens",
        lambda n: (floats(n, 6), torch.randint(6, (n,))),
        lambda x, i: tlo.log_softmax_take(x, i, temperature=0.7, ignore_index=2),
    ),
    Sample(
        "op-broadcast",
        lambda n: (floats(1, 5, n), torch.randint(5, (2, 4, n))),
        lambda x, i: torch.ops.torch_lookup_ops.log_softmax_take(x, i, 1, ignore_index=0),
    ),
]


@Membership.of(SAMPLES)
class TestMembership(Membership):
    pass
