"""Whole training steps through the public modules and optimizers."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import DISTRIBUTIONS, Batches, around, draw_ids, filled, id_batches

TABLES = ((4_000_000, 16), (2_000_000, 32), (1_000_000, 64), (500_000, 128), (270_000, 256))


def step(
    module: torch.nn.Module, optimizer: Any, ids: Batches, upstream: Tensor, clip: bool = False
) -> Call:
    updater = optimizer(module.parameters(), lr=0.01)

    def run(number: int) -> None:
        updater.zero_grad()
        module(ids[number]).backward(upstream)
        if clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        updater.step()

    return run


def unfilled(make: Callable[..., torch.nn.Module], *args: Any, **kwargs: Any) -> torch.nn.Module:
    """Builds a module as usual, but with `filled` values, since normal_ is slow on large tables."""
    normal = torch.nn.init.normal_
    torch.nn.init.normal_ = lambda weight: weight.detach().copy_(filled(weight.shape[1:]))
    try:
        return make(*args, **kwargs)
    finally:
        torch.nn.init.normal_ = normal


def fbgemm_step(sizes: list[int], width: int, ids: Batches, upstream: Tensor) -> Call:
    """`ids` are [batch, tables, length]."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    specs = [(size, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for size in sizes]
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.01
    )
    by_table = ids.converted(
        lambda batch: batch.view(len(batch), len(sizes), -1).transpose(0, 1).flatten()
    )
    offsets = torch.arange(0, by_table[0].numel() + 1, ids[0].shape[-1])
    return lambda number: module(by_table[number], offsets).backward(upstream.flatten(1))


def rowwise_cases(rng: random.Random) -> Iterator[Case]:
    for rows, width in TABLES:
        for spread in DISTRIBUTIONS:
            size, shape = (
                around(rng, rows),
                (around(rng, 4096), around(rng, rng.choice((4, 16, 32)))),
            )
            ids, upstream = id_batches(size, shape, spread, 4 * width), filled((shape[0], width))
            module = unfilled(tlo.nn.EmbeddingBag, size, width, mode="sum", grad_layout="rows")
            yield Case(
                f"{shape[0]} x {shape[1]} {spread} ids, {size} x {width}",
                step(module, tlo.optim.RowwiseAdagrad, ids, upstream),
                {"fbgemm": functools.partial(fbgemm_step, [size], width, ids, upstream)},
            )


def collection_case(sizes: list[int], width: int, batch: int, length: int, spread: str) -> Case:
    def draw() -> Tensor:
        return torch.stack([draw_ids(size, (batch, length), spread) for size in sizes], 1)

    ids, upstream = (
        Batches(draw, batch * len(sizes) * length * 4 * width),
        filled((batch, len(sizes), width)),
    )
    module = unfilled(tlo.nn.EmbeddingBagCollection, sizes, width, grad_layout="rows")
    return Case(
        f"{batch} x {len(sizes)} x {length} {spread} ids, {sum(sizes)} x {width}",
        step(module, tlo.optim.RowwiseAdagrad, ids, upstream),
        {"fbgemm": lambda: fbgemm_step(sizes, width, ids, upstream)},
    )


def collection_cases(rng: random.Random) -> Iterator[Case]:
    for width, length in ((16, 1), (32, 8), (64, 1), (64, 4)):
        for spread in DISTRIBUTIONS:
            sizes = [around(rng, 200_000) for _ in range(26)]
            yield collection_case(sizes, width, around(rng, 2048), length, spread)


def sparse_case(
    rng: random.Random, rows: int, width: int, pooled: bool, ours: Any, stock: Any
) -> Case:
    size, shape = around(rng, rows), (around(rng, 2048), around(rng, 16))
    spread = rng.choice(DISTRIBUTIONS)
    ids = id_batches(size, shape, spread, 4 * width)
    upstream = filled((shape[0], width) if pooled else (*shape, width))
    name, options = ("EmbeddingBag", {"mode": "sum"}) if pooled else ("Embedding", {})

    def trained(library: Any, optimizer: Any, **layout: Any) -> Call:
        return step(
            unfilled(getattr(library.nn, name), size, width, **options, **layout),
            optimizer,
            ids,
            upstream,
        )

    return Case(
        f"{name}, {shape[0]} x {shape[1]} {spread} ids, {size} x {width}",
        trained(tlo, ours, grad_layout="rows"),
        {"torch": lambda: trained(torch, stock, sparse=True)},
    )


def sparse_cases(ours: Any, stock: Any, rng: random.Random) -> Iterator[Case]:
    for rows, width in TABLES:
        for pooled in (False, True):
            yield sparse_case(rng, rows, width, pooled, ours, stock)


def scaling_cases(rng: random.Random) -> Iterator[Case]:
    """Our own step, with clipping, on a table and on one with a tenth of the rows."""
    rows, width, shape = around(rng, 500_000), 64, (4096, 16)
    upstream = filled((shape[0], width))

    def trained(size: int, spread: str) -> Call:
        module = unfilled(tlo.nn.EmbeddingBag, size, width, mode="sum", grad_layout="rows")
        ids = id_batches(size, shape, spread, 4 * width)
        return step(module, tlo.optim.RowwiseAdagrad, ids, upstream, clip=True)

    for spread in DISTRIBUTIONS:
        smaller = {"a tenth of the rows": functools.partial(trained, rows, spread)}
        yield Case(f"{spread} ids, {10 * rows} x {width}", trained(10 * rows, spread), smaller)


SUITES = {
    "step-rowwise": rowwise_cases,
    "step-collection": collection_cases,
    "step-adagrad": functools.partial(sparse_cases, tlo.optim.Adagrad, torch.optim.Adagrad),
    "step-adamw": functools.partial(sparse_cases, tlo.optim.AdamW, torch.optim.SparseAdam),
    "step-scaling": scaling_cases,
}
