"""The speed goals on a GPU. Without one, these suites are not offered."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import DISTRIBUTIONS, Batches, around, compiled, draw_ids, short, with_backward
from . import rows as cpu_rows
from .log_softmax import as_loss, gathered
from .training import step


class Setting(NamedTuple):
    """Tests run the same code on a CPU, at a small `scale`."""

    device: str = "cuda"
    scale: float = 1.0

    def size(self, rng: random.Random, size: int) -> int:
        return around(rng, size * self.scale)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def ids(self, rows: int, shape: tuple[int, ...], spread: str) -> Batches:
        return Batches(lambda: draw_ids(rows, shape, spread).to(self.device), 64 << 20)


def lookup_case(setting: Setting, table: Tensor, count: int) -> Case:
    ids = setting.ids(len(table), (count,), "uniform")
    source, target = (table.new_ones(count, table.shape[1]) for _ in range(2))
    return Case(
        f"{count} ids, {len(table)} x {table.shape[1]} {short(table.dtype)}",
        lambda number: tlo.embedding_lookup(table, ids[number], out_of_range="zero"),
        {
            "torch": lambda: lambda number: embedding(ids[number], table),
            "ours under error": lambda: lambda number: tlo.embedding_lookup(table, ids[number]),
        },
        limit=lambda _: target.copy_(source),
    )


def lookup_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    for width, dtype in [(64, torch.float32), (200, torch.float32), (4096, torch.bfloat16)]:
        row_bytes = width * dtype.itemsize
        table = setting.floats(setting.size(rng, 2**31 // row_bytes), width, dtype=dtype)
        for result_bytes in (2**20, 2**25, 2**29):
            yield lookup_case(setting, table, setting.size(rng, result_bytes // row_bytes))


def step_case(setting: Setting, rng: random.Random, name: str, width: int, spread: str) -> Case:
    rows, shape = setting.size(rng, 2**28 // width), (setting.size(rng, 8192), around(rng, 32))
    ids, pooled = setting.ids(rows, shape, spread), name == "EmbeddingBag"
    upstream = setting.floats(*shape[: 1 if pooled else 2], width)

    def trained(library: Any, optimizer: Any, **options: Any) -> Call:
        options |= {"mode": "sum"} if pooled else {}
        module = getattr(library.nn, name)(rows, width, device=setting.device, **options)
        return step(module, optimizer, ids, upstream)

    ours = functools.partial(trained, tlo, tlo.optim.Adagrad, grad_layout="rows")
    return Case(
        f"{name} + Adagrad, {shape[0]} x {shape[1]} {spread} ids, {rows} x {width}",
        ours(out_of_range="zero"),
        {
            "torch, sparse": lambda: trained(torch, torch.optim.Adagrad, sparse=True),
            "torch, dense": lambda: trained(torch, torch.optim.Adagrad),
            "ours under error": ours,
        },
    )


def step_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    for name in ("Embedding", "EmbeddingBag"):
        for width in (32, 128):
            for spread in DISTRIBUTIONS:
                yield step_case(setting, rng, name, width, spread)


class LoopOfBags(torch.nn.ModuleList):
    def forward(self, ids: Tensor) -> Tensor:
        return torch.stack([bag(own) for bag, own in zip(self, ids.unbind(1), strict=True)], 1)


def collection_case(setting: Setting, rng: random.Random, length: int, spread: str) -> Case:
    sizes, batch = [setting.size(rng, 500_000) for _ in range(26)], setting.size(rng, 4096)
    ids = setting.ids(min(sizes), (batch, len(sizes), length), spread)
    upstream, options = setting.floats(batch, len(sizes), 64), {"device": setting.device}

    def loop() -> Call:
        bags = [torch.nn.EmbeddingBag(n, 64, mode="sum", sparse=True, **options) for n in sizes]
        return step(LoopOfBags(bags), torch.optim.Adagrad, ids, upstream)

    module = tlo.nn.EmbeddingBagCollection(
        sizes, 64, out_of_range="zero", grad_layout="rows", **options
    )
    name = f"{batch} x {len(sizes)} x {length} {spread} ids, {sum(sizes)} x 64"
    return Case(name, step(module, tlo.optim.Adagrad, ids, upstream), {"torch": loop})


def collection_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    for length in (1, 8):
        for spread in DISTRIBUTIONS:
            yield collection_case(setting, rng, length, spread)


def rows_cases(layout: str, setting: Setting, rng: random.Random) -> Iterator[Case]:
    """The CPU's workloads, with backward, on batches that fill a GPU."""

    def on_device(make: Callable[..., Any], *args: Any) -> Any:
        with torch.device(setting.device):
            return make(*args)

    for name, equation, sizes, rows, spread in cpu_rows.WORKLOADS:
        sizes = sizes | {"b": setting.size(rng, 4 * sizes["b"])}
        rows = [setting.size(rng, count) for count in rows]
        case = on_device(cpu_rows.case, name, equation, sizes, rows, spread, layout)
        peers = {peer: functools.partial(on_device, make) for peer, make in case.peers.items()}
        yield Case(case.name, case.ours, peers)


def labels_case(setting: Setting, logits: Tensor) -> Case:
    labels = torch.randint(logits.shape[1], logits.shape[:1], device=setting.device)
    upstream = setting.floats(len(labels))

    def timed(scorer: Callable[[Tensor, Tensor], Tensor]) -> Call:
        return with_backward(lambda _: scorer(logits, labels), [logits], upstream)

    return Case(
        f"log_softmax_take, {len(logits)} x {logits.shape[1]} {short(logits.dtype)}",
        timed(tlo.log_softmax_take),
        {
            "torch": lambda: timed(gathered),
            "compile": lambda: timed(compiled(gathered)),
            "compiled cross_entropy": lambda: timed(compiled(as_loss)),
        },
    )


def labels_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        shape = setting.size(rng, 4096), 16 * setting.size(rng, 6000)
        yield labels_case(setting, setting.floats(*shape, dtype=dtype).requires_grad_())


CASES = {
    "gpu-lookup": lookup_cases,
    "gpu-step": step_cases,
    "gpu-collection": collection_cases,
    "gpu-rows": functools.partial(rows_cases, "dense"),
    "gpu-rows-sparse": functools.partial(rows_cases, "rows"),
    "gpu-log-softmax": labels_cases,
}
SUITES = {
    name: functools.partial(cases, Setting())
    for name, cases in CASES.items()
    if torch.cuda.is_available()
}
