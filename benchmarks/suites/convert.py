"""Steps of whole models after convert, beside the same models as they were."""

import copy
import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import Batches, around, filled, id_batches


class LanguageModel(nn.Module):
    """Its output head is tied to its table."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding.from_pretrained(filled((rows, width)) / 30, freeze=False)
        self.places = nn.Embedding(512, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, rows, bias=False, device="meta")
        self.head.weight = self.words.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.layer(self.words(ids) + self.places(torch.arange(ids.shape[1]))))


class Recommender(nn.Module):
    def __init__(self, rows: int, width: int, features: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(filled((rows, width)), freeze=False, mode="sum")
            for _ in range(features)
        )
        self.top = nn.Sequential(nn.Linear(features * width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(torch.cat([bag(own) for bag, own in zip(self.tables, ids, strict=True)], 1))


def inference(model: nn.Module, batches: Batches) -> Call:
    return torch.no_grad()(lambda number: model(batches[number]))


def training(model: nn.Module, batches: Batches) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(number: int) -> None:
        model(batches[number]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def cases_of(name: str, model: nn.Module, rows: int, shapes: list[list[int]]) -> Iterator[Case]:
    floats, codes = (tlo.convert(copy.deepcopy(model), bits=bits) for bits in (None, 8))
    for shape in shapes:
        batches = id_batches(rows, shape, "zipf", 256)
        for label, step, converted in [
            ("training", training, floats),
            ("inference", inference, floats),
            ("inference at 8 bits", inference, codes),
        ]:
            original = step(model, batches)
            peers = {"the original": lambda original=original: original}
            yield Case(f"{name}, ids {shape}, {label}", step(converted, batches), peers)


def convert(rng: random.Random) -> Iterator[Case]:
    rows = around(rng, 30_000)
    shapes = [[1, 1], [1, around(rng, 8)], [4, around(rng, 48)]]
    yield from cases_of(f"language model {rows} x 256", LanguageModel(rows, 256), rows, shapes)
    for features, rows, batch in [(8, 50_000, 1024), (26, 1000, 256)]:
        rows, width = around(rng, rows), 8 * around(rng, 6)
        name, model = f"{features} bags of {rows} x {width}", Recommender(rows, width, features)
        yield from cases_of(name, model, rows, [[features, around(rng, batch), around(rng, 10)]])


SUITES = {"convert": convert}
