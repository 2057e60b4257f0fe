"""What only a real GPU can show: streams, graphs, devices, and operators on its own tensors."""

import contextlib
import copy
import subprocess
import sys

import gpu_support
import pytest
import test_membership
import test_rows_membership
import torch
from membership import Membership
from torch.testing import assert_close

import torch_lookup_ops as tlo

pytestmark = [
    *gpu_support.MARKS,
    pytest.mark.skipif(not gpu_support.HAS_GPU, reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def on_gpu():
    with torch.device("cuda"):
        yield


@Membership.of([*test_membership.SAMPLES, *test_rows_membership.SAMPLES])
class TestMembership(Membership):
    @pytest.fixture
    def backend(self):
        """These tensors are on the GPU already."""


def trainer(name, dtype=torch.float32, **settings):
    """A module, and a function that takes a step with it."""
    torch.manual_seed(0)
    options = {"out_of_range": "wrap", "grad_layout": "rows", "dtype": dtype}
    module = tlo.nn.EmbeddingBagCollection([500, 3], 24, **options)
    optimizer = getattr(tlo.optim, name)(module.parameters(), lr=0.01, **settings)

    def step(ids):
        optimizer.zero_grad()
        module(ids).sin().sum().backward()
        optimizer.step()

    return module, step


@contextlib.contextmanager
def never_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function, *args):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(*args)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = function(*args)
    return graph, result


def test_a_bad_id_is_explained_and_the_device_stays_usable():
    table = torch.arange(4.0)
    with pytest.raises(IndexError, match=r"ids\[1\] is 1099511627776, but the table holds"):
        tlo.embedding_lookup(table, torch.tensor([0, 2**40]))
    assert tlo.embedding_lookup(table, torch.tensor([3])).item() == 3


def test_ids_on_another_device_are_refused():
    with pytest.raises(ValueError, match="ids is on cpu, but must be on cuda"):
        tlo.embedding_lookup(torch.zeros(4), torch.tensor([1], device="cpu"))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "AdamW"])
def test_steps_never_synchronise_and_give_the_same_bits_each_time(name):
    ids, weights = torch.randint(1000, (20_000, 2, 5)), []
    for _ in range(2):
        module, step = trainer(name)
        step(ids)
        with never_synchronising():
            for _ in range(4):
                step(ids)
        weights.append(module.weight)
    assert torch.equal(*weights)


def test_backward_does_not_wait_to_accept_the_ids_again():
    table, ids = torch.randn(9, 4, requires_grad=True), torch.randint(4, (9, 3))
    weights = torch.randn(9, 3, requires_grad=True)
    results = [
        tlo.embedding_lookup(table, ids),
        tlo.take_along_axis(table, ids),
        tlo.embedding_bag(table, ids, reduce="sum", weights=weights),
        tlo.einsum("bd,bkd->bk", table, tlo.Rows(table, ids)),
    ]
    with never_synchronising():
        sum(result.sum() for result in results).backward()


@pytest.mark.parametrize(
    "name, settings", [("SGD", {}), ("RowwiseAdagrad", {}), ("AdamW", {"capturable": True})]
)
def test_a_captured_step_is_the_eager_one(name, settings):
    (eager, eager_step), (module, step) = (trainer(name, **settings) for _ in range(2))
    ids = torch.randint(1000, (300, 2, 5))
    graph, _ = captured(step, ids)
    eager_step(ids)
    for _ in range(3):
        ids.random_(1000)
        graph.replay()
        eager_step(ids)
    assert torch.equal(module.weight, eager.weight)


def test_a_captured_step_rounds_anew_each_time():
    table = torch.nn.Parameter(torch.ones(8, 512, dtype=torch.bfloat16))
    tlo.embedding_lookup(table, torch.arange(8), grad_layout="rows").sum().backward()
    graph, _ = captured(tlo.optim.SGD([table], lr=1e-3).step)
    for _ in range(199):
        graph.replay()
    assert table.float().mean().item() == pytest.approx(0.8, abs=0.005)
    assert table.float().std() < 0.05


def test_a_step_that_is_counted_on_the_host_is_not_captured():
    with pytest.raises(RuntimeError, match="cannot be captured"):
        captured(trainer("AdamW")[1], torch.randint(1000, (30, 2, 5)))


def test_under_capture_a_bad_id_fails_an_assertion():
    code = """
import torch, torch_lookup_ops as tlo
table, ids = torch.arange(4.0).cuda(), torch.tensor([3]).cuda()
tlo.embedding_lookup(table, ids)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    result = tlo.embedding_lookup(table, ids)
for _ in range(2):
    graph.replay()
    print(result.item(), flush=True)
    ids += 1
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode != 0 and run.stdout.startswith("3.0") and "0.0" not in run.stdout


def test_torch_compile_may_use_cuda_graphs(fresh_compiler):
    def loss(lookup, table, ids):
        return lookup(table, ids).square().sum()

    table, graphed = (
        torch.randn(50, 8, requires_grad=True),
        torch.compile(loss, mode="reduce-overhead"),
    )
    for _ in range(4):
        ids = torch.randint(50, (30,))
        (expected,) = torch.autograd.grad(loss(torch.embedding, table, ids), table)
        assert_close(
            torch.autograd.grad(graphed(tlo.embedding_lookup, table, ids), table)[0], expected
        )


def test_kernels_follow_the_current_stream():
    table, ids, busy = torch.zeros(4, 64), torch.tensor([2]), torch.ones(8192, 8192)
    tlo.embedding_lookup(table, ids, out_of_range="zero")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        table += (busy @ busy)[0, 0]
        assert tlo.embedding_lookup(table, ids, out_of_range="zero").min().item() == 8192


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_their_tensors_device():
    first = tlo.nn.EmbeddingBag(9, 8)
    second, ids = copy.deepcopy(first).to("cuda:1"), torch.randint(9, (5, 3))
    for module in (first, second):
        module(ids.to(module.weight.device)).square().sum().backward()
    assert_close(second.weight.grad, first.weight.grad, check_device=False)
