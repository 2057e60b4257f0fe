"""Inputs and peers that several suites use."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .harness import Call

DISTRIBUTIONS = ("uniform", "zipf")


def around(rng: random.Random, size: float) -> int:
    """A size within a third of `size`, so that each seed gives shapes that nobody has tuned to."""
    return max(1, round(size * rng.uniform(0.75, 1.33)))


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def filled(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Random values, repeated every million or so to make large tensors quickly."""
    count = math.prod(shape)
    pattern = torch.randn(min(count, 1_000_003))
    pattern = (pattern if dtype.is_floating_point else pattern.abs() * 30).to(dtype)
    result = torch.empty(count, dtype=dtype)
    for piece in result.split(len(pattern)):
        piece.copy_(pattern[: len(piece)])
    return result.view(*shape)


def draw_ids(rows: int, shape: Sequence[int], distribution: str) -> Tensor:
    if distribution == "uniform":
        return torch.randint(rows, tuple(shape))
    ranks = (rows + 1) ** torch.rand(tuple(shape), dtype=torch.float64)  # P(rank) ~ 1 / rank
    return (ranks.long() - 1) * 1_000_003 % rows  # Frequent ids are scattered over the table.


class Batches:
    """Batches of ids that take turns, so that a call does not find its rows in the cache."""

    def __init__(self, draw: Callable[[], Any], bytes_read: int) -> None:
        count = max(2, min(64, (256 << 20) // max(bytes_read, 1)))
        self.all = [draw() for _ in range(count)]

    def __getitem__(self, number: int) -> Any:
        return self.all[number % len(self.all)]

    def converted(self, convert: Callable[[Any], Any]) -> "Batches":
        twin = Batches(lambda: None, 1 << 40)
        twin.all = [convert(batch) for batch in self.all]
        return twin


def id_batches(rows: int, shape: Sequence[int], distribution: str, row_bytes: int) -> Batches:
    return Batches(
        lambda: draw_ids(rows, shape, distribution), math.prod(shape) * max(row_bytes, 64)
    )


def plain_copy(count: int) -> Call:
    """The limit for moving `count` bytes: a copy between two buffers that already exist."""
    source, target = (torch.ones(max(count // 4, 1)) for _ in range(2))
    return lambda _: target.copy_(source)


def with_backward(forward: Call, leaves: Sequence[Tensor], upstream: Tensor) -> Call:
    return lambda number: torch.autograd.grad(forward(number), leaves, upstream)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def as_numpy(tensor: Tensor) -> np.ndarray:
    """The same bits, for peers that only copy them."""
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def jax_peer(make: Callable[[Any], Callable[..., Any]], data: Tensor, batches: Batches) -> Call:
    """`make(jax.numpy)` gives a function of the data and a batch."""
    import jax

    function, array = jax.jit(make(jax.numpy)), jax.numpy.asarray(as_numpy(data))
    arrays = batches.converted(lambda batch: jax.numpy.asarray(batch.numpy()))
    return lambda number: function(array, arrays[number]).block_until_ready()


def onnx_peer(op_type: str, axis: int, data: Tensor, batches: Batches) -> Call:
    import onnxruntime
    from onnx import helper

    array, arrays = as_numpy(data), batches.converted(Tensor.numpy)

    def value(name: str, like: np.ndarray) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(like.dtype), None
        )

    node = helper.make_node(op_type, ["data", "ids"], ["result"], axis=axis)
    inputs = [value("data", array), value("ids", arrays[0])]
    graph = helper.make_graph([node], op_type, inputs, [value("result", array)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda number: session.run(None, {"data": array, "ids": arrays[number]})
