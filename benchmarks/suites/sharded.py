"""Training steps on two gloo ranks of one thread each: their time, memory and traffic."""

import functools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import torch_lookup_ops as tlo

from ..harness import Call, Case, peak_bytes
from ..ranks import Ranks
from ..workloads import DISTRIBUTIONS, around, draw_ids, filled

RANKS = 2
ROWS = 4_000_000
BATCHES = 16


class Workload(NamedTuple):
    rows: int
    dim: int
    batch: int
    distribution: str

    def ids(self) -> list[torch.Tensor]:
        torch.manual_seed(self.batch + dist.get_rank())
        return [draw_ids(self.rows, (self.batch,), self.distribution) for _ in range(BATCHES)]


def _stepper(model: nn.Module, optimizer: torch.optim.Optimizer, work: Workload) -> Call:
    batches, upstream = work.ids(), filled((work.batch, work.dim))

    def step(number: int) -> None:
        model(batches[number % BATCHES]).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _sharded(work: Workload, optimizer: Any = tlo.optim.SGD) -> Call:
    table = tlo.distributed.ShardedEmbedding(work.rows, work.dim)
    return _stepper(table, optimizer(table.parameters(), lr=0.01), work)


def _rowwise_parallel(work: Workload) -> Call:
    from torch.distributed.tensor import Shard, init_device_mesh
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    table = nn.Embedding.from_pretrained(filled((work.rows, work.dim)), freeze=False)
    style = RowwiseParallel(input_layouts=Shard(0), output_layouts=Shard(0))
    parallelize_module(table, init_device_mesh("cpu", (RANKS,)), style, src_data_rank=None)
    return _stepper(table, torch.optim.SGD(table.parameters(), lr=0.01), work)


def _bare_exchange(work: Workload) -> Call:
    """The five all-to-alls of a step, of the same sizes, and nothing else."""
    distinct = torch.tensor(len(work.ids()[0].unique()) // RANKS * RANKS)
    dist.broadcast(distinct, 0)
    rows = torch.zeros(int(distinct), work.dim)
    handshake = torch.zeros(2 * RANKS).long()
    sent = [handshake, torch.zeros(int(distinct)).long(), rows, handshake, rows]
    pairs = [(torch.zeros_like(tensor), tensor) for tensor in sent]
    return lambda _: [dist.all_to_all_single(*pair) for pair in pairs]


def _replicated(work: Workload, kind: str) -> Call:
    weight = filled((work.rows, work.dim))
    if kind == "torch":
        table = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        optimizer: Any = torch.optim.SGD(table.parameters(), lr=0.01)
    else:
        table = tlo.nn.Embedding.from_pretrained(weight, freeze=False, grad_layout="rows")
        optimizer = tlo.optim.SGD(table.parameters(), lr=0.01)
    wrap: Any = tlo.distributed.exchange_rows
    model = (wrap if kind == "exchange_rows" else nn.parallel.DistributedDataParallel)(table)
    return _stepper(model, optimizer, work)


_STEPS: list[Call] = []  # Each rank's contenders.


def _set_up(make: Callable[..., Call], *args: Any) -> int:
    _STEPS.append(make(*args))
    return len(_STEPS) - 1


def _step(place: int, number: int) -> None:
    _STEPS[place](number)


def _contender(ranks: Ranks, make: Callable[..., Call], *args: Any) -> Call:
    """Sets itself up in its first call, so that a case that is skipped costs nothing."""
    place = functools.cache(lambda: ranks.run(_set_up, make, *args)[0])
    return lambda number: ranks.run(_step, place(), number)


def steps(rng: random.Random) -> Iterator[Case]:
    """The harness's peak memory is this idle process's. The next suite measures the ranks'."""
    for batch, distribution in zip((16384, 1024), DISTRIBUTIONS, strict=True):
        work = Workload(ROWS, 32, around(rng, batch), distribution)
        with Ranks(RANKS) as ranks:
            yield Case(
                f"sharded {work.rows}x{work.dim}, {work.batch} {distribution} ids a rank",
                _contender(ranks, _sharded, work),
                {"RowwiseParallel": functools.partial(_contender, ranks, _rowwise_parallel, work)},
                _contender(ranks, _bare_exchange, work),
            )
    work = Workload(around(rng, 500_000), 32, around(rng, 16384), "zipf")
    with Ranks(RANKS) as ranks:
        yield Case(
            f"exchange_rows {work.rows}x{work.dim}, {work.batch} zipf ids a rank",
            _contender(ranks, _replicated, work, "exchange_rows"),
            {
                "DDP with sparse=True": functools.partial(
                    _contender, ranks, _replicated, work, "torch"
                ),
                "ours in plain DDP": functools.partial(_contender, ranks, _replicated, work, "DDP"),
            },
        )


def _memory_ratio(work: Workload, name: str, floats_per_row: int) -> tuple[float, float]:
    """Over a process that has run the same code on a tiny table, and over one that has not."""

    def build_and_train(work: Workload, steps: int) -> None:
        step = _sharded(work, getattr(tlo.optim, name))
        for number in range(steps):
            step(number)

    code = peak_bytes(lambda: build_and_train(work._replace(rows=8, batch=8), 1))
    # torch keeps a record of the last 2000 collectives, so memory is level after 500 steps.
    peak = peak_bytes(lambda: build_and_train(work, 500))
    held = work.rows / RANKS * floats_per_row * 4
    return peak / held, (peak + code) / held


def _loopback_bytes() -> int:
    dist.barrier()
    sent = int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
    dist.barrier()
    return sent


def _traffic(work: Workload) -> tuple[int, int]:
    """The bytes of all ranks on the loopback device, and this rank's share of the formula's."""
    step, per_rank = _sharded(work), work.rows // RANKS
    step(0)
    before = _loopback_bytes()
    for number in range(BATCHES):
        step(number)
    measured = _loopback_bytes() - before
    remote = sum(int((ids.unique() // per_rank != dist.get_rank()).sum()) for ids in work.ids())
    return measured, remote * (8 + 2 * 4 * work.dim) + BATCHES * 32 * (RANKS - 1)


def resources(rng: random.Random) -> Iterator[Case]:
    """Prints rows of its own, since it times nothing. It needs Linux."""
    if not Path("/proc/self/clear_refs").exists():
        return
    work = Workload(ROWS, 32, around(rng, 16384), "uniform")
    name = f"{work.rows}x{work.dim}, {work.batch} ids a rank"
    floats = {"SGD": work.dim, "RowwiseAdagrad": work.dim + 1, "AdamW": 3 * work.dim}
    for optimizer, per_row in floats.items():
        with Ranks(RANKS) as ranks:
            warm, cold = max(ranks.run(_memory_ratio, work, optimizer, per_row))
        print(f"| {name}, {optimizer} | | | {warm:.2f}x shard and state, cold {cold:.2f}x |")
    with Ranks(RANKS) as ranks:
        measured, predicted = zip(*ranks.run(_traffic, work), strict=True)
    on_wire, by_formula = measured[0] // BATCHES, sum(predicted) // BATCHES
    print(f"| {name}, bytes a step | {on_wire}, by the formula {by_formula} | | |")
    yield from ()


SUITES = {"sharded": steps, "sharded-resources": resources} if dist.is_available() else {}
