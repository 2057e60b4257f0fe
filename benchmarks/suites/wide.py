"""Random workloads over every operator, interface, dtype, layout and size, against stock torch.

torch gets the same tensors. Where it refuses their index dtype, it first converts them to int64.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import DISTRIBUTIONS, Batches, compiled, draw_ids, filled, short, with_backward
from .einsum import EQUATIONS

WORKLOADS = 200
LARGEST_TENSOR = 1 << 30  # Bytes.
OPS = torch.ops.torch_lookup_ops
FLOATS = {torch.float32: 12, torch.bfloat16: 4, torch.float16: 2, torch.float64: 2}
INDEX_DTYPES = {torch.int64: 13, torch.int32: 5, torch.int16: 1, torch.uint8: 1}
STRIDES = {"contiguous": 16, "sliced": 3, "transposed": 1}
INTERFACES = {"function": 4, "torch.ops": 2, "module": 3, "compiled": 1}


@dataclass
class Workload:
    """Each function takes a batch of indices. `ours` has one for each eager interface."""

    name: str
    floats: list[Tensor]
    draw: Callable[[], Tensor | None]
    ours: dict[str, Callable[[Any], Tensor]]
    stock: Callable[[Any], Tensor]
    stock_module: Callable[[Any], Tensor] | None = None


class Dice(random.Random):
    def pick(self, weights: dict[Any, int]) -> Any:
        return self.choices(list(weights), list(weights.values()))[0]

    def size(self, least: float, most: float) -> int:
        """Each power of ten is as likely as another."""
        return round(math.exp(self.uniform(math.log(least), math.log(max(least, most)))))

    def width(self, most: int) -> int:
        width = self.size(1, most)
        return width if self.random() < 0.5 else 1 << width.bit_length() - 1

    def tensor(self, shape: list[int], dtype: torch.dtype) -> tuple[Tensor, str]:
        strides = self.pick(STRIDES) if len(shape) > 1 else "contiguous"
        if strides == "sliced":
            data = filled([*shape[:-1], shape[-1] + 3], dtype)[..., 1:-2]
        elif strides == "transposed":
            data = filled([*shape[:-2], shape[-1], shape[-2]], dtype).mT
        else:
            data = filled(shape, dtype)
        data = torch.nn.Parameter(data, requires_grad=False)
        return data, f"{shape} {short(dtype)}" + f" {strides}" * (strides != "contiguous")

    def ids(self, limit: int, shape: list[int]) -> tuple[Callable[[], Tensor], str]:
        fitting = {t: weight for t, weight in INDEX_DTYPES.items() if limit <= torch.iinfo(t).max}
        dtype, spread = self.pick(fitting), self.choice(DISTRIBUTIONS)
        return lambda: draw_ids(limit, shape, spread).to(dtype), f"{shape} {spread} {short(dtype)}"

    def table(self, dtype: torch.dtype, widest: int) -> tuple[Tensor, str, int]:
        """Also gives a number of ids, whose rows fit the largest tensor."""
        width = self.width(widest)
        rows = self.size(3, min(2e7, LARGEST_TENSOR / width / dtype.itemsize))
        count = self.size(10, min(4e6, LARGEST_TENSOR / width / dtype.itemsize))
        return *self.tensor([rows, width], dtype), count


def for_torch(ids: Tensor) -> Tensor:
    return ids if ids.dtype.itemsize >= 4 else ids.long()


def holding(kind: Any, table: Tensor, **options: Any) -> torch.nn.Module:
    module = kind(*table.shape, device="meta", **options)
    module.weight = table
    return module


def lookup(dice: Dice, dtype: torch.dtype) -> Workload:
    table, described, count = dice.table(dtype, 4096)
    draw, ids = dice.ids(len(table), [count])
    ours = {
        "function": lambda i: tlo.embedding_lookup(table, i),
        "torch.ops": lambda i: OPS.embedding_lookup(table, i),
        "module": holding(tlo.nn.Embedding, table),
    }
    module = holding(torch.nn.Embedding, table)
    stock = lambda i: F.embedding(for_torch(i), table), lambda i: module(for_torch(i))
    return Workload(f"lookup in {described} of {ids}", [table], draw, ours, *stock)


def bag(dice: Dice, dtype: torch.dtype) -> Workload:
    table, described, count = dice.table(dtype, 1024)
    length, mode = min(count, dice.size(1, 200)), dice.pick({"sum": 5, "mean": 3, "max": 1})
    draw, ids = dice.ids(len(table), [count // length, length])
    ours = {
        "function": lambda i: tlo.embedding_bag(table, i, reduce=mode),
        "torch.ops": lambda i: OPS.embedding_bag(table, i, reduce=mode),
        "module": holding(tlo.nn.EmbeddingBag, table, mode=mode),
    }
    module = holding(torch.nn.EmbeddingBag, table, mode=mode)
    stock = (
        lambda i: F.embedding_bag(for_torch(i), table, mode=mode),
        lambda i: module(for_torch(i)),
    )
    return Workload(f"{mode} bags in {described} of {ids}", [table], draw, ours, *stock)


def take(dice: Dice, dtype: torch.dtype) -> Workload:
    elements, shape = dice.size(100, 5e7), []
    for _ in range(dice.randint(0, 2)):
        shape.append(dice.size(2, math.sqrt(elements / math.prod(shape))))
    shape.insert(dice.randint(0, len(shape)), max(elements // math.prod(shape), 2))
    axis = dice.randrange(len(shape))
    taken = [dice.size(1, 2 * n) if at == axis else n for at, n in enumerate(shape)]
    picks = [n if at == axis or dice.random() < 0.7 else 1 for at, n in enumerate(taken)]
    (x, described), (draw, ids) = dice.tensor(shape, dtype), dice.ids(shape[axis], picks)
    ours = {
        "function": lambda i: tlo.take_along_axis(x, i, axis),
        "torch.ops": lambda i: OPS.take_along_axis(x, i, axis),
        "module": functools.partial(tlo.nn.TakeAlongAxis(axis), x),
    }

    def stock(indices: Tensor) -> Tensor:
        indices = for_torch(indices)
        return x.gather(axis, indices if picks == taken else indices.long().expand(taken))

    return Workload(f"take on axis {axis} of {described} at {ids}", [x], draw, ours, stock)


def einsum(dice: Dice, dtype: torch.dtype) -> Workload:
    _, equation, typical = dice.choice(EQUATIONS)
    # torch multiplies half types so slowly on some processors that large cases would take hours.
    share = 1 / dice.size(1 if dtype.itemsize > 2 else 30, 3000)
    free = sum(isinstance(size, float) for size in typical.values())
    sizes = {
        label: max(1, round(size * dice.uniform(0.6, 1.6) * share ** (1 / free)))
        if isinstance(size, float)
        else size
        for label, size in typical.items()
    }
    terms = equation.partition("->")[0].split(",")
    xs, described = zip(*(dice.tensor([sizes[x] for x in t], dtype) for t in terms), strict=True)
    module = tlo.nn.Einsum(equation)
    ours = {
        "function": lambda _: tlo.einsum(equation, *xs),
        "torch.ops": lambda _: OPS.einsum(equation, xs),
        "module": lambda _: module(*xs),
    }
    name = f"`{equation}` of {', '.join(described)}"
    return Workload(name, list(xs), lambda: None, ours, lambda _: torch.einsum(equation, *xs))


def rows(dice: Dice, dtype: torch.dtype) -> Workload:
    table, described, count = dice.table(dtype, 1024)
    length, equation = min(count, dice.size(1, 200)), dice.choice(("bd,bkd->bk", "bk,bkd->bd"))
    draw, ids = dice.ids(len(table), [count // length, length])
    other = filled([count // length, table.shape[1] if equation[1] == "d" else length], dtype)
    module = tlo.nn.Einsum(equation)
    ours = {
        "function": lambda i: tlo.einsum(equation, other, tlo.Rows(table, i)),
        "module": lambda i: module(other, tlo.Rows(table, i)),
    }

    def stock(ids: Tensor) -> Tensor:
        return torch.einsum(equation, other, F.embedding(for_torch(ids), table))

    return Workload(
        f"`{equation}`, Rows in {described} of {ids}", [table, other], draw, ours, stock
    )


def labels(dice: Dice, dtype: torch.dtype) -> Workload:
    classes = dice.size(10, 2e5)
    positions = dice.size(10, min(1e6, LARGEST_TENSOR / 8 / classes))
    logits, described = dice.tensor([positions, classes], dtype)
    precise = torch.promote_types(dtype, torch.float32)
    ours = {
        "function": lambda i: tlo.log_softmax_take(logits, i),
        "torch.ops": lambda i: OPS.log_softmax_take(logits, i),
    }

    def stock(indices: Tensor) -> Tensor:
        return logits.log_softmax(-1, precise).gather(-1, for_torch(indices))

    draw, ids = dice.ids(classes, [positions, 1])
    return Workload(f"log_softmax_take of {described} at {ids}", [logits], draw, ours, stock)


def random_case(seed: int) -> Case:
    """Also sets the number of threads."""
    dice = Dice(seed)
    operator = dice.pick({lookup: 5, take: 4, bag: 3, einsum: 4, rows: 2, labels: 1})
    trains, threads, interface = dice.random() < 0.5, dice.randint(1, 2), dice.pick(INTERFACES)
    only_copies = operator in (lookup, take) and not trains
    work = operator(dice, dice.pick(FLOATS | {torch.uint8: 2 * only_copies}))
    torch.set_num_threads(threads)

    if interface == "compiled":
        ours, stock = compiled(work.ours["function"]), compiled(work.stock)
    else:
        interface = interface if interface in work.ours else "function"
        ours = work.ours[interface]
        stock = work.stock_module if interface == "module" and work.stock_module else work.stock
    first = work.draw()
    result = work.ours["function"](first)
    batches = Batches(work.draw, result.nbytes + (0 if first is None else 64 * first.numel()))
    upstream = filled(result.shape, result.dtype) if trains else result[:0]
    leaves = [tensor.requires_grad_(trains) for tensor in work.floats]

    def timed(function: Callable[[Any], Tensor]) -> Call:
        def forward(number: int) -> Tensor:
            return function(batches[number])

        return with_backward(forward, leaves, upstream) if trains else forward

    how = f"{interface}, {'with backward' if trains else 'forward'}, threads={threads}"
    return Case(f"#{seed} {work.name}; {how}", timed(ours), {"torch": lambda: timed(stock)})


def cases(rng: random.Random) -> Iterator[Case]:
    threads = torch.get_num_threads()
    yield from map(random_case, rng.sample(range(10**6), WORKLOADS))
    torch.set_num_threads(threads)


SUITES = {"wide": cases}
