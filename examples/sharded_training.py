"""Trains a click model whose tables are split over all ranks, on made-up clicks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py --checkpoints run

Start it again with more --steps, on any number of ranks, and it goes on from its last checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torch_lookup_ops as tlo

HISTORY = 8


class ClickModel(nn.Module):
    def __init__(self, items: int, dim: int) -> None:
        super().__init__()
        self.candidate = tlo.distributed.ShardedEmbedding(items, dim)
        self.history = tlo.distributed.ShardedEmbeddingBag(items, dim, mode="mean")
        self.head = nn.Sequential(nn.Linear(2 * dim, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, candidate: Tensor, history: Tensor) -> Tensor:
        features = torch.cat([self.candidate(candidate), self.history(history)], dim=1)
        return self.head(features).squeeze(1)


def draw_batch(items: int, size: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Few items are popular. People click on every third, unless they have just seen item 0."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    uniform = torch.rand((size, 1 + HISTORY), generator=generator, dtype=torch.float64)
    ids = ((items + 1) ** uniform).long() - 1
    candidate, history = ids[:, 0], ids[:, 1:]
    return candidate, history, ((candidate % 3 == 0) & (history != 0).all(1)).float()


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(options: argparse.Namespace) -> list[float]:
    """Returns this rank's loss at each step."""
    torch.manual_seed(0)
    model = ClickModel(options.rows, options.dim)
    device = model.candidate.weight.device
    model.head.to(device)
    model = DistributedDataParallel(model)  # It averages the head, and leaves the tables alone.
    optimizer = tlo.optim.RowwiseAdagrad(model.parameters(), lr=0.1)

    done = 0
    if options.checkpoints:
        done = tlo.distributed.load_checkpoint(options.checkpoints, model, optimizer) or 0
    report(f"{dist.get_world_size()} ranks, starting after step {done}")

    losses = []
    for step in range(done + 1, options.steps + 1):
        batch = draw_batch(options.rows, options.batch, step)
        candidate, history, clicked = (tensor.to(device) for tensor in batch)
        loss = nn.functional.binary_cross_entropy_with_logits(model(candidate, history), clicked)
        loss.backward()
        tlo.distributed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % options.every == 0 or step == options.steps:
            report(f"step {step}: loss {losses[-1]:.3f}")
            if options.checkpoints:
                tlo.distributed.save_checkpoint(options.checkpoints, step, model, optimizer)
    return losses


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=positive, default=1_000_000, help="of each table")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument("--batch", type=positive, default=1024, help="samples per rank and step")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--every", type=positive, default=100, help="steps between checkpoints")
    parser.add_argument("--checkpoints", type=Path, help="a folder that all ranks share")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    if "RANK" not in os.environ:
        raise SystemExit(f"Start it with: torchrun --standalone --nproc-per-node 2 {__file__}")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        options.init_method,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    try:
        train(options)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
