import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from replicas import DIM, OPTIMIZERS, ROWS, assert_same_weights, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import torch_lookup_ops as tlo
from torch_lookup_ops.distributed import clip_grad_norm_
from torch_lookup_ops.shards import local_part

SPLITS = [Shard(0), Shard(1), Replicate()]


def spread(tensor, *placements, shape=None):
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),))
    return distribute_tensor(tensor.detach(), mesh, placements).requires_grad_(tensor.requires_grad)


def compare(function, table, ids, ours, our_ids, **options):
    result = function(ours, our_ids, **options)
    expected = tlo.embedding_lookup(table, ids, **options)
    assert torch.equal(whole(result), expected)
    upstream = torch.randn(expected.shape)
    (grad,) = torch.autograd.grad(result.full_tensor(), ours, upstream)
    is_sparse = isinstance(local_part(grad), tlo.RowGrad) and local_part(grad).store.dense is None
    assert is_sparse == (options.get("grad_layout") == "rows")
    assert_close(whole(grad), torch.autograd.grad(expected, table, upstream)[0].to_dense())
    return result, grad


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_rules(world, split):
    table = torch.randn(7, 5, requires_grad=True)
    ours = spread(table, split)
    for ids_split, (policy, options) in itertools.product(
        [Replicate(), Shard(0)],
        [
            ("error", {}),
            ("error", {"grad_layout": "rows", "padding_idx": 2, "row_offset": -2}),
            ("zero", {"scale_grad_by_freq": True}),
            ("clamp", {"padding_idx": -1}),
            ("wrap", {"padding_idx": 0, "row_offset": 3, "grad_layout": "rows"}),
        ],
    ):
        ids = torch.randint(5, (4, 5)) if policy == "error" else torch.randint(-4, 12, (4, 5))
        our_ids = spread(ids, ids_split)
        result, grad = compare(
            tlo.embedding_lookup, table, ids, ours, our_ids, out_of_range=policy, **options
        )
        if split != Replicate():
            assert result.placements == (Shard(2) if split.dim else Partial(),)
            assert grad.placements == (split,)


def test_two_mesh_dimensions_and_empty_shards(world):
    table, ids = torch.randn(2, 3, 2, requires_grad=True), torch.randint(2, (5,))
    for shape in [(1, world), (world, 1)]:
        for splits in [(Shard(0), Shard(0)), (Replicate(), Shard(0)), (Shard(0), Shard(2))]:
            our_ids = spread(ids, Shard(0), Replicate(), shape=shape)
            compare(tlo.embedding_lookup, table, ids, spread(table, *splits, shape=shape), our_ids)


def test_the_registered_operator_and_inference_mode(world):
    table, ids = torch.randn(ROWS, DIM, requires_grad=True), torch.arange(ROWS)
    operands = spread(table, Shard(0)), spread(ids, Replicate())
    compare(torch.ops.torch_lookup_ops.embedding_lookup, table, ids, *operands)
    with torch.inference_mode():
        assert torch.equal(whole(tlo.embedding_lookup(*operands)), table)


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("layout", ["dense", "rows"])
def test_compiled(world, layout):
    table, ids = torch.randn(8, DIM, requires_grad=True), torch.arange(8)
    ours = spread(table, Shard(0))
    compiled = torch.compile(tlo.embedding_lookup, backend="aot_eager", fullgraph=layout == "dense")
    compare(compiled, table, ids, ours, spread(ids, Replicate()), grad_layout=layout)
    with pytest.raises(IndexError, match="is 8"):
        compiled(ours, spread(ids + 1, Replicate()), grad_layout=layout)


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_bad_calls_raise_on_every_rank(world, split):
    table, ids = spread(torch.randn(7, DIM), split), torch.tensor([0, 1, 2, 3, 4, 7])
    with pytest.raises(IndexError, match=r"ids\[5\] is 7, but the table holds ids 0 to 6"):
        tlo.embedding_lookup(table, spread(ids, Shard(0)))
    with pytest.raises(TypeError, match="both be DTensors"):
        tlo.embedding_lookup(table, ids)
    with pytest.raises(ValueError, match="COO"):
        tlo.embedding_lookup(table, spread(ids, Shard(0)), grad_layout="coo")


class LanguageModel(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.words = tlo.nn.Embedding(ROWS, 6, dtype=torch.float64, grad_layout=layout)
        self.head = nn.Linear(6, ROWS + 1, dtype=torch.float64)

    def forward(self, ids):
        return nn.functional.cross_entropy(self.head(self.words(ids[:-1])), ids[1:])


@pytest.mark.parametrize(("world", "layout"), [(2, "dense"), (3, "rows")])
@pytest.mark.parametrize("by_rows", [True, False])
def test_tensor_parallel_language_model(world, layout, by_rows):
    for make in OPTIMIZERS.values():
        reference = LanguageModel(layout)
        replicated = {"input_layouts": Replicate(), "output_layouts": Replicate()}
        plan = {
            "words": (RowwiseParallel if by_rows else ColwiseParallel)(**replicated),
            "head": ColwiseParallel(**replicated),
        }
        mesh = init_device_mesh("cpu", (world,))
        model = parallelize_module(copy.deepcopy(reference), mesh, plan)
        text = torch.randint(ROWS, (3, 6))
        for each in (model, reference):
            optimizer = make(each.parameters())
            for ids in text:
                each(ids).backward()
                clip_grad_norm_(each.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(model, reference)


def test_the_optimizer_completes_a_partial_gradient(world):
    table, ids = torch.randn(ROWS, DIM, requires_grad=True), torch.arange(6)
    ours = spread(table, Replicate())
    rows = tlo.embedding_lookup(ours, spread(ids, Shard(0)), grad_layout="rows")
    rows.full_tensor().sin().sum().backward()
    tlo.embedding_lookup(table, ids, grad_layout="rows").sin().sum().backward()
    OPTIMIZERS["AdamW"]([ours, table]).step()
    assert_close(whole(ours), table.detach())
