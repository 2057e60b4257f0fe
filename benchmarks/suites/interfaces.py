"""The cost of each way to call an operator, on a few ids and on many."""

import functools
import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import around, compiled, draw_ids, filled, with_backward

OPS, ATEN = torch.ops.torch_lookup_ops, torch.ops.aten


def cases(counts: int, rng: random.Random) -> Iterator[Case]:
    rows, width, count = around(rng, 1000), 64, around(rng, counts)
    ours, stock = tlo.nn.Embedding(rows, width), torch.nn.Embedding(rows, width)
    table = stock.weight = ours.weight
    ids = draw_ids(rows, (count,), "uniform")
    bags, columns = draw_ids(rows, (count, 4), "uniform"), draw_ids(rows, (count, width), "uniform")
    upstream = filled((count, width))
    pairs = {
        "lookup function": (
            lambda _: tlo.embedding_lookup(table, ids),
            lambda _: F.embedding(ids, table),
        ),
        "lookup torch.ops": (
            lambda _: OPS.embedding_lookup(table, ids),
            lambda _: ATEN.embedding(table, ids),
        ),
        "lookup module": (lambda _: ours(ids), lambda _: stock(ids)),
        "take function": (
            lambda _: tlo.take_along_axis(table, columns, 0),
            lambda _: table.gather(0, columns),
        ),
        "take torch.ops": (
            lambda _: OPS.take_along_axis(table, columns, 0),
            lambda _: ATEN.gather(table, 0, columns),
        ),
        "bag function": (
            lambda _: tlo.embedding_bag(table, bags, reduce="sum"),
            lambda _: F.embedding_bag(bags, table, mode="sum"),
        ),
    }
    ours_compiled, stock_compiled = compiled(ours), compiled(stock)
    pairs["lookup compiled"] = (lambda _: ours_compiled(ids), lambda _: stock_compiled(ids))

    def case(name: str, first: Call, second: Call) -> Case:
        return Case(f"{name}, {count} ids", first, {"torch": lambda: second})

    for name, pair in pairs.items():
        with torch.no_grad():
            yield case(name, *pair)
        yield case(
            f"{name} with backward", *(with_backward(call, [table], upstream) for call in pair)
        )


SUITES = {"few-ids": functools.partial(cases, 8), "many-ids": functools.partial(cases, 20_000)}
