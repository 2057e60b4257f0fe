"""What every operator must pass as a member of PyTorch. A test file subclasses Membership."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close


@dataclass
class Sample:
    """`make(n)` draws float64 and index tensors with a size that follows n; `call` takes them."""

    name: str
    make: Callable[[int], tuple]
    call: Callable


def differentiable(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def with_grad(tensors):
    return [t.detach().clone().requires_grad_(differentiable(t)) for t in tensors]


def gradients(result, tensors):
    upstream = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
    return torch.autograd.grad(result, [t for t in tensors if t.requires_grad], upstream)


def of_floats(sample, tensors):
    """A real loss as a function of the differentiable tensors alone, and those tensors."""

    def loss(*floats):
        rest = iter(floats)
        result = sample.call(*[next(rest) if differentiable(t) else t for t in tensors])
        return (result * result.conj()).real.sin().sum()

    return loss, tuple(t for t in tensors if differentiable(t))


class OpRecorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_lookup_ops":
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


class Membership:
    """Decorate a subclass with `Membership.of(samples)`."""

    @staticmethod
    def of(samples):
        return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.name)

    def test_gradcheck(self, sample, backend):
        tensors = with_grad(sample.make(3))
        assert torch.autograd.gradcheck(
            sample.call,
            tensors,
            check_forward_ad=True,
            check_batched_grad=True,
            check_batched_forward_grad=True,
            fast_mode=True,
        )
        assert torch.autograd.gradgradcheck(
            sample.call, tensors, check_fwd_over_rev=True, fast_mode=True
        )

    def test_torch_func_derivatives(self, sample):
        loss, floats = of_floats(sample, sample.make(3))
        leaves = with_grad(floats)
        expected = torch.autograd.grad(loss(*leaves), leaves)
        assert_close(torch.func.grad(loss, tuple(range(len(floats))))(*floats), expected)
        tangents = tuple(map(torch.randn_like, floats))
        slope = sum((g.conj() * t).real.sum() for g, t in zip(expected, tangents, strict=True))
        assert_close(torch.func.jvp(loss, floats, tangents)[1], slope)

    def test_hessians(self, sample):
        loss, floats = of_floats(sample, sample.make(2))

        def of_scale(scale):
            return loss(*[t * scale[at % 2] + scale[1 - at % 2] for at, t in enumerate(floats)])

        scale = torch.tensor([0.9, 0.1], dtype=torch.float64, device=floats[0].device)
        expected = torch.autograd.functional.hessian(of_scale, scale)
        for outer in (torch.func.jacfwd, torch.func.jacrev):
            for inner in (torch.func.jacfwd, torch.func.jacrev):
                assert_close(outer(inner(of_scale))(scale), expected)

    def test_vmap_and_per_sample_gradients(self, sample):
        draws = [sample.make(3) for _ in range(4)]

        def value_and_grad(*tensors):
            loss, floats = of_floats(sample, tensors)
            return sample.call(*tensors), *torch.func.grad(loss, tuple(range(len(floats))))(*floats)

        count = len(draws[0])
        for mask in range(1, 2**count):
            dims = tuple(draws[0][at].dim() // 2 if mask >> at & 1 else None for at in range(count))
            each = [
                [draws[0 if d is None else i][at] for at, d in enumerate(dims)] for i in range(4)
            ]
            batched = [
                each[0][at] if d is None else torch.stack([tensors[at] for tensors in each], d)
                for at, d in enumerate(dims)
            ]
            results = [value_and_grad(*tensors) for tensors in each]
            expected = tuple(map(torch.stack, zip(*results, strict=True)))
            assert_close(torch.vmap(value_and_grad, dims)(*batched), expected)

    def test_opcheck(self, sample, fresh_compiler):
        tensors = with_grad(sample.make(3))
        with OpRecorder() as recorder:
            gradients(sample.call(*tensors), tensors)
        assert recorder.calls
        for op, args, kwargs in {call[0]: call for call in recorder.calls}.values():
            args = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda t: with_grad([t])[0], args
            )
            torch.library.opcheck(op, args, kwargs)

    def test_meta_and_fake_tensors(self, sample):
        tensors = sample.make(3)
        real = sample.call(*tensors)
        meta = sample.call(*[t.to("meta") for t in tensors])
        with FakeTensorMode() as mode:
            fake = sample.call(*map(mode.from_tensor, tensors))
        assert meta.is_meta
        for result in (meta, fake):
            assert (result.shape, result.dtype) == (real.shape, real.dtype)

    def test_compile_with_dynamic_shapes(self, sample, fresh_compiler):
        compiled = torch.compile(sample.call, fullgraph=True, dynamic=True, backend="aot_eager")
        for size in (11, 13):
            tensors = with_grad(sample.make(size))
            with torch._dynamo.config.patch(error_on_recompile=size == 13):
                result = compiled(*tensors)
            expected = sample.call(*tensors)
            assert_close(result, expected)
            assert_close(gradients(result, tensors), gradients(expected, tensors))

    def test_inference_mode(self, sample):
        tensors = sample.make(3)
        expected = sample.call(*tensors)
        with torch.inference_mode():
            result = sample.call(*[t.clone() for t in tensors])
        assert result.is_inference()
        assert_close(result, expected)

    def test_result_can_be_changed_in_place(self, sample):
        tensors = with_grad(sample.make(3))
        expected = gradients(sample.call(*tensors) * 2, tensors)
        assert_close(gradients(sample.call(*tensors).mul_(2), tensors), expected)
