import copy
import functools
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from replicas import (
    DIM,
    OPTIMIZERS,
    ROWS,
    Model,
    assert_same_weights,
    batches,
    copy_weights,
    joined_backward,
    own,
    sharded_and_plain,
    train_both,
    whole,
)
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops import backends
from torch_lookup_ops.distributed import ShardedEmbedding, ShardedEmbeddingBag, clip_grad_norm_
from torch_lookup_ops.shards import local_part


def touched_rows(table):
    grad = local_part(table.weight.grad)
    assert isinstance(grad, tlo.RowGrad) and grad.store.dense is None
    return [table.local_rows[row] for row in grad.to_sparse().indices()[0]]


@pytest.mark.parametrize("rows", [1, 4, ROWS])
def test_values_and_gradients_are_torchs(world, rows):
    table = ShardedEmbedding(rows, DIM)
    assert table.weight.placements == (Shard(0),) and table.weight.shape == (rows, DIM)
    assert len(local_part(table.weight)) == len(table.local_rows) <= -(-rows // world)
    full = whole(table.weight).requires_grad_()
    for step in range(5):  # The gradients add up.
        ids = batches(step, rows, length=2)
        result = table(own(ids).to(torch.uint8))
        assert torch.equal(result, full[own(ids)])
        result.sin().sum().backward()
        (F.embedding(torch.cat(ids), full).sin().sum() / world).backward()
    assert touched_rows(table) == [row for row in table.local_rows if full.grad[row].any()]
    assert_close(whole(table.weight.grad), full.grad)


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_options_mean_what_they_do_in_one_process(world, mode):
    kinds = (ShardedEmbedding, tlo.nn.Embedding)
    if mode:
        kinds = (ShardedEmbeddingBag, tlo.nn.EmbeddingBag)
    policies = ["error", "zero", "clamp", "wrap"]
    for policy, padding in itertools.product(policies, [None, -7, 1]):
        options = {"out_of_range": policy, "padding_idx": padding, "row_offset": -3}
        options |= {"dtype": torch.float64} | ({"mode": mode} if mode else {})
        table, plain = kinds[0](7, DIM, **options), kinds[1](7, DIM, **options, grad_layout="rows")
        copy_weights(table, plain)
        ids = batches(0, 7 if policy == "error" else 15, 3)
        ids = [each - (3 if policy == "error" else 7) for each in ids]
        assert torch.equal(table(own(ids)), plain(own(ids)))
        table(own(ids)).sin().sum().backward()
        (plain(torch.cat(ids)).sin().sum() / world).backward()
        expected = plain.weight.grad.to_sparse().indices()[0].tolist()
        assert touched_rows(table) == [row for row in expected if row in table.local_rows]
        assert_close(whole(table.weight.grad), plain.weight.grad.to_dense())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_of_many_pieces(world, dtype):
    ids = torch.randint(3000, (world, 1000, 4))
    upstream = torch.randint(-2, 3, (world, 1000, 4, 70)).to(dtype)  # Its sums are exact.
    table = ShardedEmbedding(3000, 70, dtype=dtype)
    bags = ShardedEmbeddingBag(3000, 70, mode="sum", dtype=dtype)
    result = table(own(ids))
    assert torch.equal(result, whole(table.weight)[own(ids)])
    result.mul_(world).backward(own(upstream))
    weights = torch.arange(1, 5).to(dtype).expand(1000, 4)
    bags(own(ids), None, weights * world).backward(own(upstream)[:, 0])
    for module, terms in [(table, upstream), (bags, upstream[:, :, :1] * weights[..., None])]:
        expected = torch.zeros(3000, 70).index_add_(0, ids.flatten(), terms.view(-1, 70).float())
        assert_close(whole(module.weight.grad).float(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_traffic_is_what_the_docs_say(world, dtype):
    sent, all_to_all = [], dist.all_to_all_single

    def counted(received, tensor, sizes, sent_sizes, group):
        rows = sum(sent_sizes) - sent_sizes[dist.get_rank()]
        sent.append(rows * tensor.shape[1:].numel() * tensor.element_size())
        all_to_all(received, tensor, sizes, sent_sizes, group)

    table, ids = ShardedEmbeddingBag(100, DIM, dtype=dtype), own(torch.randint(100, (world, 9, 9)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", counted)
        table(ids).sum().backward()
    remote = len(set(ids.flatten().tolist()) - set(table.local_rows))
    formula = remote * (8 + DIM * dtype.itemsize + DIM * 4) + 32 * (world - 1)
    totals = torch.tensor([sum(sent), formula])
    dist.all_reduce(totals)
    assert totals[0] == totals[1] and len(sent) == 5


def test_ragged_weighted_and_jagged_bags(world):
    table = ShardedEmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True)
    full = whole(table.weight).requires_grad_()
    ids = [each.flatten() for each in batches(0, length=3)]
    weights = [torch.rand(len(each), requires_grad=True) for each in ids]
    offsets = [torch.tensor([0, 0, len(each) // 2, len(each)]) for each in ids]
    options = {"mode": "sum", "include_last_offset": True}
    expected = [
        F.embedding_bag(i, full, o, per_sample_weights=w, **options)
        for i, o, w in zip(ids, offsets, weights, strict=True)
    ]
    torch.cat(expected).sin().sum().backward()
    ours = own(weights).detach().requires_grad_()
    result = table(own(ids), own(offsets), ours)
    result.sin().sum().backward()
    assert_close(result, own(expected))
    assert_close(ours.grad, own(weights).grad)
    assert_close(whole(table.weight.grad), full.grad / world)
    jagged = torch.nested.nested_tensor_from_jagged(own(ids), own(offsets))
    assert_close(table(jagged), F.embedding_bag(own(ids), full, own(offsets), **options))
    rows = ShardedEmbedding(ROWS, DIM)
    assert torch.equal(rows(jagged).values(), whole(rows.weight)[own(ids)])


def test_a_seed_gives_one_table_of_distinct_rows_on_any_mesh(world):
    meshes = [DeviceMesh("cpu", [rank]) for rank in range(world)]
    torch.manual_seed(1)
    table = ShardedEmbedding(1000, 700, padding_idx=-1)
    following = torch.rand(1)
    torch.manual_seed(1)
    alone = ShardedEmbedding(1000, 700, padding_idx=-1, mesh=own(meshes))
    assert torch.equal(torch.rand(1), following)
    full = whole(table.weight)
    assert torch.equal(full, local_part(alone.weight))
    assert len(full[:, :4].unique(dim=0)) == 1000 and not full[-1].any()
    assert abs(full.mean()) < 0.01 and abs(full.std() - 1) < 0.01
    with torch.device("meta"):
        deferred = ShardedEmbedding(1000, 700, padding_idx=-1)
    assert deferred.weight.is_meta
    torch.manual_seed(1)
    deferred.to_empty(device="cpu").reset_parameters()
    assert torch.equal(copy.deepcopy(deferred)(torch.arange(1000)), full)
    table.reset_parameters(functools.partial(torch.nn.init.uniform_, a=2, b=3))
    full = whole(table.weight)[:-1]
    assert len(full[:, :4].unique(dim=0)) == 999 and 2 <= full.min() < full.max() <= 3
    with pytest.raises(ValueError, match="the same ranks"):
        DDP(Model(alone))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("wrap", [DDP, fully_shard])
def test_training_beside_data_parallel_layers(world, name, wrap):
    model, reference = sharded_and_plain()
    weight = model.table.weight
    ours, theirs = train_both(wrap(model), reference, name, set_to_none=wrap is DDP)
    assert model.table.weight is weight
    for key, state in theirs.state[reference.table.weight].items():
        assert_close(whole(ours.state[weight][key]), state)
        assert key == "step" or ours.state[weight][key].placements == (Shard(0),)


def test_a_rank_may_hold_no_rows(world):
    for name in OPTIMIZERS:
        model, reference = sharded_and_plain(rows=1)
        train_both(DDP(model), reference, name, lambda step: batches(step, 1))


def test_the_portable_backend(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends.BY_DEVICE, "cpu", backends.portable)
        model, reference = sharded_and_plain()
        train_both(DDP(model), reference, "RowwiseAdagrad")


@pytest.mark.parametrize("world", [2])
def test_compiled_model(world):
    model, reference = sharded_and_plain()
    train_both(DDP(torch.compile(model, backend="eager")), reference, steps=2)


class Branches(Model):
    """DDP can reduce the unused layer's bucket before the table's backward, on one rank only."""

    def __init__(self, table):
        super().__init__(table)
        self.early = torch.nn.Linear(1, 1, dtype=torch.float64)
        self.late = torch.nn.Linear(1, 1, dtype=torch.float64)

    def forward(self, ids):
        extra = self.early(torch.ones(1, dtype=torch.float64)).sum() if len(ids) % 2 else 0
        return super().forward(ids) + extra


def test_ranks_may_use_different_dense_layers(world):
    model, reference = (Branches(each.table) for each in sharded_and_plain())
    ddp = DDP(model, find_unused_parameters=True)
    train_both(ddp, copy_weights(model, reference))


@pytest.mark.parametrize("world", [3])
def test_different_dense_layers_on_a_group_of_some_ranks(world):
    group = dist.new_group([0, 1], timedelta(seconds=60))
    if dist.get_rank() < 2:
        mesh = DeviceMesh.from_group(group, "cpu")
        model = Branches(ShardedEmbedding(ROWS, DIM, mesh=mesh, dtype=torch.float64))
        reference = copy_weights(model, Branches(tlo.nn.Embedding(ROWS, DIM, dtype=torch.float64)))
        ddp = DDP(model, process_group=group, find_unused_parameters=True)
        for step in range(4):
            ids = [torch.arange(1 + (step + rank) % 2) for rank in range(2)]
            ddp(own(ids)).backward()
            joined_backward(reference, ids)
        assert_close(whole(model.table.weight.grad), reference.table.weight.grad)
        assert_close(model.early.weight.grad, reference.early.weight.grad)


def test_half_precision_has_float32_state_and_rounds_without_bias(world):
    table = ShardedEmbedding(2 * world, 4096, dtype=torch.bfloat16)
    torch.nn.init.ones_(table.weight)
    optimizer = tlo.optim.RowwiseAdagrad(table.parameters(), lr=2**-11)
    # The sum of 257 ones is not a bfloat16.
    table(torch.arange(2 * world).repeat(257)).sum().backward()
    optimizer.step()
    assert torch.equal(
        whole(optimizer.state[table.weight]["sum"]), torch.full((2 * world,), 257.0**2)
    )
    full = whole(table.weight).float()
    assert abs((1 - full).mean() / 2**-11 - 1) < 0.1
    assert len(full.unique(dim=0)) == 2 * world


@pytest.mark.parametrize("wrap", [DDP, fully_shard])
def test_clipping_by_the_global_norm(world, wrap):
    model, reference = sharded_and_plain()
    wrapped = wrap(model)
    for step, (order, limit) in enumerate([(2, 0.1), (1, 0.1), (torch.inf, 0.1), (2, 1e9)]):
        wrapped(own(batches(step))).backward()
        joined_backward(reference, batches(step))
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), limit, order)
        assert_close(clip_grad_norm_(model.parameters(), limit, order), expected)
        touched_rows(model.table)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(whole(ours.grad), theirs.grad.to_dense())
            ours.grad = theirs.grad = None
    (model.table(torch.tensor([0])).sum() * torch.nan).backward()
    with pytest.raises(RuntimeError, match="norm is nan"):
        clip_grad_norm_(model.table.weight, 1, torch.inf, error_if_nonfinite=True)


def test_a_bad_call_on_one_rank_raises_on_all_and_changes_nothing(world):
    model, reference = sharded_and_plain()
    ddp, bags = DDP(model), ShardedEmbeddingBag(ROWS, DIM)
    good, is_last = torch.tensor([1, 2]), dist.get_rank() == world - 1
    where = "" if is_last else f"On rank {world - 1}: .*"
    for bad, error, message in [
        (torch.tensor([1, ROWS]), IndexError, rf"ids\[1\] is {ROWS}, but .* 0 to {ROWS - 1}"),
        (torch.tensor([-1]), IndexError, r"ids\[0\] is -1"),
        (torch.ones(2), TypeError, "integer dtype"),
        ([1], TypeError, "must be a tensor"),
    ]:
        with pytest.raises(error, match=where + message):
            ddp(bad if is_last else good)
        with pytest.raises(error, match=where + message):
            bags(bad if is_last else good, torch.tensor([0]))
    with pytest.raises(ValueError, match=where + r"offsets\[1\] is 3"):
        bags(good, torch.tensor([0, 3 if is_last else 1]))
    assert model.table.weight.grad is None
    assert_same_weights(model, reference, rtol=0, atol=0)
    train_both(ddp, reference)


def test_ranks_that_are_out_of_step_all_raise(world):
    first, second = (ShardedEmbedding(ROWS, DIM) for _ in range(2))
    ids, is_last = torch.tensor([1, ROWS - 1]), dist.get_rank() == world - 1
    with pytest.raises(RuntimeError, match=f"rank {world - 1} is in the forward of table"):
        (second if is_last else first)(ids)
    for other in (first, second):
        results = first(ids), other(ids)
        with pytest.raises(RuntimeError, match=f"rank {world - 1} is in the backward of call"):
            results[is_last].sum().backward()
    result = first(ids)
    with pytest.raises(RuntimeError, match=r"rank 0 is in the backward .* is in the forward"):
        first(ids) if is_last else result.sum().backward()
    assert first.weight.grad is second.weight.grad is None
    first(ids).sum().backward()
    assert whole(first.weight.grad).sum() == 2 * DIM


def test_bad_set_ups_are_explained(world):
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(ShardedEmbedding(ROWS, DIM), (torch.tensor([1]),))
    with pytest.raises(ValueError, match="nothing to average"):
        DDP(ShardedEmbedding(ROWS, DIM))
    with pytest.raises(ValueError, match="ignored_modules"):
        replicate(Model(ShardedEmbedding(6, DIM)))(torch.tensor([0]))
    with pytest.raises(ValueError, match="needs one"):
        ShardedEmbedding(ROWS, DIM, mesh=DeviceMesh("cpu", [list(range(world))]))
    with pytest.raises(ValueError, match="num_embeddings is 0"):
        ShardedEmbedding(0, DIM)
    with pytest.raises(TypeError, match="int8"):
        ShardedEmbedding(ROWS, DIM, dtype=torch.int8)


def test_state_that_is_not_sharded_is_refused(world):
    model, reference = sharded_and_plain()
    ours, theirs = train_both(DDP(model), reference, "RowwiseAdagrad", steps=1)
    ours.load_state_dict(theirs.state_dict())
    model(torch.tensor([0])).backward()
    with pytest.raises(ValueError, match="not sharded as its parameter"):
        ours.step()
    assert_same_weights(model, reference)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedEmbedding(ROWS, DIM)
