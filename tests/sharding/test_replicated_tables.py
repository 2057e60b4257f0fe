import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from replicas import (
    DIM,
    OPTIMIZERS,
    ROWS,
    Model,
    assert_same_weights,
    batches,
    joined_backward,
    own,
    train_both,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import torch_lookup_ops as tlo
from torch_lookup_ops.distributed import exchange_rows

ROW_OPTIONS = {"grad_layout": "rows", "dtype": torch.float64}
VIEW, UNUSED = {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}
either_exchange = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "rows"])


class Functional(nn.Module):
    """Nothing but the gradient shows that this is a table."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ROWS, DIM, dtype=torch.float64))

    def forward(self, ids):
        return tlo.embedding_lookup(self.weight, ids, grad_layout="rows")


def tables():
    return [
        tlo.nn.Embedding(ROWS, DIM, **ROW_OPTIONS),
        tlo.nn.EmbeddingBag(ROWS, DIM, **ROW_OPTIONS),
        tlo.nn.EmbeddingBagCollection([ROWS, ROWS], DIM, **ROW_OPTIONS),
        Functional(),
    ]


def pairs(step):
    return batches(step, length=2)


def replicated(reference, sparse, **options):
    model = copy.deepcopy(reference)
    if sparse:
        exchange_rows(model, [model.table.weight] if isinstance(model.table, Functional) else None)
    return DDP(model, **options)


@either_exchange
@pytest.mark.parametrize(
    ("world", "options"),
    [(2, {}), (3, VIEW), (2, UNUSED), (2, VIEW | {"static_graph": True})],
    ids=str,
)
def test_ddp_trains_as_one_process(world, sparse, options):
    for table, name in zip(tables(), OPTIMIZERS, strict=True):
        for set_to_none in (True, False):
            reference = Model(table)
            ddp = replicated(reference, sparse, **options)
            train_both(ddp, reference, name, pairs, set_to_none=set_to_none)
            reference.zero_grad()


class Sometimes(Model):
    def forward(self, ids):
        return super().forward(ids) if len(ids) % 3 else self.head.bias.sum()


class SometimesTied(Model):
    def forward(self, ids):
        return super().forward(ids) + (self.table.weight[:2].sum() if len(ids) == 4 else 0)


@either_exchange
@pytest.mark.parametrize("options", [UNUSED, UNUSED | VIEW], ids=str)
@pytest.mark.parametrize("kind", [Sometimes, SometimesTied])
def test_ranks_may_use_a_table_differently(world, sparse, options, kind):
    for table in tables()[2:]:
        reference = kind(table)
        train_both(replicated(reference, sparse, **options), reference, draw=pairs, steps=6)


@either_exchange
@pytest.mark.parametrize("options", [{}, VIEW, UNUSED | VIEW], ids=str)
def test_accumulation_with_and_without_no_sync(world, sparse, options):
    reference = (Sometimes if "find_unused_parameters" in options else Model)(tables()[0])
    ddp = replicated(reference, sparse, **options)
    optimizers = [OPTIMIZERS["AdamW"](each.parameters()) for each in (ddp, reference)]
    for step in range(0, 9, 3):
        with ddp.no_sync():
            ddp(own(batches(step))).backward()
        for part in (1, 2):
            ddp(own(batches(step + part))).backward()
        for part in range(3):
            joined_backward(reference, batches(step + part))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ddp, reference)


def test_exchange_rows_on_a_part_of_the_model(world):
    reference = Sometimes(tables()[0])
    model = copy.deepcopy(reference)
    exchange_rows(model.table)
    train_both(DDP(model, **UNUSED), reference)


class Checkpointed(Model):
    def forward(self, ids):
        rows = self.table(ids)
        return checkpoint(self.head, rows, use_reentrant=True).sin().sum()


@either_exchange
def test_nested_backward_passes(world, sparse):
    reference = Checkpointed(tables()[0])
    train_both(replicated(reference, sparse, **VIEW), reference)


@pytest.mark.parametrize("world", [2])
def test_compiled_ddp(world):
    reference = Model(tables()[0])
    compiled = torch.compile(replicated(reference, False, **VIEW), backend="aot_eager")
    train_both(compiled, reference, draw=lambda step: list(torch.arange(4).view(2, 2) + 3 * step))


def test_uneven_inputs_under_join_leave_the_replicas_equal(world):
    ddp = replicated(Model(tables()[0]), False, **VIEW)
    before = ddp.module.table.weight.detach().clone()
    optimizer = OPTIMIZERS["AdamW"](ddp.parameters())
    with ddp.join():
        for step in range(1 + dist.get_rank()):
            ddp(torch.tensor([step])).backward()
            optimizer.step()
            optimizer.zero_grad()
    moved = (ddp.module.table.weight != before).any(1)
    assert moved.tolist() == [row < world for row in range(ROWS)]


def test_exchange_rows_needs_no_ddp_and_stays_sparse(world):
    torch.manual_seed(dist.get_rank())
    table = exchange_rows(tables()[0])
    torch.manual_seed(0)
    assert torch.equal(table.weight, tables()[0].weight)
    table(torch.tensor([dist.get_rank(), 9])).sum().backward()
    assert table.weight.grad.store.dense is None
    grad = table.weight.grad.to_sparse()
    assert grad.indices()[0].tolist() == [*range(world), 9]
    assert grad.values()[:, 0].tolist() == pytest.approx([1 / world] * world + [1])
    weight = weakref.ref(table.weight)
    del table
    gc.collect()
    assert weight() is None


def test_exchange_rows_explains_misuse(world):
    with pytest.raises(ValueError, match="no trained table"):
        exchange_rows(nn.Embedding(3, 3))
    with pytest.raises(ValueError, match="before wrapping"):
        exchange_rows(DDP(Model(tables()[0])))
    with pytest.raises(ValueError, match="parameters of the model"):
        exchange_rows(tables()[0], [tables()[0].weight])
    with pytest.raises(ValueError, match=r"COO gradient of model\.table"):
        DDP(Model(tlo.nn.EmbeddingBagCollection([3], DIM, grad_layout="coo")))
    with pytest.raises(ValueError, match="once"):
        exchange_rows(exchange_rows(tables()[0]))


def test_a_table_that_fsdp_shards_gets_the_dense_update(world):
    reference = Model(tables()[0])
    model = fully_shard(copy.deepcopy(reference))
    reference.table.grad_layout = "dense"
    train_both(model, reference, "RowwiseAdagrad")
