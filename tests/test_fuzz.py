"""Sends arbitrary arguments to every registered operator and kernel. Each is right, or raises.

Valid calls are recorded and then changed a little, so that many get past the first check. Where
an operator answers, its plain-torch implementation must give the same answer. A kernel called
directly must at least not crash, which `make test-sanitizers` checks closely.
"""

import importlib
import os
import random
from pathlib import Path
from unittest import mock

import oracles
import pytest
import torch
from membership import Membership, OpRecorder, gradients, with_grad
from native_calls import CALL, intercepted
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_lookup_ops as tlo
from torch_lookup_ops import backends
from torch_lookup_ops.ops import einsum_rows

ROUNDS = int(os.environ.get("TLO_FUZZ_ROUNDS", "60"))
REFUSALS = (ValueError, TypeError, IndexError, RuntimeError, MemoryError)
OPERATORS = sorted(
    f"{schema.name}.{schema.overload_name or 'default'}".replace("::", ".")
    for schema in torch._C._jit_get_all_schemas()
    # _group_rank needs a process group, and reads no data.
    if schema.name.startswith("torch_lookup_ops") and not schema.name.endswith("_group_rank")
)
# Sizes between these would be allocated, and take a long time to fill.
INTEGERS = [*range(-3, 9), 17, 64, 2**60, 2**63 - 1, -(2**63), -(2**60)]
WORDS = [*oracles.POLICIES, "rows", "coo", "dense", "max", "mean", "", "ij->", "i,i", "ab,bc,c->ca"]


def membership_samples():
    for path in sorted(Path(__file__).parent.glob("test_*.py")):
        if "@" + Membership.of.__qualname__ in path.read_text():
            for value in vars(importlib.import_module(path.stem)).values():
                if isinstance(value, type) and Membership in value.__bases__:
                    yield from value.pytestmark[0].args[1]


def exercise():
    """Calls that between them reach every operator."""
    for sample in membership_samples():
        tensors = with_grad(sample.make(5))
        gradients(sample.call(*tensors), tensors)
    ids, offsets, weights = torch.randint(9, (6, 2)), torch.tensor([0, 5, 5]), torch.rand(6, 2)
    # Sums of these values are exact in any order.
    ops, table = torch.ops.torch_lookup_ops, oracles.small_integers((9, 20), torch.float32)
    tlo.embedding_lookup(table, ids, out=torch.empty(6, 2, 20))
    tlo.take_along_axis(table, ids[:, :1], 0, out=torch.empty(6, 20))
    tlo.embedding_bag(table, ids.flatten(), offsets, reduce="sum")
    tlo.nn.Embedding(9, 20, max_norm=1)(ids)
    ops._outer_sums(weights, table[:6], 9, ids[:, :1], None, 0, "error", None)
    for bits, reduce in [(8, "sum"), (4, "max"), (4, "mean")]:
        quantized = tlo.quantize(table, bits, 8 if reduce == "mean" else None)
        tlo.embedding_lookup(quantized, ids)
        tlo.embedding_bag(
            quantized, ids, reduce=reduce, weights=weights.requires_grad_()
        ).sum().backward()
    for dtype, optimizer in [
        (torch.float32, tlo.optim.AdamW),
        (torch.bfloat16, tlo.optim.RowwiseAdagrad),
    ]:
        collection = tlo.nn.EmbeddingBagCollection([9, 12], 20, grad_layout="rows", dtype=dtype)
        (collection(ids).sum() + collection(ids.flatten(), torch.tensor([0, 5])).sum()).backward()
        torch.nn.utils.clip_grad_norm_(collection.parameters(), 1)
        optimizer(collection.parameters()).step()
        collection.weight.grad.to_dense()
    # These are made of other operators, so a dispatch mode does not see them.
    labels, bag_options = (
        torch.randint(20, (9,)),
        {"reduce": "mean", "weights": torch.rand(12), "padding_idx": 1},
    )
    return [
        (ops.embedding_lookup.out, (table, ids, 0, "wrap"), {"out": torch.empty(6, 2, 20)}),
        (ops.take_along_axis.out, (table, ids[:, :1], 0), {"out": torch.empty(6, 20)}),
        (ops.embedding_bag.default, (table, ids.flatten(), offsets), bag_options),
        (
            ops.log_softmax_take.default,
            (table, labels, -1),
            {"temperature": 2.0, "ignore_index": 3},
        ),
        (ops.einsum.default, ("ij,kj,k->ik", [table, table, table[:, 0]]), {}),
        (
            ops._einsum_rows.default,
            (
                "bkd,d->bk",
                [table, table[0]],
                [ids, None],
                [0, 0],
                ["error"] * 2,
                [False] * 2,
                [0, 0],
                ["dense"] * 2,
                [False] * 2,
            ),
            {},
        ),
    ]


def copied(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


@pytest.fixture(scope="module")
def valid_calls():
    calls = {}

    def record_kernel(handle, *args):
        name = handle.schema().name.replace("::", ".")
        calls.setdefault(f"{name}.default", []).append((copied(args), {}))
        return CALL(handle, *args)

    torch.manual_seed(0)
    with intercepted(record_kernel), mock.patch.object(einsum_rows, "SMALL_CALL", -1):
        composites = exercise()
    with OpRecorder() as recorder:
        exercise()
    for op, args, kwargs in recorder.calls + composites:
        calls.setdefault(str(op), []).append(copied((args, kwargs)))
    return calls


def changed_tensor(tensor, rng):
    shape, is_index = list(tensor.shape), tensor.dtype in oracles.INDEX_DTYPES
    change = rng.randrange(7)
    if change == 0:
        dtypes = oracles.INDEX_DTYPES if is_index else oracles.FLOAT_DTYPES
        dtype = rng.choice(rng.choice([dtypes, oracles.ALL_DTYPES]))
        return (tensor.real if tensor.is_complex() else tensor).to(dtype)
    if change == 1 and tensor.numel():
        values = torch.tensor(rng.choice(INTEGERS) if is_index else rng.choice([0.0, -1.0]))
        spot = tuple(rng.randrange(size) for size in shape)
        tensor = tensor.clone()
        tensor[spot] = values.to(tensor.dtype)
        return tensor
    if change == 2 and tensor.numel():
        return tensor[tuple(slice(rng.choice([1, None])) for _ in shape)].expand(shape)
    if change == 3 and shape:
        shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 17, 70])
    elif change == 4:
        shape = rng.choices([0, 1, 2, 3, 9], k=rng.randint(0, 4))
    else:
        return oracles.restrided(tensor, rng)
    return torch.randint(-1 if rng.random() < 0.2 else 0, 4, shape).to(tensor.dtype)


def changed(value, rng):
    if isinstance(value, torch.Tensor):
        return changed_tensor(value, rng)
    if isinstance(value, (list, tuple)) and value:
        items, at = list(value), rng.randrange(len(value))
        items[at : at + 1] = rng.choices(
            [[changed(items[at], rng)], [], [items[at]] * 2], [6, 1, 1]
        )[0]
        return items
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([rng.choice(INTEGERS), value ^ 1 << rng.randrange(6)])
    if isinstance(value, float):
        return rng.choice([0.0, -1.0, 0.5, float("inf"), float("nan")])
    if isinstance(value, str):
        at = rng.randrange(len(value) + 1)
        return rng.choice(
            [rng.choice(WORDS), value[:at] + rng.choice("abij,.->") + value[at + 1 :]]
        )
    if isinstance(value, torch.dtype):
        return rng.choice(oracles.ALL_DTYPES)
    return value


def outcome(op, args, kwargs):
    try:
        return tree_leaves(op(*args, **kwargs))
    except REFUSALS:
        return None


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("name", OPERATORS)
def test_arbitrary_arguments(name, valid_calls, monkeypatch):
    rng, (namespace, packet, overload) = random.Random(name), name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    assert outcome(op, *copied(valid_calls[name][0])) is not None
    for _ in range(ROUNDS):
        args, kwargs = copied(rng.choice(valid_calls[name]))
        values = [*args, *kwargs.values()]
        for at in rng.choices(range(len(values)), k=rng.randint(1, 3)):
            values[at] = changed(values[at], rng)
        call = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        twin = copied(call)
        ours = outcome(op, *call)
        if ours is None or namespace != "torch_lookup_ops":
            continue
        with monkeypatch.context() as patch:
            patch.setitem(backends.BY_DEVICE, "cpu", backends.portable)
            expected = tree_leaves(op(*twin[0], **twin[1]))
        for actual, wanted in zip(ours, expected, strict=True):
            # Quantized rows are summed in float32, whatever their table's dtype.
            if isinstance(actual, torch.Tensor) and (
                actual.dtype.itemsize == 1 or ("quantized" in name and actual.dtype == torch.double)
            ):
                actual, wanted = actual.float(), wanted.float()
            torch.testing.assert_close(
                actual, wanted, equal_nan=True, msg=lambda m, c=twin: f"{m}\n{c}"
            )


def test_arbitrary_text_as_an_equation():
    rng, answered = random.Random(0), 0
    for _ in range(30 * ROUNDS):
        pieces = [*"abAB,", "...", "->", *"ab", ".", " ", "-", ">", "1", "é", "\0", "\n", "("]
        equation = "".join(rng.choices(pieces, range(len(pieces), 0, -1), k=rng.randint(0, 7)))
        operands = [torch.rand([2] * rng.randint(0, 2)) for _ in range(equation.count(",") + 1)]
        try:
            result = tlo.einsum(equation, *operands)
        except ValueError:
            continue
        answered += 1
        equation = "".join(equation.split())  # torch ignores only spaces.
        output = equation.partition("->")[2].replace("...", "")
        if len(set(output)) == len(output):  # torch cannot write a diagonal.
            torch.testing.assert_close(result, torch.einsum(equation, *operands))
    assert answered
