"""A RowGrad must act as the dense gradient does, and stay sparse in an ordinary loop."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_lookup_ops as tlo
from torch_lookup_ops.gradients.row_store import RowStore

pytestmark = pytest.mark.usefixtures("backend")


def is_sparse(grad):
    return isinstance(grad, tlo.RowGrad) and grad.store.dense is None


class Twins:
    """One table under our operators with row gradients, and a copy under stock torch."""

    def __init__(self):
        self.ours = torch.nn.Parameter(torch.randn(20, 3))
        self.stock = torch.nn.Parameter(self.ours.detach().clone())

    def run(self, loop):
        """Calls loop(table, lookup, bag) on each, with the same random numbers."""
        results = []
        for table, lookup, bag in (
            (
                self.ours,
                lambda t, i: tlo.embedding_lookup(t, i, grad_layout="rows"),
                lambda t, i: tlo.embedding_bag(t, i, reduce="mean", grad_layout="rows"),
            ),
            (self.stock, lambda t, i: t[i], lambda t, i: t[i].mean(-2)),
        ):
            torch.manual_seed(1)
            results.append(loop(table, lookup, bag))
        return results

    def backward(self):
        self.run(
            lambda t, lookup, bag: (
                bag(t, ids(2, 4)).sin().sum() + lookup(t, ids(3)).square().sum()
            ).backward()
        )
        return self

    def check(self, sparse=True):
        assert_close(self.ours.grad.to_dense(), self.stock.grad)
        assert is_sparse(self.ours.grad) == sparse


def ids(*shape):
    return torch.randint(12, shape)


def test_accumulation_over_many_micro_batches_stays_small():
    twins = Twins()
    for _ in range(40):
        twins.backward()
        assert len(twins.ours.grad.store.terms) < 12
    twins.check()


@pytest.mark.parametrize("foreach", [False, True])
def test_an_ordinary_loop_never_builds_a_dense_gradient(foreach, monkeypatch):
    monkeypatch.delattr(RowStore, "read_dense")
    table = torch.nn.Parameter(torch.randn(20, 3))
    table.register_hook(lambda grad: grad * 2)
    scaler, optimizer = torch.amp.GradScaler(table.device.type), tlo.optim.AdamW([table])
    before = table.detach().clone()
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            rows = tlo.embedding_lookup(table, ids(2), grad_layout="rows")
            pooled = tlo.embedding_bag(table, ids(2, 4), reduce="mean", grad_layout="rows")
            scaler.scale((rows * pooled).sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_([table], 0.1, foreach=foreach)
        torch.nn.utils.clip_grad_value_([table], 0.1, foreach=foreach)
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(table[12:], before[12:]) and not torch.equal(table, before)


def test_it_owns_what_it_keeps():
    def loop(table, lookup, bag):
        buffer, upstream = ids(2, 5), torch.randn(2, 3)
        for _ in range(3):
            bag(table, buffer).backward(upstream)
            lookup(table, buffer[:, 0]).backward(upstream)
            buffer.copy_(ids(2, 5))
            upstream.normal_()

    twins = Twins()
    twins.run(loop)
    twins.check()


@pytest.mark.parametrize("order", ["one graph", "rows first", "dense first"])
def test_tied_weights(order):
    def loop(table, lookup, bag):
        losses = [lookup(table, ids(4)).sum(), (torch.randn(2, 3) @ table.t()).sin().sum()]
        for loss in {"one graph": [sum(losses)], "rows first": losses}.get(order, losses[::-1]):
            loss.backward()

    twins = Twins()
    twins.run(loop)
    twins.check(sparse=False)


@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("order", [2, 1, 0.5, torch.inf])
def test_clip_grad_norm(order, foreach):
    twins = Twins().backward()
    norms = twins.run(
        lambda t, *_: torch.nn.utils.clip_grad_norm_([t], 0.1, order, foreach=foreach)
    )
    assert_close(*norms)
    twins.check()


@pytest.mark.parametrize("foreach", [None, True])
def test_clip_grad_value_clips_the_sums(foreach):
    twins = Twins().backward().backward()
    twins.run(lambda t, *_: torch.nn.utils.clip_grad_value_([t], 0.3, foreach=foreach))
    twins.check()


@pytest.mark.parametrize("factor", [1.0, torch.inf])
def test_grad_scaler(factor):
    def loop(table, lookup, bag):
        scaler, optimizer = torch.amp.GradScaler(table.device.type), tlo.optim.SGD([table], lr=0.1)
        scaler.scale(bag(table, ids(2, 4)).sin().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    twins = Twins()
    assert twins.run(loop) == [65536 if factor == 1 else 32768] * 2
    assert_close(twins.ours, twins.stock)
    twins.check()


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad(set_to_none, foreach):
    twins = Twins().backward()
    twins.ours.grad[15] = 1
    twins.run(lambda t, *_: torch.optim.SGD([t], foreach=foreach).zero_grad(set_to_none))
    twins.backward().check()


def test_a_view_stays_attached_through_zeroing():
    twins = Twins().backward()
    view = twins.ours.grad.view(-1)
    twins.run(lambda t, *_: t.grad.zero_())
    twins.backward()
    assert_close(view, twins.stock.grad.view(-1))


def test_hooks():
    def quarter(table):
        table.grad.div_(4)

    twins, kept = Twins(), []
    for table in (twins.ours, twins.stock):
        table.register_hook(lambda grad: grad * 2)
        table.register_hook(lambda grad: kept.append(grad))
        table.register_post_accumulate_grad_hook(quarter)
    twins.backward().backward().check()
    assert_close(kept[0].to_dense(), kept[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def loop(table, lookup, bag):
        scale, batch = torch.ones(3, requires_grad=True), ids(2, 4)
        checkpoint(
            lambda s: (bag(table, batch) * s).sin(), scale, use_reentrant=reentrant
        ).sum().backward()

    twins = Twins()
    twins.run(loop)
    twins.check()


def test_autograd_grad_and_double_backward():
    def loop(table, lookup, bag):
        first = torch.autograd.grad(bag(table, ids(2, 4)).sum(), table)[0]
        assert table.grad is None
        slope = torch.autograd.grad(lookup(table, ids(5)).pow(3).sum(), table, create_graph=True)[0]
        slope.square().sum().backward()
        return first

    twins = Twins()
    ours, stock = twins.run(loop)
    assert is_sparse(ours)
    assert_close(ours.to_dense(), stock)
    twins.check()


@pytest.mark.parametrize(
    "derive", [torch.sin, lambda t: t * 2, lambda t: t[:15], lambda t: t.t().contiguous().t()]
)
def test_a_table_that_is_not_a_leaf(derive):
    twins = Twins()
    twins.run(lambda t, lookup, _: lookup(derive(t), ids(6)).square().sum().backward())
    assert_close(twins.ours.grad.to_dense(), twins.stock.grad)


def test_copies_are_independent():
    twins = Twins().backward()
    file = io.BytesIO()
    torch.save(twins.ours.grad, file)
    file.seek(0)
    copies = [copy.deepcopy(twins.ours.grad), twins.ours.grad.clone(), torch.load(file)]
    twins.ours.grad.mul_(0)
    for grad in copies:
        assert_close(grad.to_dense(), twins.stock.grad)


def test_moving_a_module_keeps_its_gradient():
    module = tlo.nn.Embedding(9, 2, grad_layout="rows")
    module(torch.tensor([4, 4])).sum().backward()
    grad = module.double().weight.grad
    assert is_sparse(grad) and grad.dtype == torch.float64
    assert grad.to_dense()[:, 0].tolist() == [0, 0, 0, 0, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "RMSprop"])
def test_stock_optimizers(name, foreach):
    twins = Twins()
    make = getattr(torch.optim, name)
    optimizers = [
        make([t], lr=0.1, weight_decay=0.1, foreach=foreach) for t in (twins.ours, twins.stock)
    ]
    for _ in range(3):
        twins.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(twins.ours, twins.stock)


def assign_data(grad):
    grad.data = torch.ones_like(grad)
    return grad


SPARSE = [
    lambda g: g + g,
    lambda g: g.sub_(g.clone(), alpha=0.25),
    lambda g: 3 * g,
    lambda g: -g / torch.tensor(4.0),
    lambda g: g.data.mul_(0.5),
    lambda g: g.detach().clamp_(-0.1, 0.2),
    lambda g: g.nan_to_num(),
    lambda g: g.norm(),
    lambda g: torch.linalg.vector_norm(g, 0),
    lambda g: torch.linalg.vector_norm(g, 3, (0, 1), True, dtype=torch.float64),
    lambda g: (torch._foreach_mul_([g], 2.0), g)[1],
    lambda g: torch.ones(20, 3).add_(g, alpha=-2),
    lambda g: g.sum(0),
    lambda g: g * torch.arange(3.0),
    lambda g: g.clamp(min=0.5),
    lambda g: g * torch.inf,
    lambda g: g / 0,
    lambda g: g + 1,
    lambda g: torch.sub(2, g),
    lambda g: g + torch.eye(20, 3).to_sparse(1),
    lambda g: (g * 1e5).half().float(),
    lambda g: torch.linalg.vector_norm(g, dim=1),
    lambda g: torch.tensor(g.tolist()),
    lambda g: g.to_sparse().to_dense(),
    lambda g: torch.cat([g, g]),
]
WRITTEN_DENSELY = [
    lambda g: g.add_(1),
    lambda g: g.mul_(torch.arange(3.0)),
    lambda g: g[3:5].fill_(2),
    lambda g: g.t().sin_(),
    lambda g: g.copy_(torch.ones(20, 3)),
    lambda g: torch.add(g, 1, out=g),
    lambda g: (torch._foreach_addcmul_([g], [g.clone()], [g.clone()]), g)[1],
    lambda g: g.share_memory_(),
    lambda g: torch.tensor(g.data_ptr() == g.view(-1).data_ptr()),
    assign_data,
]


@pytest.mark.parametrize("function", SPARSE + WRITTEN_DENSELY)
def test_any_function_gives_what_the_dense_gradient_would(function):
    twins = Twins().backward()
    ours, stock = twins.run(lambda t, *_: function(t.grad))
    assert_close(ours.to_dense(), stock, equal_nan=True)
    twins.check(sparse=function in SPARSE)


@pytest.mark.parametrize("function", SPARSE)
def test_a_filled_gradient_gives_the_same(function):
    twins = Twins().backward()
    twins.ours.grad.view(-1)
    ours, stock = twins.run(lambda t, *_: function(t.grad))
    assert_close(ours.to_dense(), stock, equal_nan=True)
    twins.check(sparse=False)


def test_inference_mode_can_read_and_write_it():
    twins = Twins().backward()
    with torch.inference_mode():
        twins.run(lambda t, *_: t.grad.detach().mul_(2))
        assert is_sparse(twins.ours.grad)
        assert_close(*twins.run(lambda t, *_: t.grad[3:].add_(1)))
        assert_close(*twins.run(lambda t, *_: (t.grad.clone()[2], (t.grad * 2)[2])))
    twins.backward().check(sparse=False)


@pytest.mark.parametrize(
    "function, error",
    [
        (lambda g: g.t_(), RuntimeError),
        (lambda g: g.apply_(abs), (RuntimeError, TypeError)),
        (torch.utils.dlpack.to_dlpack, RuntimeError),
        (lambda g: torch.linalg.vector_norm(g, dim=(2, 3)), IndexError),
    ],
)
def test_what_cannot_be_right_raises_and_changes_nothing(function, error):
    twins = Twins().backward()
    with pytest.raises(error):
        function(twins.ours.grad)
    twins.check()


@pytest.mark.parametrize("library", [torch, tlo])
def test_a_gradient_has_its_parameters_strides_as_fused_optimizers_assume(library):
    start, ids = torch.randn(3, 6).t(), torch.tensor([1, 4, 1])
    table = torch.nn.Parameter(start.clone())
    tlo.embedding_lookup(table, ids, grad_layout="rows").backward(torch.eye(3))
    assert is_sparse(table.grad) and table.grad.stride() == table.stride()
    assert table.grad.contiguous().to_dense().is_contiguous()
    if library is tlo:
        table.grad.add_(torch.zeros(6, 3))
    library.optim.SGD([table], lr=1, fused=True).step()
    assert_close(table.detach(), start.index_add(0, ids, -torch.eye(3)))


@pytest.mark.large
def test_the_norm_of_many_rows_is_the_same_at_any_thread_count(threads):
    table, upstream, norms = torch.zeros(70_001, 2, requires_grad=True), torch.randn(70_001, 2), []
    for number in (1, 3):
        threads(number)
        rows = tlo.embedding_lookup(table, torch.arange(70_001), grad_layout="rows")
        norms.append(torch.linalg.vector_norm(torch.autograd.grad(rows, table, upstream)[0]))
    assert norms[0] == norms[1] == pytest.approx(float(upstream.double().norm()), rel=1e-6)
