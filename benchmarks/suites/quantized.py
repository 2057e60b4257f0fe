"""Lookups and bags of quantized tables, beside torch's row-wise 8-bit and 4-bit bags."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import DISTRIBUTIONS, Batches, around, filled, id_batches

PEER = "torch.ops.quantized"
_DISTINCT_ROWS = 4099  # Larger tables repeat these, which is quicker than quantizing them.


def both_tables(rows: int, width: int, bits: int) -> tuple[tlo.QuantizedTable, Tensor]:
    values, order = filled((_DISTINCT_ROWS, width)), torch.arange(rows) % _DISTINCT_ROWS
    codes, scale, zero_point = (part[order] for part in tlo.quantize(values, bits).to_codes())
    ops = torch.ops.quantized
    prepack = ops.embedding_bag_byte_prepack if bits == 8 else ops.embedding_bag_4bit_prepack
    return tlo.QuantizedTable.from_codes(codes, scale, zero_point, bits=bits), prepack(values)[
        order
    ]


def torch_bags(
    packed: Tensor, bits: int, batches: Batches, offsets: Tensor, weights: Tensor | None = None
) -> Call:
    ops = torch.ops.quantized
    op = (
        ops.embedding_bag_byte_rowwise_offsets
        if bits == 8
        else ops.embedding_bag_4bit_rowwise_offsets
    )
    return lambda number: op(packed, batches[number], offsets, False, 0, False, weights)


def cases_of(rng: random.Random, rows: int, width: int, bits: int, entries: int) -> Iterator[Case]:
    table, packed = both_tables(rows, width, bits)
    distribution, row_bytes = rng.choice(DISTRIBUTIONS), table.nbytes // rows
    name = f"{bits}-bit {rows} x {width}, {distribution}"

    count = max(around(rng, entries // 4), 1)
    singles = id_batches(rows, [count], distribution, row_bytes)
    yield Case(
        f"lookup {name}, {count} ids",
        lambda number: tlo.embedding_lookup(table, singles[number]),
        {PEER: lambda: torch_bags(packed, bits, singles, torch.arange(count))},
    )

    length = around(rng, rng.choice([8, 32]))
    lengths = torch.randint(1, 2 * length, (max(entries // length, 1),))
    offsets, total = lengths.cumsum(0) - lengths, int(lengths.sum())
    weights = torch.rand(total) if rng.random() < 0.5 else None
    weighted = "" if weights is None else ", weighted"
    ids = id_batches(rows, [total], distribution, row_bytes)
    yield Case(
        f"bag {name}, {len(offsets)} bags of about {length}{weighted}",
        lambda number: tlo.embedding_bag(
            table, ids[number], offsets, reduce="sum", weights=weights
        ),
        {PEER: lambda: torch_bags(packed, bits, ids, offsets, weights)},
    )


def quantized(rng: random.Random) -> Iterator[Case]:
    for bits in (8, 4):
        for rows, width, entries in [
            (2_000_000, 32, 131_072),
            (1_000_000, 64, 131_072),
            (1_000_000, 128, 65_536),
            (400_000, 2 * around(rng, 100), 32_768),  # torch's 4-bit rows need an even width.
            (50_000, 768, 8192),
            (10_000, 128, 16_384),
            (100_000, 64, 1024),
            (100_000, 128, 32),
        ]:
            yield from cases_of(rng, around(rng, rows), width, bits, entries)


SUITES = {"quantized": quantized}
