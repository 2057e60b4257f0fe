"""The word-vector demo's whole training step, against the ways to write it in stock torch."""

import functools
import random
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..harness import Call, Case
from ..workloads import Batches, around, compiled, draw_ids

DEMO = Path(__file__).parents[2] / "examples" / "word_vectors.py"


def demo_case(demo: dict[str, Any], words: int) -> Case:
    shapes = (demo["BATCH"],), (demo["BATCH"], 1 + demo["NEGATIVES"])
    batches = Batches(lambda: [draw_ids(words, shape, "zipf") for shape in shapes], 1 << 24)

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Call:
        def run(number: int) -> float:
            with torch.sparse.check_sparse_tensor_invariants(False):
                return demo["train_step"]((model, optimizer), batches[number])

        return run

    def tuned(sparse: bool) -> Call:
        """Compiled in the form that fuses with the lookups, with the fastest optimizer for it."""
        model, optimizer = demo["stock_model"](words, sparse)

        def scores(centre: Tensor, candidates: Tensor) -> Tensor:
            return (model.words(centre).unsqueeze(1) * model.contexts(candidates)).sum(2)

        model.scores = scores
        if not sparse:
            optimizer = torch.optim.Adagrad(model.parameters(), demo["LEARNING_RATE"], fused=True)
        return step(compiled(model), optimizer)

    peers = {
        "torch": lambda: step(*demo["stock_model"](words, False)),
        "sparse=True": lambda: step(*demo["stock_model"](words, True)),
        "compile, fused Adagrad": functools.partial(tuned, False),
        "compile, sparse=True": functools.partial(tuned, True),
    }
    return Case(f"skip-gram step, {words} words", step(*demo["our_model"](words)), peers)


def cases(rng: random.Random) -> Iterator[Case]:
    demo = runpy.run_path(str(DEMO))
    for words in (4_000, 100_000):
        yield demo_case(demo, around(rng, words))


SUITES = {"demo": cases}
