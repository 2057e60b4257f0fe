"""Quantized modules, the stored form of their tables, and tables that are mapped from files."""

import copy
import io
import pickle
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo

IDS = torch.tensor([[1, 0, 2], [2, 2, 1]])
FIXTURE = Path(__file__).parent / "data" / "quantized_v1.safetensors"


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(
    "round_trip",
    [
        copy.deepcopy,
        lambda table: pickle.loads(pickle.dumps(table)),
        lambda table: torch.load(saved(table), weights_only=True),
        lambda table: torch.load(
            saved(table, _use_new_zipfile_serialization=False), weights_only=False
        ),
        lambda table: pickle.loads(pickle.dumps(tlo.nn.QuantizedEmbedding(table))).weight,
        lambda table: tlo.QuantizedTable.from_state_dict(
            safetensors.torch.load(safetensors.torch.save(table.state_dict()))
        ),
    ],
)
def test_a_table_survives(round_trip):
    table = tlo.quantize(torch.randn(3, 2, 5).bfloat16(), 4, 4)
    twin = round_trip(table)
    assert repr(twin) == repr(table) and twin.packed.data_ptr() != table.packed.data_ptr()
    assert_close(twin.dequantize(), table.dequantize(), rtol=0, atol=0)


def test_version_1_opens():
    """The file must never be regenerated: it stands for what users have stored."""
    state = safetensors.torch.load_file(FIXTURE)
    row = tlo.QuantizedTable.from_state_dict(state, "row.")
    assert row.dequantize().tolist() == [[-64, -63.5, 63.5], [2.5, 4.5, 6.5]]
    grouped = tlo.QuantizedTable.from_state_dict(state, "grouped.")
    assert (grouped.bits, grouped.group_size, grouped.dtype) == (4, 2, torch.half)
    assert grouped.dequantize().tolist() == [[[-8, 7, 0]], [[0.25, -0.25, 12]]]


def test_pickles_carry_the_version_and_name_no_internals(monkeypatch):
    table = tlo.quantize(torch.randn(3, 8))
    monkeypatch.setattr("torch_lookup_ops.quantized.stored.VERSION", 2)
    pickles = [pickle.dumps(value) for value in (table, tlo.nn.QuantizedEmbedding(table))]
    monkeypatch.undo()
    for data in pickles:
        assert b"Coding" not in data
        with pytest.raises(ValueError, match="version 2"):
            pickle.loads(data)


def test_the_documented_bytes():
    codes = torch.tensor([[-8, 7, 1]], dtype=torch.int8)
    state = tlo.QuantizedTable.from_codes(codes, 1.0, -2.0, bits=4).state_dict()
    assert state["header"].tolist() == [1, 4, 1, 3, 0, 2, 1, 3]
    assert bytes(state["packed"][0]).hex(" ", 4) == "f0090000 0000803f 000000c0"


def changed(header, place, value):
    return header.index_fill(0, torch.tensor(place), value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda h, p: {"header": changed(h, 0, 2), "packed": p}, "version 2.*Upgrade"),
        (lambda h, p: {"header": h[:-1], "packed": p}, "truncated"),
        (lambda h, p: {"header": h[:0], "packed": p}, "truncated"),
        (lambda h, p: {"header": h, "packed": p[:-1]}, "truncated"),
        (lambda h, p: {"header": h, "packed": p[:, :-1]}, "truncated"),
        (lambda h, p: {"header": h, "packed": p.float()}, "uint8"),
        (lambda h, p: {"header": h.float(), "packed": p}, "int64"),
        (lambda h, p: {"header": changed(h, 1, 5), "packed": p}, "bits is 5"),
        (lambda h, p: {"header": changed(h, 3, 0), "packed": p}, "group_size is 0"),
        (lambda h, p: {"header": changed(h, 4, 9), "packed": p}, "damaged"),
        (lambda h, p: {"packed": p}, "lacks 'header'"),
    ],
)
def test_damage_is_refused(damage, message):
    state = damage(*tlo.quantize(torch.randn(3, 8)).state_dict().values())
    with pytest.raises(ValueError, match=message):
        tlo.QuantizedTable.from_state_dict(state)
    module = tlo.nn.QuantizedEmbedding(tlo.quantize(torch.randn(3, 8), 4))
    before = module(IDS)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, strict=False)
    assert_close(module(IDS), before, rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_module_takes_on_the_stored_coding(bits, assign):
    source = tlo.nn.QuantizedEmbedding(tlo.quantize(torch.randn(3, 8), bits))
    table = tlo.quantize(torch.zeros(3, 8))
    target = tlo.nn.QuantizedEmbedding(table).half()
    target.load_state_dict(torch.load(saved(source.state_dict()), weights_only=True), assign=assign)
    assert_close(target(IDS), source(IDS) if assign else source(IDS).half(), rtol=0, atol=0)
    assert bits == 8 or not table.dequantize().any()
    with pytest.raises(RuntimeError, match=r"shape \[3, 8\], but needs \[4, 8\]"):
        tlo.nn.QuantizedEmbedding(tlo.quantize(torch.zeros(4, 8))).load_state_dict(
            source.state_dict()
        )
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict({})


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_from_float(mode):
    floats = torch.nn.EmbeddingBag(3, 8, mode=mode, padding_idx=1, include_last_offset=True)
    module = tlo.nn.QuantizedEmbeddingBag.from_float(floats, 4)
    floats.weight.data = module.weight.dequantize()
    arguments = IDS.view(-1), torch.tensor([0, 1, 1, 6])
    assert_close(module(*arguments), floats(*arguments))
    assert_close(module(IDS), floats(IDS))
    assert f"3, 8, bits=4, mode={mode!r}" in repr(module)


def test_from_float_refuses_what_computes_something_else():
    class Scaled(torch.nn.Embedding):
        def forward(self, ids):
            return 3 * super().forward(ids)

    for module in (Scaled(3, 8), torch.nn.EmbeddingBag(3, 8)):
        with pytest.raises(TypeError, match=f"the {type(module).__name__}'s forward"):
            tlo.nn.QuantizedEmbedding.from_float(module)


def test_casts_leave_the_codes_alone():
    module = tlo.nn.QuantizedEmbedding(tlo.quantize(torch.randn(3, 8)), row_offset=5)
    expected = module(IDS + 5)
    assert_close(module.type(torch.double)(IDS + 5), expected.double(), rtol=0, atol=0)
    assert module.to("meta")(IDS).is_meta
    with pytest.raises(TypeError, match="must be a QuantizedTable"):
        tlo.nn.QuantizedEmbedding(torch.ones(3, 8))


def resident_bytes(path):
    smaps = Path("/proc/self/smaps").read_text()
    sizes = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)+?Rss: +(\d+)", smaps)
    assert sizes, "the file is not mapped"
    return 1024 * sum(map(int, sizes))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("library", ["torch", "safetensors"])
def test_mapped_tables_are_read_in_place(tmp_path, backend, quantized, library):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("a GPU gets a copy of the whole table")
    path, rows = tmp_path / "table", 64 * 1024
    if quantized:
        codes = torch.arange(1024).byte().expand(rows, -1)
        module = tlo.nn.QuantizedEmbeddingBag(
            tlo.QuantizedTable.from_codes(codes, torch.rand(rows))
        )
    else:
        module = tlo.nn.EmbeddingBag.from_pretrained(torch.rand(rows, 1) * torch.rand(256))
    ids = torch.tensor([[5, rows - 1], [30_000, 5]])
    expected = module(ids), tlo.embedding_lookup(module.weight, ids)
    if library == "torch":
        torch.save(module.state_dict(), path)
        state = torch.load(path, mmap=True)
    else:
        safetensors.torch.save_file(module.state_dict(), path)
        state = safetensors.torch.load_file(path)
    path.chmod(0o444)
    module.to("meta").load_state_dict(state, assign=True)
    assert_close((module(ids), tlo.embedding_lookup(module.weight, ids)), expected)
    # The kernel may map up to 2 MiB of its page cache around each row.
    assert resident_bytes(path) < path.stat().st_size / 4
    path.unlink()
