import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import torch_lookup_ops as tlo

IDS = torch.tensor([[1, 0, 7], [7, 7, 2]])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class Named(nn.Embedding):
    def describe(self):
        return f"{self.num_embeddings} rows"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 8, padding_idx=0)
        self.alias = self.words
        self.twin = nn.Embedding(10, 8)
        self.bags = nn.ModuleDict(
            {mode: nn.EmbeddingBag(10, 8, mode=mode) for mode in ("sum", "max")}
        )
        self.scaled, self.named = Scaled(10, 8), Named(10, 8).requires_grad_(False)
        self.head = nn.Linear(8, 10)
        self.head.weight = self.twin.weight = self.words.weight

    def forward(self, ids):
        rows = self.alias(ids) + self.twin(ids) + self.scaled(ids) + self.named(ids)
        return self.head(rows.sum(1) + sum(bag(ids) for bag in self.bags.values()))


def classes(model):
    return [type(module) for module in model.modules()]


def test_the_model_stays_the_same():
    model = Model()
    model.twin.eval()
    model.words.register_forward_hook(lambda module, args, result: result + 1)
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert tlo.convert(model) is model
    assert type(model.words) is tlo.nn.Embedding and type(model.scaled) is Scaled
    assert type(model.bags["max"]) is tlo.nn.EmbeddingBag
    assert type(model.named).forward is tlo.nn.Embedding.forward
    assert model.named.describe() == "10 rows"
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    assert [m.training for m in model.modules()] == [m.training for m in original.modules()]
    assert_close(model(IDS), original(IDS))
    for each in (model, original):
        each(IDS).sin().sum().backward()
    assert_close([p.grad for p in parameters], [p.grad for p in original.parameters()])


def test_grad_layout():
    model = tlo.convert(nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.EmbeddingBag(10, 4)))
    assert [module.grad_layout for module in model] == ["coo", "dense"]
    tlo.convert(model, grad_layout="rows")
    for module in model:
        module(IDS).sum().backward()
        assert isinstance(module.weight.grad, tlo.RowGrad)


def with_own_forward():
    module = nn.Embedding(10, 4)
    module.forward = lambda ids: ids
    return module


def with_own_attribute():
    module = nn.Embedding(10, 4)
    module.row_offset = 2
    return module


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scaled(10, 4), "Scaled has its own forward"),
        (with_own_forward, "forward was replaced"),
        (with_own_attribute, "own row_offset"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(10, 4)), "parametrized"),
    ],
)
def test_left_alone(make, reason, bits):
    module = make()
    before = classes(module)
    assert classes(tlo.convert(module, bits=bits)) == before
    (outcome,) = tlo.conversion_report(module)
    assert not outcome.converted and reason in str(outcome)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantizing_keeps_ties(bits):
    model = Model()
    expected, report = copy.deepcopy(model), str(tlo.conversion_report(model, bits=bits))
    tlo.convert(model, bits=bits)
    assert model.head.weight.packed is model.words.packed is model.twin.weight.packed
    assert [o.bits for o in tlo.conversion_report(model)] == [8, 8, bits, bits, None, bits]
    assert "words: quantized to 8 bits (shared with the output head head" in report
    assert str(tlo.conversion_report(model, bits=bits)) == report
    assert {name for name, _ in model.named_parameters()} == {"scaled.weight", "head.bias"}
    for outcome in tlo.conversion_report(model):
        if outcome.bits:
            weight = expected.get_submodule(outcome.name).weight
            assert_close(outcome.module.weight.dequantize(), weight, rtol=0, atol=3 / 2**bits)
            weight.data = outcome.module.weight.dequantize()
    for ids in (IDS, IDS.repeat(5, 1)):
        with torch.no_grad():
            assert_close(model(ids), expected(ids), rtol=1e-5, atol=1e-4)
    for each in (model, expected):
        each(IDS).sum().backward()
    assert_close(model.scaled.weight.grad, expected.scaled.weight.grad)
    assert model.double()(IDS).dtype == torch.float64


def test_tables_that_must_stay_float():
    model = nn.Module()
    model.limited, model.shared = nn.Embedding(10, 4, max_norm=1), nn.Embedding(10, 4)
    model.output = model.shared.weight
    tlo.convert(model, bits=8)
    assert type(model.limited) is type(model.shared) is tlo.nn.Embedding
    assert model.output is model.shared.weight
    limited, shared = tlo.conversion_report(model, bits=8)
    assert "max_norm" in limited.reason and "output is the same tensor" in shared.reason


@pytest.mark.parametrize("bits", [None, 4])
def test_copies_and_stored_models(bits):
    model = tlo.convert(tlo.convert(Model()), bits=bits)
    with torch.device("meta"):
        empty = tlo.convert(Model(), bits=bits)
    empty.load_state_dict(model.state_dict(), assign=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), empty):
        assert classes(twin) == classes(model)
        assert_close(twin(IDS), model(IDS))


@pytest.mark.parametrize("assign", [False, True])
def test_a_float_checkpoint_is_quantized_as_it_loads(assign):
    source = Model()
    with torch.device("meta" if assign else "cpu"):
        model = tlo.convert(Model(), bits=4, group_size=4)
    state = source.state_dict()
    model.load_state_dict(state, assign=assign)
    expected = tlo.convert(source, bits=4, group_size=4)(IDS)
    assert_close(model(IDS), expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"named.weight: .*table\[0, 0\] is nan"):
        model.load_state_dict(state | {"named.weight": torch.full((10, 8), torch.nan)})
    assert_close(model(IDS), expected, rtol=0, atol=0)


def test_functional_call_with_a_state_dict():
    model, other, coarse = (tlo.convert(nn.Embedding(10, 8), bits=bits) for bits in (8, 8, 4))
    before = model(IDS)
    assert_close(torch.func.functional_call(model, other.state_dict(), IDS), other(IDS))
    with pytest.raises(ValueError, match="not that of its table"):
        torch.func.functional_call(model, coarse.state_dict(), IDS)
    assert_close(model(IDS), before, rtol=0, atol=0)


def test_the_report_says_that_a_table_is_not_quantized_twice():
    model = tlo.convert(tlo.convert(nn.Embedding(10, 8), bits=8), bits=4)
    assert "8 bits (it was quantized before)" in str(tlo.conversion_report(model, bits=4))


def test_code_that_asks_the_weight_for_its_device_or_statistics():
    weight = tlo.convert(nn.Embedding(10, 8).half(), bits=8).weight
    assert not weight.is_cuda and weight.grad is None and weight.cpu().packed is weight.packed
    assert_close(weight.new_zeros(2, 3), torch.zeros(2, 3, dtype=torch.half))
    assert_close(weight.std(0), weight.dequantize().std(0))


def test_code_that_reads_the_weight_compiles(fresh_compiler):
    words = tlo.convert(nn.Embedding(10, 8), bits=8)

    def read(weight):
        return (2 * weight).sum(0) + weight[:3, :].unsqueeze(0) + weight.to(torch.half)[IDS]

    compiled = torch.compile(lambda: read(words.weight), fullgraph=True, backend="aot_eager")
    assert_close(compiled(), read(words.weight.dequantize()))


def test_compiled(fresh_compiler):
    model = tlo.convert(Model(), bits=4)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(IDS), model(IDS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 8}, r"in named, .*table\[3, 1\] is nan"),
        ({"bits": 3}, "bits is 3"),
        ({"grad_layout": "sparse"}, "grad_layout"),
        ({"group_size": 4}, "needs bits"),
        ({"bits": 8, "group_size": 0}, "group_size is 0"),
    ],
)
def test_a_failure_changes_nothing(options, message):
    model = Model()
    model.named.weight[3, 1] = float("nan")
    before = classes(model), list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        tlo.convert(model, **options)
    assert (classes(model), list(model.state_dict())) == before


class Sealed(nn.Embedding):
    def __setattr__(self, name, value):
        if name == "__class__":
            raise AttributeError("sealed")
        super().__setattr__(name, value)


@pytest.mark.parametrize("options", [{"bits": 8}, {"grad_layout": "coo"}])
def test_a_failure_halfway_is_undone(options):
    model = Model()
    model.sealed = Sealed(10, 8)
    before, expected = (classes(model), list(model.state_dict())), model(IDS)
    with pytest.raises(AttributeError, match="sealed"):
        tlo.convert(model, **options)
    assert (classes(model), list(model.state_dict())) == before
    assert model.head.weight is model.words.weight and not model.words.sparse
    assert_close(model(IDS), expected, rtol=0, atol=0)


def test_attributes_of_a_quantized_module_are_kept():
    model = nn.Sequential(nn.Embedding(10, 4), Named(10, 4))
    model[0].packed, model[1].gain = "mine", nn.Parameter(torch.ones(4))
    tlo.convert(model, bits=8).half()
    assert model[0].packed == "mine" and "own packed" in str(tlo.conversion_report(model, bits=8))
    assert model[1].gain.dtype == model[1](IDS).dtype == torch.half


def test_a_tied_table_is_stored_and_moved_once(tmp_path):
    def make(group_size):
        model = Model()
        del model.alias  # safetensors refuses a module that is listed twice, quantized or not.
        return tlo.convert(model, bits=8, group_size=group_size)

    source, target = make(4), make(None)
    assert not [key for key in source.state_dict() if key.startswith(("twin.", "head.w"))]
    safetensors.torch.save_model(source, tmp_path / "model")
    safetensors.torch.load_model(target, tmp_path / "model")
    assert_close(target.twin(IDS), source.words(IDS), rtol=0, atol=0)
    target.head.weight = target.words.weight
    target.head.to("meta", torch.half)
    assert target.head.weight.packed is target.twin.weight.packed is target.words.packed
    assert (target.words.weight.dtype, target.words.packed.is_meta) == (torch.half, True)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_collections(mode):
    floats = tlo.nn.EmbeddingBagCollection([9, 8], 6, mode=mode, padding_idx=-1)
    assert tlo.convert(floats, grad_layout="rows").grad_layout == "rows"
    module = pickle.loads(pickle.dumps(tlo.convert(copy.deepcopy(floats), bits=4)))
    assert str(tlo.conversion_report(module)) == "(the model): quantized to 4 bits"
    assert list(module.state_dict()) == ["header", "packed"]
    floats.weight.data = module.weight.dequantize()
    for arguments in [(IDS[None],), (IDS.view(-1), torch.tensor([0, 1, 1, 4]))]:
        assert_close(module(*arguments), floats(*arguments))
    with pytest.raises(IndexError, match="is 8"):
        module(torch.tensor([[8, 8]]))
