"""embedding_lookup, forward and with a dense gradient."""

import itertools
import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import (
    DISTRIBUTIONS,
    around,
    as_numpy,
    compiled,
    filled,
    id_batches,
    jax_peer,
    onnx_peer,
    plain_copy,
    short,
    with_backward,
)

WIDTHS = (1, 3, 8, 16, 37, 64, 128, 300, 768, 4096)
MIB = 1 << 20


def forward_case(rows: int, width: int, count: int, dtype: torch.dtype, spread: str) -> Case:
    table = filled((rows, width), dtype)
    ids = id_batches(rows, (count,), spread, table[0].nbytes)

    def torch_compile() -> Call:
        function = compiled(F.embedding)
        return lambda n: function(ids[n], table)

    def numpy() -> Call:
        array, arrays = as_numpy(table), ids.converted(as_numpy)
        return lambda n: array.take(arrays[n], axis=0)

    return Case(
        f"{count} {spread} ids, {rows} x {width} {short(dtype)}",
        lambda n: tlo.embedding_lookup(table, ids[n]),
        {
            "torch": lambda: lambda n: F.embedding(ids[n], table),
            "compile": torch_compile,
            "numpy": numpy,
            "jax": lambda: jax_peer(lambda jnp: lambda t, i: jnp.take(t, i, axis=0), table, ids),
            "onnxruntime": lambda: onnx_peer("Gather", 0, table, ids),
        },
        plain_copy(count * table[0].nbytes),
    )


def forward_cases(rng: random.Random, result_sizes: tuple[float, ...]) -> Iterator[Case]:
    dtypes = (torch.float32, torch.bfloat16, torch.uint8)
    for width in WIDTHS:
        table_sizes = rng.sample((MIB // 2, 32 * MIB, 1024 * MIB), 3)
        for dtype, table_bytes in zip(dtypes, table_sizes, strict=True):
            row_bytes = width * dtype.itemsize
            count = around(rng, rng.choice(result_sizes) * MIB / row_bytes)
            if max(result_sizes) < 32:
                count = min(count, around(rng, 500_000))
            elif count > 8_000_000:
                continue
            rows = around(rng, table_bytes / row_bytes)
            yield forward_case(rows, width, count, dtype, rng.choice(DISTRIBUTIONS))


def backward_case(rows: int, width: int, count: int, dtype: torch.dtype, spread: str) -> Case:
    table, upstream = filled((rows, width), dtype).requires_grad_(), filled((count, width), dtype)
    ids = id_batches(rows, (count,), spread, table[0].nbytes)

    def trained(lookup: object) -> Call:
        return with_backward(lambda n: lookup(ids[n], table), [table], upstream)

    return Case(
        f"{count} {spread} ids, {rows} x {width} {short(dtype)}",
        trained(lambda i, t: tlo.embedding_lookup(t, i)),
        {"torch": lambda: trained(F.embedding), "compile": lambda: trained(compiled(F.embedding))},
        plain_copy(2 * upstream.nbytes + table.nbytes // 2),
    )


def backward_cases(rng: random.Random) -> Iterator[Case]:
    sizes = itertools.cycle((MIB // 2, 16 * MIB, 256 * MIB, 0))
    for width, dtype in itertools.product(WIDTHS, (torch.float32, torch.bfloat16)):
        row_bytes = width * dtype.itemsize
        rows = max(3, around(rng, next(sizes) / row_bytes))
        count = around(rng, min(rng.choice((1, 8, 48)) * MIB / row_bytes, 100_000))
        yield backward_case(rows, width, count, dtype, rng.choice(DISTRIBUTIONS))
        if rng.random() < 0.3:
            next(sizes)


SUITES = {
    "lookup": lambda rng: forward_cases(rng, (0.25, 2, 16)),
    "lookup-large": lambda rng: forward_cases(rng, (48, 128)),
    "lookup-backward": backward_cases,
}
