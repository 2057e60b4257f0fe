"""Runs torch's own OpInfo samples through our operators, and compares with torch."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import torch_lookup_ops as tlo


def embedding(table, ids, **options):
    return torch.func.functional_call(
        tlo.nn.Embedding(*table.shape, **options), {"weight": table}, ids
    )


def embedding_bag(table, ids, offsets=None, per_sample_weights=None, **options):
    module = tlo.nn.EmbeddingBag(*table.shape, **options)
    return torch.func.functional_call(module, {"weight": table}, (ids, offsets, per_sample_weights))


def gather(x, dim, index):
    return tlo.take_along_axis(x, index, dim, broadcast=False)


def take_along_dim(x, indices, dim=None):
    return tlo.take_along_axis(x, indices, dim)


def einsum(operands, equation):
    return tlo.einsum(equation, *operands)


def differs_on_purpose(name, sample):
    x, args, options = sample.input, sample.args, sample.kwargs
    if name == "gather":
        return x.dim() == 0 or x.dim() != args[1].dim()
    if name == "nn.functional.embedding_bag" and options.get("include_last_offset"):
        return "offsets" in options and options["offsets"][-1] != len(args[0])
    return False


def results(function, sample):
    sample = sample.transform(
        lambda t: t.detach().clone().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t
    )
    leaves = torch.utils._pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    leaves = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    result = function(sample.input, *sample.args, **sample.kwargs)
    grads = torch.autograd.grad(result.sin().sum(), leaves)
    return result, sample.input, [grad.to_dense() for grad in grads]


@pytest.mark.parametrize(
    "name, ours",
    [
        ("nn.functional.embedding", embedding),
        ("nn.functional.embedding_bag", embedding_bag),
        ("gather", gather),
        ("take_along_dim", take_along_dim),
        ("einsum", einsum),
    ],
)
def test_samples(name, ours, backend):
    info = next(info for info in op_db if info.name == name)
    samples = list(
        info.sample_inputs(torch.get_default_device(), torch.float64, requires_grad=True)
    )
    kept = [sample for sample in samples if not differs_on_purpose(name, sample)]
    assert len(kept) > len(samples) / 2
    for sample in kept:
        torch.testing.assert_close(results(ours, sample), results(info.op, sample))
