"""log_softmax_take at the vocabulary sizes of language models."""

import functools
import random
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import torch_lookup_ops as tlo

from ..harness import Call, Case
from ..workloads import around, compiled, filled, short, with_backward

Scorer = Callable[[Tensor, Tensor], Tensor]


def gathered(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1, torch.float32).gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def as_loss(logits: Tensor, labels: Tensor) -> Tensor:
    flat = cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
    return -flat.view(labels.shape)


def case(name: str, logits: Tensor, trains: bool) -> Case:
    labels = torch.randint(logits.shape[-1], logits.shape[:-1])
    logits = logits.detach().requires_grad_(trains)

    def timed(scorer: Scorer) -> Call:
        def forward(_: int) -> Tensor:
            return scorer(logits, labels)

        return with_backward(forward, [logits], torch.randn(labels.shape)) if trains else forward

    return Case(
        f"{name} {' x '.join(map(str, logits.shape))} {short(logits.dtype)}",
        timed(tlo.log_softmax_take),
        {
            "torch": lambda: timed(gathered),
            "compile": lambda: timed(compiled(gathered)),
            "compiled cross_entropy": lambda: timed(compiled(as_loss)),
        },
        # The least work: reading the logits, or reading them and writing as much.
        limit=None if trains or logits.dtype != torch.float32 else lambda _: logits.sum(),
    )


def cases(trains: bool, rng: random.Random) -> Iterator[Case]:
    for name, positions, classes, dtype in [
        ("tokens", (1024,), 42_000, torch.float32),
        ("tokens", (320,), 112_000, torch.float32),
        ("tokens", (512,), 100_000, torch.bfloat16),
        ("shifted", (4, 200), 50_000, torch.float32),
        ("decoding", (8,), 100_000, torch.float32),
    ]:
        logits = filled((*[around(rng, n) for n in positions], around(rng, classes)), dtype)
        yield case(name, logits[:, :-1] if name == "shifted" else logits, trains)


SUITES = {
    "log-softmax": functools.partial(cases, False),
    "log-softmax-backward": functools.partial(cases, True),
}
