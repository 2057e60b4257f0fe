"""torch.export with save and load, and torch.onnx.export checked in ONNX Runtime.

An export takes seconds whatever its size, so each model here returns many results.
"""

import io

import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from torch.export import Dim
from torch.testing import assert_close

import torch_lookup_ops as tlo

POLICIES = ("error", "zero", "clamp", "wrap")
REFUSALS = (Fail, InvalidArgument, RuntimeException)
# The last release for Python 3.10 fuses float64 products into a kernel that it does not have.
BROKEN_OPTIMIZERS = ["MatmulTransposeFusion"] if onnxruntime.__version__.startswith("1.23.") else []
onnxruntime.set_default_logger_severity(4)


class Selections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = tlo.nn.Embedding(10, 6, padding_idx=0)
        self.limited = tlo.nn.Embedding(10, 6, max_norm=2)
        self.take = tlo.nn.TakeAlongAxis(1, broadcast=False)
        self.register_buffer("cube", torch.randn(10, 2, 3))

    def forward(self, ids, wild, x):
        results = [self.words(ids), self.limited(ids), self.take(x, ids[:, :2, None] - 5)]
        results.append(tlo.embedding_lookup(self.cube, ids.to(torch.uint8) + 3, row_offset=3))
        for policy in POLICIES[1:]:
            results.append(
                tlo.embedding_lookup(self.cube, wild, row_offset=-2, out_of_range=policy)
            )
            results.append(tlo.take_along_axis(x, wild[:, :, None], 1, out_of_range=policy))
        for table in (self.cube > 0, self.cube[:, 0, 0].to(torch.int16), self.cube[:0].half()):
            results.append(tlo.embedding_lookup(table, wild, out_of_range="zero"))
        results.append(torch.ops.torch_lookup_ops.take_along_axis(x, ids, None))
        results.append(tlo.log_softmax_take(x, ids[:, :3], 1, temperature=0.7, ignore_index=2))
        results.append(tlo.log_softmax_take(x, ids[:, :, None], -2))
        return results

    @staticmethod
    def draw(n):
        wild = torch.randint(-25, 25, (n, 4))
        wild[0, 0] = 2**32 + 1
        return torch.randint(10, (n, 4)), wild, torch.randn(n, 10, 3)


class Bags(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torch.nn.ModuleList(
            tlo.nn.EmbeddingBag(10, 6, mode=mode, padding_idx=padding)
            for mode, padding in (("sum", None), ("mean", 1), ("max", 1))
        )
        self.bags[2].weight.data[3, 2] = float("nan")
        self.collection = tlo.nn.EmbeddingBagCollection([10, 12], 6, padding_idx=-1)

    def forward(self, ids, flat, offsets, weights):
        results = [bag(ids) for bag in self.bags]
        results += [bag(flat, offsets, weights) for bag in self.bags]
        table = self.bags[0].weight
        results.append(tlo.embedding_bag(table, ids - 3, reduce="max", out_of_range="zero"))
        results.append(self.collection(ids.view(-1, 2, 2)))
        return [*results, self.collection(flat, torch.stack([offsets, offsets], 1).flatten())]

    @staticmethod
    def draw(n):
        ids, count = torch.randint(10, (n, 4)), 3 * n + 1
        ids[0] = 1
        offsets = torch.cat([torch.zeros(2), torch.randint(count + 1, (n,)).sort().values]).long()
        return ids, torch.randint(10, (count,)), offsets, torch.randn(count)


class Quantized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(10, 7), torch.nn.Linear(7, 10)
        self.head.weight = self.words.weight
        self.bag = torch.nn.EmbeddingBag(10, 7, padding_idx=2)
        self.collection = tlo.nn.EmbeddingBagCollection([10, 12], 7)
        tlo.convert(self, bits=4, group_size=3)
        codes = torch.randint(-8, 8, (10, 2, 3), dtype=torch.int8)
        scale = torch.randn(10) * 10.0 ** torch.linspace(-40, 30, 10)
        self.table = tlo.QuantizedTable.from_codes(codes, scale, torch.randn(10), bits=4)

    def forward(self, ids, flat, offsets, weights):
        return [
            tlo.embedding_lookup(self.table, ids - 1, out_of_range="zero"),
            self.head(self.words(ids) + self.bag.weight[:4] / 2),
            self.collection(ids.view(-1, 2, 2)),
            self.bag(flat, offsets, weights),
            tlo.embedding_bag(self.table, ids, reduce="max"),
        ]

    draw = staticmethod(Bags.draw)


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.chain = tlo.nn.Einsum("...ij,jk,kl->...il")
        self.square = torch.nn.Parameter(torch.randn(3, 3))
        self.words, self.matrices = torch.randn(10, 3), torch.randn(10, 2, 3)
        self.codes = tlo.quantize(self.words)

    def forward(self, ids, wild, x):
        return [
            self.chain(x, self.square, self.square),
            tlo.einsum("bij,bkj->bik", x, x.double()),
            tlo.einsum("ii,bji->bjj", self.square, x),
            tlo.einsum("bi,bi->b", ids, ids),
            tlo.einsum("bd,bkd->bk", tlo.Rows(self.words, ids[:, 0]), tlo.Rows(self.codes, ids)),
            tlo.einsum("bk,bkd->bd", x[:, :4, 0], tlo.Rows(self.words, wild, out_of_range="wrap")),
            tlo.einsum("bj,bij->bi", x[:, 0], tlo.Rows(self.matrices, ids[:, 1])),
        ]

    draw = staticmethod(Selections.draw)


def exported(model):
    inputs = model.draw(5)
    return torch.export.export(model, inputs, dynamic_shapes=[{0: Dim.DYNAMIC}] * len(inputs))


def in_onnx_runtime(program):
    proto = program.model_proto
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), disabled_optimizers=BROKEN_OPTIMIZERS
    )

    def run(*inputs):
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


@pytest.fixture(scope="module", params=[Selections, Bags, Quantized, Products])
def deployed(request):
    """A model, the same after torch.export with save and load, and that in ONNX Runtime."""
    torch.manual_seed(0)
    model, file = request.param().eval(), io.BytesIO()
    torch.export.save(exported(model), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    return model, program.module(), in_onnx_runtime(torch.onnx.export(program, verbose=False))


@pytest.mark.parametrize("size", [5, 2, 9])
def test_results(deployed, size):
    model, loaded, onnx = deployed
    inputs = model.draw(size)
    expected = model(*inputs)
    assert_close(loaded(*inputs), expected, equal_nan=True)
    results = onnx(*inputs)
    assert_close(results, expected, equal_nan=True, rtol=1e-5, atol=1e-5)
    if isinstance(model, Quantized):
        assert_close(results[0], expected[0], rtol=0, atol=0)


@pytest.mark.parametrize("bad_id", [-1, 10, 2**32])
def test_bad_ids_fail(deployed, bad_id):
    model, loaded, onnx = deployed
    inputs = model.draw(5)
    inputs[0][1, 1] = bad_id
    with pytest.raises(IndexError, match=f"is {bad_id}"):
        loaded(*inputs)
    with pytest.raises(REFUSALS, match=r"out of (data bounds|range)|Out of range"):
        onnx(*inputs)


@pytest.mark.parametrize("deployed", [Bags], indirect=True)
@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, -1], [0, 99]])
def test_bad_offsets_fail(deployed, offsets):
    model, _, onnx = deployed
    ids, flat, _, weights = model.draw(5)
    with pytest.raises(REFUSALS, match="out of data bounds"):
        onnx(ids, flat, torch.tensor(offsets), weights)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_plain_onnx_export_of_a_converted_model(mode):
    model, ids = torch.nn.Embedding(10, 4).eval(), torch.tensor([[1, 9]])
    with mode():
        program = torch.onnx.export(tlo.convert(model), (ids,), verbose=False)
    assert [node.op_type for node in program.model.graph] == ["Less", "Where", "Gather"]
    assert_close(in_onnx_runtime(program)(ids), [model.weight[ids]])


@pytest.mark.parametrize("strict", [False, True])
def test_a_quantized_table_as_an_input(strict):
    class Lookup(torch.nn.Module):
        def forward(self, table, ids):
            return tlo.embedding_lookup(table, ids)

    first, second = (tlo.quantize(torch.randn(5, 3), 4) for _ in range(2))
    ids, file = torch.tensor([4, 0]), io.BytesIO()
    torch.export.save(torch.export.export(Lookup(), (first, ids), strict=strict), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(loaded(second, ids), second.dequantize()[ids])
