import copy
import inspect
import itertools
import pickle

import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo

pytestmark = pytest.mark.usefixtures("backend")


def assert_same_as_torch(name, inputs, **options):
    results = []
    for library in (tlo, torch):
        torch.manual_seed(3)
        module = getattr(library.nn, name)(7, 4, **options)
        result = module(*inputs)
        result = result.values() if result.is_nested else result
        result.sin().sum().backward()
        grad = module.weight.grad
        results.append((result, module.state_dict(), grad.to_dense(), grad.is_sparse))
        assert isinstance(module, getattr(torch.nn, name))
        assert repr(pickle.loads(pickle.dumps(module))) == repr(
            getattr(torch.nn, name)(7, 4, **options)
        )
    assert_close(*results)


def jagged():
    return torch.nested.nested_tensor(
        [torch.tensor([1, 6, 1]), torch.tensor([2])], layout=torch.jagged
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": -1},
        {"max_norm": 1.0},
        {"max_norm": 2.0, "norm_type": 1.0},
        {"scale_grad_by_freq": True},
        {"sparse": True},
        {"dtype": torch.float64},
    ],
)
def test_embedding_is_a_drop_in(options):
    assert_same_as_torch("Embedding", [torch.tensor([[1, 6, 1], [3, 1, 6]])], **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1}, {"max_norm": 1.0}, {"include_last_offset": True}]
)
def test_embedding_bag_is_a_drop_in(mode, options):
    ids = torch.tensor([[1, 6, 1], [3, 2, 6]])
    for inputs in ([ids], [ids.flatten(), torch.tensor([0, 2, 2, 6])]):
        assert_same_as_torch("EmbeddingBag", inputs, mode=mode, **options)


def test_weights_sparse_and_jagged_ids():
    ids = torch.tensor([[1, 6, 1], [3, 2, 6]])
    assert_same_as_torch("EmbeddingBag", [ids, None, torch.randn(2, 3)], mode="sum", sparse=True)
    assert_same_as_torch("Embedding", [jagged()])
    assert_same_as_torch("EmbeddingBag", [jagged()])
    ids = jagged()
    assert_same_as_torch("EmbeddingBag", [ids, None, ids.float()], mode="sum")


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_signatures_extend_torchs(name):
    for method in ("__init__", "forward"):
        ours, stock = (
            [
                (p.name, p.default)
                for p in inspect.signature(
                    getattr(getattr(lib.nn, name), method)
                ).parameters.values()
            ]
            for lib in (tlo, torch)
        )
        assert ours[: len(stock)] == stock


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_from_pretrained_and_our_options(name):
    weights, module_type = torch.randn(4, 2), getattr(tlo.nn, name)
    assert not module_type.from_pretrained(weights).weight.requires_grad
    options = {"row_offset": 10, "out_of_range": "zero", "grad_layout": "rows", "padding_idx": 12}
    module = module_type.from_pretrained(weights, False, **options)
    assert module.weight.data_ptr() == weights.data_ptr()
    copy.deepcopy(module)(torch.tensor([[13]])).sum().backward()
    module(torch.tensor([[12], [13], [2]])).sum().backward()
    assert isinstance(module.weight.grad, tlo.RowGrad)
    assert module.weight.grad.to_dense()[:, 0].tolist() == [0, 0, 0, 1]
    assert module_type(4, 2, **options).weight[2].tolist() == [0, 0]
    assert torch.nn.utils.skip_init(module_type, 4, 2).weight.shape == (4, 2)
    with pytest.raises(ValueError, match="sparse=True means"):
        module_type(4, 2, sparse=True, grad_layout="rows")


def test_sizes_may_be_tensors_as_in_torch():
    ids = torch.tensor([[1, 3], [2, 0]])
    for module_type in (tlo.nn.Embedding, tlo.nn.EmbeddingBag):
        for padding_idx in (-1, ids.max()):
            module = module_type(ids.max() + 1, 2, padding_idx=padding_idx)
            module(ids).sum().backward()
            assert (module.weight.grad[:, 0] != 0).tolist() == [True, True, True, False]
    assert tlo.nn.EmbeddingBagCollection(ids.amax(0) + 1, 2).table_sizes == (3, 4)
    with pytest.raises(TypeError, match="dim must be an integer"):
        tlo.nn.EmbeddingBagCollection([3], 2.5)
    with pytest.raises(ValueError, match="dim is -1"):
        tlo.nn.EmbeddingBagCollection([3], -1)


def test_max_norm_changes_nothing_in_a_call_that_raises():
    embedding, bag = tlo.nn.Embedding(5, 3, max_norm=0.01), tlo.nn.EmbeddingBag(5, 3, max_norm=0.01)
    before = [module.weight.detach().clone() for module in (embedding, bag)]
    with pytest.raises(IndexError, match=r"ids\[1\] is 5"):
        embedding(torch.tensor([0, 5]))
    with pytest.raises(ValueError, match="offsets"):
        bag(torch.tensor([0, 1]), torch.tensor([1]))
    assert_close([embedding.weight, bag.weight], before, rtol=0, atol=0)


def test_take_along_axis_module():
    module = tlo.nn.TakeAlongAxis(0, out_of_range="clamp")
    assert module(torch.arange(6).view(3, 2), torch.tensor([[9], [0]])).tolist() == [[4, 5], [0, 1]]


SIZES = [3, 11, 6]


@pytest.mark.parametrize("form", ["single", "padded", "ragged"])
@pytest.mark.parametrize(
    "mode, policy, padding",
    [("sum", "error", None), ("mean", "zero", 1), ("max", "wrap", -1), ("mean", "clamp", -2)],
)
def test_collection_equals_one_bag_per_table(form, mode, policy, padding):
    options = {"out_of_range": policy, "padding_idx": padding}
    module = tlo.nn.EmbeddingBagCollection(SIZES, 4, mode=mode, grad_layout="rows", **options)
    lengths = (
        torch.randint(5, (15,)).tolist()
        if form == "ragged"
        else [1 if form == "single" else 4] * 15
    )
    margin = 0 if policy == "error" else 3
    bags = [torch.randint(-margin, SIZES[b % 3] + margin, (n,)) for b, n in enumerate(lengths)]
    ids, weights = torch.cat(bags).to(torch.int16), torch.randn(sum(lengths))
    if form == "ragged":
        result = module(ids, torch.tensor([0, *itertools.accumulate(lengths[:-1])]), weights)
    else:
        shape = (5, 3) if form == "single" else (5, 3, 4)
        result = module(ids.view(shape), None, weights.view(shape))
    tables = module.tables()
    pooled = [
        tlo.embedding_bag(tables[b % 3], bag, reduce=mode, weights=w, **options)
        for b, (bag, w) in enumerate(zip(bags, weights.split(lengths), strict=True))
    ]
    expected = torch.stack(pooled).view(5, 3, 4)
    assert_close(result, expected)
    ours, wanted = (
        torch.autograd.grad(r.sin().sum(), module.weight)[0] for r in (result, expected)
    )
    assert isinstance(ours, tlo.RowGrad)
    assert_close(ours.to_dense(), wanted)


def test_collection_checks_each_id_against_its_own_table():
    module = tlo.nn.EmbeddingBagCollection(SIZES, 4)
    with pytest.raises(IndexError, match=r"ids\[1, 2\] is 6, but table 2 holds ids 0 to 5"):
        module(torch.tensor([[0, 10, 5], [2, 6, 6]]))
    with pytest.raises(IndexError, match=r"ids\[1\] is 3, but table 0"):
        module(torch.tensor([0, 3, 3]), torch.tensor([0, 2, 2]))
    with pytest.raises(ValueError, match=r"needs \[batch, 3\]"):
        module(torch.zeros(2, 4, dtype=torch.int64))
    with pytest.raises(ValueError, match="a bag for each of the 3 tables"):
        module(torch.tensor([0, 1]), torch.tensor([0, 1]))
    with pytest.raises(ValueError, match=r"offsets\[2\] is 0"):
        module(torch.tensor([0, 1]), torch.tensor([0, 1, 0]))
    with pytest.raises(TypeError, match="offsets must be a tensor"):
        module(torch.tensor([0, 1]), [0, 1, 2])
    with pytest.raises(ValueError, match="offsets is empty"):
        tlo.nn.EmbeddingBagCollection([3], 4, include_last_offset=True)(
            torch.tensor([1]), torch.zeros(0, dtype=torch.int64)
        )
    assert module(torch.zeros(0, 3, dtype=torch.int64)).shape == (0, 3, 4)
