import os
import subprocess
import sys
import time
import zlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from replicas import DIM, OPTIMIZERS, ROWS, Model, batches, own, whole
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_lookup_ops as tlo
from benchmarks.ranks import RankError, Ranks
from examples import sharded_training
from torch_lookup_ops import _compat
from torch_lookup_ops.distributed import ShardedEmbedding, load_checkpoint, save_checkpoint
from torch_lookup_ops.distributed.channel import channel_of


def build(name, dtype=torch.float32, wrap=DDP):
    if dist.is_initialized():
        torch.manual_seed(dist.get_world_size())
        model = wrap(Model(ShardedEmbedding(ROWS, DIM, dtype=dtype)))
    else:
        model = Model(tlo.nn.Embedding(ROWS, DIM, dtype=dtype, grad_layout="rows"))
    return model, OPTIMIZERS[name](model.parameters())


def train(model, optimizer, steps):
    for step in steps:
        model(own(batches(step))).backward()
        optimizer.step()
        optimizer.zero_grad()


def contents(model, optimizer):
    """Lists, since tensors would reach the test's process as shared memory."""

    def plain(value):
        return (value.dtype, whole(value).tolist()) if torch.is_tensor(value) else value

    return [
        (plain(parameter), {key: plain(value) for key, value in optimizer.state[parameter].items()})
        for parameter in model.parameters()
    ]


def save(folder, recipe, through_torch):
    model, optimizer = build(*recipe)
    train(model, optimizer, range(3))
    if through_torch:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder)
    else:
        save_checkpoint(folder, 3, model, optimizer)
    return contents(model, optimizer)


def load(folder, recipe, through_torch):
    model, optimizer = build(*recipe)
    if through_torch:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    else:
        assert load_checkpoint(folder, model, optimizer) == 3
    return contents(model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("through_torch", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [
        ("SGD", torch.float32, DDP),
        ("AdamW", torch.bfloat16, fully_shard),
        ("RowwiseAdagrad", torch.float16, DDP),
        ("RowwiseAdagrad", torch.float32, fully_shard),
    ],
)
def test_other_numbers_of_ranks_restore_it_exactly(ranks_of, tmp_path, recipe, through_torch):
    arguments = (tmp_path, recipe, through_torch)
    saved = ranks_of(2).run(save, *arguments)[0]
    assert ranks_of(3).run(load, *arguments) == [saved] * 3
    assert ranks_of(1).run(load, *arguments) == [saved]
    assert load(*arguments) == saved


def test_a_resumed_run_is_the_uninterrupted_one(world, tmp_path):
    first, resumed = (build("AdamW", torch.bfloat16) for _ in range(2))
    assert load_checkpoint(tmp_path, *resumed) is None
    save_checkpoint(tmp_path, 0, *first)
    train(*first, range(2))
    save_checkpoint(tmp_path, 2, *first)
    train(*first, range(2, 5))
    assert load_checkpoint(tmp_path, *resumed) == 2
    train(*resumed, range(2, 5))
    assert contents(*resumed) == contents(*first)
    assert load_checkpoint(tmp_path, *resumed, step=0) == 0 and not resumed[1].state
    with pytest.raises(FileExistsError, match="step-2"):
        save_checkpoint(tmp_path, 2, *first)
    with pytest.raises(FileNotFoundError, match="step 1"):
        load_checkpoint(tmp_path, *first, step=1)


def test_what_does_not_match_is_refused_before_anything_changes(world, tmp_path):
    model, optimizer = build("AdamW")
    with pytest.raises(RuntimeError, match="same step"):
        save_checkpoint(tmp_path, dist.get_rank(), model)
    save_checkpoint(tmp_path, 0, model)
    train(model, optimizer, [0])
    save_checkpoint(tmp_path, 1, model, optimizer)
    train(model, optimizer, [1])
    before = contents(model, optimizer)
    with pytest.raises(RuntimeError, match="same step"):
        load_checkpoint(tmp_path, model, step=dist.get_rank())
    with pytest.raises(ValueError, match="without an optimizer"):
        load_checkpoint(tmp_path, model, optimizer, step=0)
    with pytest.raises(ValueError, match=r"groups hold \[\['table.weight', 'head.weight'"):
        load_checkpoint(tmp_path, model, OPTIMIZERS["AdamW"](list(model.parameters())[::-1]))
    with pytest.raises(ValueError, match="is AdamW, but this one is SGD"):
        load_checkpoint(tmp_path, model, OPTIMIZERS["SGD"](model.parameters()))
    with pytest.raises(ValueError, match=r"has \['head.bias', 'head.weight'\]"):
        load_checkpoint(tmp_path, torch.nn.ModuleDict({"table": model.module.table}))
    with pytest.raises(ValueError, match=r"table.weight has shape \[24, 4\]"):
        load_checkpoint(tmp_path, Model(ShardedEmbedding(ROWS + 1, DIM)))
    with pytest.raises(RuntimeError, match="same names"):
        save_checkpoint(tmp_path, 2, model.module.head if dist.get_rank() else model)
    assert contents(model, optimizer) == before


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_schedule_resumes(tmp_path, number):
    def make():
        model = torch.nn.Linear(2, 2)
        return model, tlo.optim.SGD(model.parameters(), lr=number(8.0))

    first, second = make(), make()
    save_checkpoint(tmp_path, 0, *first)
    schedule = torch.optim.lr_scheduler.LambdaLR(first[1], lambda step: 0.5**step)
    first[1].step()
    schedule.step()
    save_checkpoint(tmp_path, 1, *first)
    done = load_checkpoint(tmp_path, *second)
    torch.optim.lr_scheduler.LambdaLR(second[1], lambda step: 0.5**step, last_epoch=done - 1)
    assert [second[1].param_groups[0][key] for key in ("lr", "initial_lr")] == [4, 8]
    load_checkpoint(tmp_path, *second, step=0)
    assert second[1].param_groups[0]["lr"] == 8


def test_a_state_dict_must_hold_this_ranks_rows(world, tmp_path):
    table, full = ShardedEmbedding(6, DIM), torch.randn(6, DIM)
    for assign in (False, True):
        table.load_state_dict({"weight": full.neg_()}, assign=assign)
        assert torch.equal(table(torch.arange(6)), full)
    torch.save(table.state_dict(), tmp_path / str(dist.get_rank()))
    dist.barrier()
    table.load_state_dict(torch.load(tmp_path / str(dist.get_rank())))
    with pytest.raises(RuntimeError, match="rows of another rank"):
        table.load_state_dict(torch.load(tmp_path / str((dist.get_rank() + 1) % world)))
    assert torch.equal(whole(table.weight), full)


def test_quantized_modules(tmp_path):
    first, second = (tlo.convert(Model(torch.nn.Embedding(ROWS, DIM)), bits=8) for _ in range(2))
    save_checkpoint(tmp_path, 0, first)
    load_checkpoint(tmp_path, second)
    assert second(torch.arange(ROWS)) == first(torch.arange(ROWS))


def large_table(folder, saves):
    torch.manual_seed(saves)
    table = (ShardedEmbedding if dist.is_initialized() else tlo.nn.Embedding)(3001, 1000)
    save_checkpoint(folder, 1, table) if saves else load_checkpoint(folder, table)
    return zlib.crc32(whole(table.weight).numpy())


def test_large_tables_are_saved_in_blocks(ranks_of, tmp_path):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    saved = {alone: large_table(alone, True), shared: ranks_of(2).run(large_table, shared, True)[0]}
    for folder, checksum in saved.items():
        assert ranks_of(3).run(large_table, folder, False) == [checksum] * 3
        metadata = dcp.FileSystemReader(folder / "step-1").read_metadata().state_dict_metadata
        assert max(chunk.sizes.numel() for chunk in metadata["model.weight"].chunks) <= 2**20


def lose_a_rank(folder, when):
    """Returns what was saved, and how long this rank took to fail."""
    model, optimizer = build("RowwiseAdagrad")
    train(model, optimizer, range(3))
    save_checkpoint(folder, 3, model, optimizer)
    saved, is_lost = contents(model, optimizer), dist.get_rank() == 1
    dist.barrier()
    if is_lost and when == "in a step":
        os._exit(1)
    if is_lost:
        dcp.FileSystemWriter.write_data = lambda *_: os._exit(1)
    start = time.monotonic()
    with pytest.raises((RuntimeError, dcp.CheckpointException)):
        train(model, optimizer, [3])
        save_checkpoint(folder, 4, model, optimizer)
    return saved, time.monotonic() - start


@pytest.mark.parametrize("when", ["in a step", "while saving"])
def test_a_dead_rank_fails_the_others_and_spares_the_checkpoint(ranks_of, tmp_path, when):
    with Ranks(2, timeout=150) as ranks:
        (saved, seconds), lost = ranks.run(lose_a_rank, tmp_path, when)
    assert isinstance(lost, RankError) and seconds < 150
    assert ranks_of(3).run(load, tmp_path, ("RowwiseAdagrad",), False) == [saved] * 3


def test_a_silent_rank_fails_the_others_at_the_groups_timeout():
    with Ranks(2) as ranks:
        assert ranks.run(wait_for_a_silent_rank) == [None, None]


def wait_for_a_silent_rank():
    table = ShardedEmbedding(ROWS, DIM)
    group = channel_of(table.weight.device_mesh).group()
    assert _compat.timeout_of(group, "cpu") == _compat.timeout_of(dist.group.WORLD, "cpu")
    dist.barrier()
    if dist.get_rank() == 0:
        group.set_timeout(timedelta(seconds=0.2))
        with pytest.raises(RuntimeError, match="Timed out"):
            table(torch.tensor([1]))


def run_example(folder, steps):
    options = ["--rows", "300", "--batch", "256", "--steps", str(steps), "--checkpoints", folder]
    return sharded_training.train(sharded_training.parse(options))


def test_the_example_learns_and_resumes_on_more_ranks(ranks_of, tmp_path):
    before = ranks_of(2).run(run_example, str(tmp_path), 40)[0]
    after = ranks_of(3).run(run_example, str(tmp_path), 45)[0]
    assert (len(before), len(after)) == (40, 5)
    assert max(after) < 0.8 * before[0]


def test_the_package_imports_without_distributed():
    script = """
import sys, torch
torch.distributed.is_available = lambda: False
import torch_lookup_ops as tlo
assert "torch.distributed.tensor" not in sys.modules and "torch._dynamo" not in sys.modules
try:
    tlo.distributed
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs torch.distributed" in result.stdout, result.stderr
