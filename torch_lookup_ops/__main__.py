"""Describes this installation, then trains a small model with it and with stock torch."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from . import nn, optim
from .backends import cpu, gpu

ROWS, WIDTH, BAGS, LENGTH, STEPS = 200_000, 64, 2048, 16, 40


def _version() -> str:
    try:
        return importlib.metadata.version("torch_lookup_ops")
    except importlib.metadata.PackageNotFoundError:
        return "not installed, running from source"


def _describe() -> None:
    facts = {
        "torch_lookup_ops": _version(),
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "instruction set": cpu.INSTRUCTION_SET,
        "threads": torch.get_num_threads(),
        "GPU path": gpu.describe(),
    }
    for name, fact in facts.items():
        print(f"{name:18}{fact}")


def _trainer(
    bags: torch.nn.EmbeddingBag, make_optimizer: Callable[..., torch.optim.Optimizer]
) -> Callable[[Tensor, Tensor], float]:
    torch.nn.init.zeros_(bags.weight)
    optimizer = make_optimizer(bags.parameters(), lr=0.1)

    def step(ids: Tensor, targets: Tensor) -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(bags(ids), targets)
        loss.backward()
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
        return loss.item()

    return step


def _compare_training() -> None:
    torch.manual_seed(0)
    truth = torch.randn(ROWS, WIDTH)
    trainers = {
        "torch_lookup_ops": _trainer(
            nn.EmbeddingBag(ROWS, WIDTH, grad_layout="rows"), optim.Adagrad
        ),
        "torch, sparse=True": _trainer(
            torch.nn.EmbeddingBag(ROWS, WIDTH, sparse=True), torch.optim.Adagrad
        ),
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in trainers}
    for _ in range(STEPS):
        ids = (ROWS ** torch.rand(BAGS, LENGTH, dtype=torch.float64)).long() - 1
        targets = torch.nn.functional.embedding_bag(ids, truth)
        for name, step in trainers.items():
            start = time.perf_counter()
            runs[name].append((step(ids, targets), time.perf_counter() - start))

    print(f"\n{STEPS} Adagrad steps, {BAGS} x {LENGTH} synthetic ids, table {ROWS} x {WIDTH}")
    medians = [statistics.median(seconds for _, seconds in run) for run in runs.values()]
    for (name, run), seconds in zip(runs.items(), medians, strict=True):
        print(f"{name:20}loss {run[0][0]:.4f} -> {run[-1][0]:.4f} {seconds * 1e3:8.2f} ms per step")
    print(f"speed-up: {medians[1] / medians[0]:.1f}x")


if __name__ == "__main__":
    _describe()
    _compare_training()
