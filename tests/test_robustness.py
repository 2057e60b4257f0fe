"""Sizes, threads, processes and long runs that ordinary tests do not reach."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_lookup_ops as tlo

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or relies on fork")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes(call):
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    call()
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 - before


@linux_only
def test_a_table_of_more_than_2_to_the_31_elements():
    rows = 2**28 + 5  # The pages that are never touched take no memory.
    table = torch.empty(rows, 8, dtype=torch.bfloat16)
    ids = torch.tensor([rows - 1, 3, rows - 1], dtype=torch.int32)
    table[rows - 1], table[3] = 2, 1
    assert tlo.embedding_lookup(table, ids)[:, 7].tolist() == [2, 1, 2]
    assert tlo.take_along_axis(table.view(-1), torch.tensor([2**31 + 39, -1])).tolist() == [2, 2]
    assert tlo.einsum("bd,d->b", tlo.Rows(table, ids), table[3]).tolist() == [16, 8, 16]
    tlo.embedding_lookup(table.requires_grad_(), ids).sum().backward()
    assert table.grad[rows - 1].tolist() == [2] * 8
    table.grad = None
    tlo.embedding_bag(table, ids, reduce="sum", grad_layout="rows").sum().backward()
    tlo.optim.SGD([table], lr=2).step()
    assert table[ids][:, 0].tolist() == [-2, -1, -2]


@pytest.mark.parametrize("count", [2**45, 2**61])
def test_a_result_too_large_to_allocate_is_refused(count):
    table, ids = torch.zeros(2, 64), torch.zeros(1, dtype=torch.int8).expand(count)
    for call in (
        lambda: tlo.embedding_lookup(table, ids),
        lambda: tlo.take_along_axis(table, ids[:, None], 0),
        lambda: tlo.embedding_bag(table, ids[:, None], reduce="sum"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=r"memory|2\^63|range"):
            call()


def test_a_tensor_whose_storage_was_freed_is_refused():
    table = torch.zeros(4, 2)
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        tlo.embedding_lookup(table, torch.tensor([1]))


@linux_only
def test_nothing_is_widened_expanded_or_copied():
    table, x = torch.ones(512, 2**15).t(), torch.ones(1, 2**16, requires_grad=True)
    ids, labels = torch.zeros(2**24, dtype=torch.uint8), torch.zeros(4096, 1, dtype=torch.int32)
    tokens, upstream = torch.ones(4096, 2, 1024, dtype=torch.uint8), torch.ones(4096, 1)
    for call, result_bytes in [
        (lambda: tlo.embedding_lookup(table, ids[:8]), 0),
        (lambda: tlo.embedding_lookup(ids[:4], ids), 2**24),
        (lambda: tlo.take_along_axis(tokens, labels[:, None], 1), 2**22),
        (lambda: tlo.take_along_axis(x, labels).backward(upstream), 0),
    ]:
        call()
        assert peak_bytes(call) < result_bytes + 2**23


def training_step(table, optimizer, ids):
    optimizer.zero_grad()
    pooled = tlo.embedding_bag(table, ids, reduce="mean", grad_layout="rows")
    scores = tlo.einsum("bd,bkd->bk", pooled, tlo.Rows(table, ids, grad_layout="rows"))
    tlo.log_softmax_take(scores, ids[:, 0] % ids.shape[1]).sum().neg().backward()
    optimizer.step()


def trained(start, ids, steps):
    table = torch.nn.Parameter(start.clone())
    optimizer = tlo.optim.AdamW([table])
    for _ in range(steps):
        training_step(table, optimizer, ids)
    return table.detach()


def test_calls_from_many_python_threads():
    start, batches = torch.randn(3000, 24), torch.randint(3000, (8, 700, 8))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda ids: trained(start, ids, 4), batches))
    for result, ids in zip(results, batches, strict=True):
        assert torch.equal(result, trained(start, ids, 4))


@linux_only
def test_data_loader_workers_after_a_fork():
    table, batches = torch.randn(3000, 24), torch.randint(3000, (4, 20_000))
    expected = [tlo.embedding_lookup(table, ids) for ids in batches]  # Starts the thread pool.
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        collate_fn=lambda ids: tlo.embedding_lookup(table, ids),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=300,
    )
    assert all(torch.equal(*pair) for pair in zip(loader, expected, strict=True))


@linux_only
def test_memory_stays_flat():
    steps = int(os.environ.get("TLO_SOAK_STEPS", "600"))
    table = torch.nn.Parameter(torch.randn(500, 16))
    optimizer = tlo.optim.AdamW([table])

    def run(count):
        for _ in range(count):
            training_step(table, optimizer, torch.randint(500, (32, 8)))
            with pytest.raises(IndexError):
                tlo.embedding_lookup(table, torch.tensor([500]))
        gc.collect()
        sys._clear_type_cache()  # It holds on to some thousands of attribute names.
        return resident_bytes(), sys.getallocatedblocks()

    (resident, blocks), (later_resident, later_blocks) = run(100), run(steps)
    assert later_resident - resident < 2**21 and later_blocks - blocks < 200
