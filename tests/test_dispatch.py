"""Calls of torch.ops skip the dispatcher only where nobody could tell."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_lookup_ops  # noqa: F401

OPS = torch.ops.torch_lookup_ops
IDS = torch.tensor([[2, 0], [1, 1], [0, 2]])
CALLS = {
    "embedding_lookup": (lambda x: ((x, IDS), {"out_of_range": "wrap"}), lambda x: x[IDS]),
    "take_along_axis": (lambda x: ((x,), {"indices": IDS, "axis": 1}), lambda x: x.gather(1, IDS)),
    "embedding_bag": (lambda x: ((x, IDS), {"reduce": "sum"}), lambda x: x[IDS].sum(1)),
    "einsum": (lambda x: (("ij,jk->ik", [x, x]), {}), lambda x: x @ x),
    "log_softmax_take": (lambda x: ((x, IDS), {}), lambda x: x.log_softmax(1).gather(1, IDS)),
}


@pytest.fixture(params=CALLS)
def name(request):
    return request.param


def call(op, name, x):
    args, named = CALLS[name][0](x)
    return op(*args, **named)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_packets_and_overloads_compute(name, mode):
    x, packet = torch.randn(3, 3, requires_grad=True), getattr(OPS, name)
    for op in (packet, packet.default):
        with mode():
            result, expected = call(op, name, x), CALLS[name][1](x)
        assert_close(result, expected)
        assert result.requires_grad == expected.requires_grad


def test_function_modes_and_the_profiler_see_the_operator(name):
    seen, op = [], getattr(OPS, name).default

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.randn(3, 3)
    with Watcher():
        call(op, name, x)
    with torch.profiler.profile() as profile:
        call(op, name, x)
    assert seen == [op]
    assert f"torch_lookup_ops::{name}" in {event.name for event in profile.events()}


def test_a_dispatch_mode_does_not_record_the_call_again(name):
    recorded = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func.namespace == "torch_lookup_ops":
                recorded.append((result[0] if type(result) is tuple else result).requires_grad)
            return result

    with Watcher():
        result = call(getattr(OPS, name), name, torch.randn(3, 3, requires_grad=True))
    assert result.requires_grad and recorded == [False]


def test_the_schema_holds_for_keywords_and_lists():
    with pytest.raises(RuntimeError, match="positional"):
        OPS.embedding_bag(torch.zeros(3, 3), IDS, None, "sum")
    with pytest.raises(RuntimeError, match="operands"):
        OPS.einsum("i,i,i", torch.zeros(3, 3))


@pytest.mark.parametrize(
    "args, named, message",
    [
        ((), {}, "missing value for argument 'ids'"),
        (([0],), {}, "Expected a value of type 'Tensor' for argument 'ids'"),
        ((IDS,), {"offset": 1}, "offset"),
        ((IDS, 0, "error", None, "dense", False, 0), {}, "at most 7"),
    ],
)
def test_the_dispatcher_explains_malformed_calls(args, named, message):
    with pytest.raises(RuntimeError, match=message):
        OPS.embedding_lookup.default(torch.zeros(3, 3), *args, **named)
