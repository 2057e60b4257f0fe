"""torch.compile, beyond what membership.py asks of every operator."""

import copy

import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Model(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.words = tlo.nn.Embedding(50, 4, padding_idx=0, grad_layout=layout)
        self.bags = tlo.nn.EmbeddingBag(50, 4, grad_layout=layout)
        self.features = tlo.nn.EmbeddingBagCollection(
            [30, 40, 50], 4, mode="max", grad_layout=layout
        )
        self.head = torch.nn.Linear(4, 1)

    def forward(self, ids):
        offsets = torch.arange(0, ids.numel(), 3)
        mixed = self.words(ids[:, 0]) * self.words(ids[:, 1]) + self.bags(ids.flatten(), offsets)
        return self.head(mixed + self.features(ids).sum(1)).square().mean()


@pytest.mark.parametrize(
    "layout, compiler", [("rows", "inductor"), ("rows", "eager"), ("coo", "aot_eager")]
)
def test_a_compiled_loop_stays_sparse_and_moves_the_same_rows(layout, compiler):
    eager = Model(layout)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, backend=compiler, dynamic=True)
    optimizers = [tlo.optim.AdamW(model.parameters(), lr=0.1) for model in (eager, twin)]
    for batch in (5, 7, 6):
        ids = torch.randint(30, (batch, 3))
        for model, optimizer in zip((eager, compiled), optimizers, strict=True):
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
        for module in (twin.words, twin.bags, twin.features):
            grad = module.weight.grad
            assert grad.is_sparse if layout == "coo" else grad.store.dense is None
    assert_close(twin.state_dict(), eager.state_dict())


def test_a_whole_compiled_step_with_clipping():
    eager = Model("rows")
    twin, ids = copy.deepcopy(eager), torch.randint(30, (5, 3))

    def step(model, optimizer):
        optimizer.zero_grad()
        model(ids).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    for model, run in ((eager, step), (twin, torch.compile(step, backend="aot_eager"))):
        optimizer = tlo.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.1)
        for _ in range(2):
            run(model, optimizer)
    assert_close(twin.state_dict(), eager.state_dict())


def rows_loss(table, scale, ids):
    return (tlo.embedding_lookup(table, ids, grad_layout="rows") * scale).sum()


def test_a_compiled_row_gradient_is_an_ordinary_one_to_autograd():
    compiled = torch.compile(rows_loss, fullgraph=True, backend="aot_eager")
    table, scale = torch.ones(4, 2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    ids, expected, seen = (
        torch.tensor([1, 1, 3]),
        torch.tensor([0.0, 6, 0, 3])[:, None].expand(4, 2),
        [],
    )
    assert_close(torch.autograd.grad(compiled(table, scale, ids), table)[0].to_dense(), expected)
    assert torch.autograd.grad(compiled(table, scale, ids), scale)[0] == 6
    assert table.grad is None
    table.register_hook(seen.append)
    compiled(table * 2, scale, ids).backward()
    assert_close(seen[0].to_dense(), 2 * expected)
    doubled = torch.compile(lambda t: t * 2, backend="aot_eager")(table)
    compiled(doubled, scale, ids).backward()
    assert_close(table.grad.to_dense(), 4 * expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, i: rows_loss(t, 2.0, i) + t.square().sum(),
        lambda t, i: rows_loss(t.sin(), 2.0, i),
        lambda t, i: torch.ops.torch_lookup_ops.embedding_lookup(t, i, grad_layout="rows").sum(),
        lambda t, i: torch.utils.checkpoint.checkpoint(rows_loss, t, 2.0, i, use_reentrant=False),
    ],
    ids=["tied", "derived", "torch.ops", "checkpointed"],
)
def test_other_graphs_give_the_right_gradient(loss):
    table, ids = torch.randn(4, 2, requires_grad=True), torch.tensor([1, 1, 3])
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    ours, expected = (torch.autograd.grad(f(table, ids), table)[0] for f in (compiled, loss))
    assert_close(ours.to_dense(), expected.to_dense())


@pytest.mark.parametrize(
    "derive",
    [lambda t: -t.double() / 4, lambda t: t.view(4, 2) * t.new_full((), 3.0)],
    ids=["cast", "scaled"],
)
def test_a_cast_or_scaled_table_stays_sparse_as_in_eager_mode(derive):
    table, ids = torch.randn(4, 2, requires_grad=True), torch.tensor([1, 1, 3])
    loss = torch.compile(
        lambda t: rows_loss(derive(t), 2.0, ids), fullgraph=True, backend="aot_eager"
    )
    (ours,) = torch.autograd.grad(loss(table), table)
    assert ours.store.dense is None
    assert_close(ours.to_dense(), torch.autograd.grad(2 * derive(table)[ids].sum(), table)[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_gradient_inside_control_flow(compiled):
    def loss(table, ids):
        branches = lambda: rows_loss(table, 2.0, ids), lambda: rows_loss(table, 5.0, ids)
        return torch.cond(ids.sum() > 0, *branches) + rows_loss(table, 1.0, ids[:1])

    table = torch.ones(4, 2, requires_grad=True)
    run = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    run(table, torch.tensor([1, 1, 3])).backward()
    assert table.grad[:, 0].tolist() == [0, 5, 0, 2]


def test_max_norm_keeps_a_compiled_gradient_sparse():
    module = tlo.nn.Embedding(6, 3, max_norm=0.1, grad_layout="rows")
    torch.compile(module, fullgraph=True, backend="aot_eager")(torch.tensor([4])).sum().backward()
    assert module.weight.grad.to_sparse().indices().tolist() == [[4]]
    assert module.weight.grad.store.dense is None
    assert_close(module.weight[4].norm().item(), 0.1)


def test_compiled_autograd_records_eager_calls():
    table, ids = torch.ones(4, 2, requires_grad=True), torch.tensor([1, 1, 3])
    loss = rows_loss(table, 2.0, ids) + tlo.take_along_axis(table, ids[:1, None], 0).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert table.grad[:, 0].tolist() == [0, 5, 0, 2]


def test_compiled_autograd_is_not_upset_by_our_module_hooks():
    import torch_lookup_ops.distributed  # noqa: F401

    module = tlo.nn.Embedding(4, 2, grad_layout="rows")
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda ids: module(ids).sum().backward(), backend="aot_eager")(
            torch.tensor([1, 1, 3])
        )
    assert module.weight.grad[:, 0].tolist() == [0, 2, 0, 1]


def test_bad_indices_raise_under_inductor():
    @torch.compile(fullgraph=True)
    def both(table, ids, indices):
        return tlo.embedding_lookup(table, ids), tlo.take_along_axis(table, indices, 0)

    table, good, bad = torch.zeros(4, 2), torch.tensor([[1]]), torch.tensor([[4]])
    with pytest.raises(IndexError, match=r"ids\[0, 0\] is 4"):
        both(table, bad, good)
    with pytest.raises(IndexError, match=r"indices\[0, 0\] is 4"):
        both(table, good, bad)


def test_out_max_norm_and_jagged_ids():
    module = tlo.nn.Embedding(6, 3, max_norm=0.5)
    twin, ids, out = copy.deepcopy(module), torch.tensor([4, 1]), torch.empty(2, 3)
    nested = torch.nested.nested_tensor([ids, ids[:1]], layout=torch.jagged)

    def run(module):
        tlo.embedding_lookup(module.weight.detach(), ids, out=out)
        return module(ids), tlo.embedding_lookup(module.weight, nested).values(), out.clone()

    expected = run(module)
    out.zero_()
    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(twin), expected)
    assert_close(twin.weight, module.weight)


def test_fx_and_jit_tracing_record_the_operators():
    module, ids = tlo.nn.Embedding(6, 3), torch.tensor([4, 1])
    jitted = [torch.jit.trace(module, ids)] if hasattr(torch.jit, "trace") else []  # Gone by 2.16.
    for traced in (torch.fx.symbolic_trace(module), *jitted):
        (gradient,) = torch.autograd.grad(traced(torch.tensor([2, 2, 5])).sum(), module.weight)
        assert gradient[:, 0].tolist() == [0, 0, 2, 0, 0, 1]
