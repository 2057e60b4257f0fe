"""Trains ComplEx on a knowledge graph, reports filtered MRR, and times stock torch beside it.

The folder holds train.txt, valid.txt and test.txt, with one tab-separated head, relation and tail
to a line and no header, as CoDEx, FB15k-237 and WN18RR do.
"""

import argparse
import collections
import csv
import statistics
import sys
import time
import unicodedata
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import torch_lookup_ops as tlo

SPLITS = ("train", "valid", "test")
RANK = 128
NEGATIVES = 128
BATCH = 1024
LEARNING_RATE = 0.05
PENALTY = 0.005


def as_complex(rows: Tensor) -> Tensor:
    return torch.view_as_complex(rows.unflatten(-1, (RANK, 2)))


class ComplEx(torch.nn.Module):
    """Re(sum(head * relation * conj(tail))). A row holds real and imaginary parts in turn."""

    def __init__(self, entities: torch.nn.Embedding, relations: torch.nn.Embedding) -> None:
        super().__init__()
        self.entities, self.relations = entities, relations
        for table in self.parameters():
            torch.nn.init.normal_(table, std=1e-3)

    def queries(self, heads: Tensor, relations: Tensor) -> Tensor:
        """What the tails' rows are multiplied by, given the rows of heads and relations."""
        return torch.view_as_real(as_complex(heads) * as_complex(relations)).flatten(1)

    def log_likelihoods(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """Of each query's first candidate, among all of its candidates."""
        scores = torch.einsum("bd,bkd->bk", queries, self.entities(candidates))
        return scores.log_softmax(1)[:, 0]

    def forward(self, triples: Tensor) -> Tensor:
        candidates = torch.randint(self.entities.num_embeddings, (len(triples), 1 + NEGATIVES))
        candidates[:, 0] = triples[:, 2]
        heads, tails = self.entities(triples[:, ::2].T)
        relations = self.relations(triples[:, 1])
        loss = -self.log_likelihoods(self.queries(heads, relations), candidates).sum()
        # A penalty on cubes, after Lacroix, Usunier and Obozinski (2018).
        cubes = sum((rows.abs() * rows * rows).sum() for rows in (heads, relations, tails))
        return (loss + PENALTY * cubes) / len(triples)


class FusedComplEx(ComplEx):
    def log_likelihoods(self, queries: Tensor, candidates: Tensor) -> Tensor:
        tails = tlo.Rows(self.entities.weight, candidates, grad_layout="rows")
        scores = tlo.einsum("bd,bkd->bk", queries, tails)
        return tlo.log_softmax_take(scores, candidates.new_zeros(len(candidates)))


Trainee = tuple[ComplEx, torch.optim.Optimizer]


def our_model(sizes: tuple[int, int]) -> Trainee:
    model = FusedComplEx(*(tlo.nn.Embedding(n, 2 * RANK, grad_layout="rows") for n in sizes))
    return model, tlo.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)


def stock_model(sizes: tuple[int, int], sparse: bool) -> Trainee:
    model = ComplEx(*(torch.nn.Embedding(n, 2 * RANK, sparse=sparse) for n in sizes))
    return model, torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)


def read_triples(path: Path) -> list[list[str]]:
    try:
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
        # Line by line, or a stray quote would swallow the lines after it.
        lines = [next(csv.reader([line], delimiter="\t")) for line in text.split("\n")]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        sys.exit(f"Cannot read {path} as tab-separated UTF-8 text: {error}")
    triples = []
    for number, fields in enumerate(lines, 1):
        names = [" ".join(field.split()) for field in fields]
        if any(names) and (len(names) < 3 or not all(names[:3]) or any(names[3:])):
            sys.exit(
                f"{path}, line {number}: needs a head, a relation and a tail with tabs between "
                f"them, but has {names}."
            )
        if any(names):
            triples.append(names[:3])
    return triples or sys.exit(f"{path} has no triples.")


def read_graph(folder: Path) -> tuple[dict[str, Tensor], tuple[int, int]]:
    """Each triple comes twice: an inverse relation turns asking for heads into asking for tails."""
    named = {split: read_triples(folder / f"{split}.txt") for split in SPLITS}
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    splits = {}
    for split, triples in named.items():
        numbered = []
        for head, relation, tail in triples:
            first, second = (entities.setdefault(name, len(entities)) for name in (head, tail))
            forward = 2 * relations.setdefault(relation, len(relations))
            numbered += (first, forward, second), (second, forward + 1, first)
        splits[split] = torch.tensor(numbered)
    counts = ", ".join(f"{len(triples):,} {split}" for split, triples in named.items())
    print(f"{len(entities):,} entities, {len(relations):,} relations; triples: {counts}")
    return splits, (len(entities), 2 * len(relations))


@torch.no_grad()
def filtered_mrr(model: ComplEx, triples: Tensor, known: dict[tuple[int, int], list[int]]) -> float:
    """The mean of 1 / rank, among entities that are not also right. Ties share their ranks."""
    total = 0.0
    for batch in triples.split(BATCH):
        queries = model.queries(model.entities(batch[:, 0]), model.relations(batch[:, 1]))
        scores = tlo.einsum("bd,nd->bn", queries, model.entities.weight)
        own = tlo.take_along_axis(scores, batch[:, 2:])
        for row, (head, relation, _) in zip(scores, batch.tolist(), strict=True):
            row[known[head, relation]] = -torch.inf
        ahead = ~(scores <= own)  # Unlike `>`, this ranks a NaN last.
        ranks = 1 + ahead.sum(1) + (scores == own).sum(1) / 2
        total += ranks.reciprocal().sum().item()
    return total / len(triples)


def train_step(trainee: Trainee, triples: Tensor) -> float:
    model, optimizer = trainee
    optimizer.zero_grad()
    loss = model(triples)
    loss.backward()
    optimizer.step()
    return loss.item()


def train(trainee: Trainee, splits: dict[str, Tensor], epochs: int) -> None:
    known = collections.defaultdict(list)
    for head, relation, tail in torch.cat(list(splits.values())).tolist():
        known[head, relation].append(tail)
    triples, start = splits["train"], time.perf_counter()
    steps = epochs * len(triples.split(BATCH))
    with tqdm(total=steps, desc="training", unit="step", leave=False) as progress:
        for epoch in range(1, epochs + 1):
            losses = []
            for batch in triples[torch.randperm(len(triples))].split(BATCH):
                losses.append(train_step(trainee, batch))
                progress.update()
            if epoch % max(epochs // 5, 1) == 0:
                mrr = filtered_mrr(trainee[0], splits["valid"], known)
                tqdm.write(
                    f"epoch {epoch:3}  loss {statistics.mean(losses):.3f}  valid MRR {mrr:.3f}"
                )
    print(f"trained in {time.perf_counter() - start:.1f} s")
    print(f"test MRR {filtered_mrr(trainee[0], splits['test'], known):.3f}")


def print_step_times(sizes: tuple[int, int], triples: Tensor) -> None:
    trainees = {
        "torch_lookup_ops": our_model(sizes),
        "stock torch": stock_model(sizes, sparse=False),
        "stock torch, sparse=True": stock_model(sizes, sparse=True),
    }
    times = collections.defaultdict(list)
    for batch in triples[torch.randperm(len(triples))].split(BATCH)[:9]:
        for name, trainee in trainees.items():
            start = time.perf_counter()
            with torch.sparse.check_sparse_tensor_invariants(False):
                train_step(trainee, batch)
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"\nTime per step, on {torch.get_num_threads()} threads")
    for name, seconds in medians.items():
        print(f"  {name:26}{seconds * 1e3:7.2f} ms {seconds / medians['torch_lookup_ops']:6.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=25)
    options = parser.parse_args()
    torch.manual_seed(0)

    splits, sizes = read_graph(options.folder)
    train(our_model(sizes), splits, options.epochs)
    print_step_times(sizes, splits["train"])


if __name__ == "__main__":
    main()
