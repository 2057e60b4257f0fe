"""Trains skip-gram word vectors on a text file, and times the same model in stock torch."""

import argparse
import collections
import statistics
import sys
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import torch_lookup_ops as tlo

WIDTH = 128
WINDOW = 5
NEGATIVES = 15
BATCH = 4096
MIN_COUNT = 3
LEARNING_RATE = 0.05


class SkipGram(torch.nn.Module):
    """Scores each centre word against its true neighbour, then some words drawn at random."""

    def __init__(self, words: torch.nn.Embedding, contexts: torch.nn.Embedding) -> None:
        super().__init__()
        self.words, self.contexts = words, contexts
        torch.nn.init.normal_(words.weight, std=0.01)
        torch.nn.init.zeros_(contexts.weight)
        self.signs = torch.tensor([1.0] + [-1.0] * NEGATIVES)

    def scores(self, centre: Tensor, candidates: Tensor) -> Tensor:
        return torch.einsum("bd,bkd->bk", self.words(centre), self.contexts(candidates))

    def forward(self, centre: Tensor, candidates: Tensor) -> Tensor:
        return -F.logsigmoid(self.scores(centre, candidates) * self.signs).sum(1).mean()


class FusedSkipGram(SkipGram):
    """The same scores, read straight from the tables."""

    def scores(self, centre: Tensor, candidates: Tensor) -> Tensor:
        return tlo.einsum(
            "bd,bkd->bk",
            tlo.Rows(self.words.weight, centre, grad_layout="rows"),
            tlo.Rows(self.contexts.weight, candidates, grad_layout="rows"),
        )


Trainee = tuple[SkipGram, torch.optim.Optimizer]


def our_model(size: int) -> Trainee:
    model = FusedSkipGram(*(tlo.nn.Embedding(size, WIDTH) for _ in range(2)))
    return model, tlo.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)


def stock_model(size: int, sparse: bool) -> Trainee:
    model = SkipGram(*(torch.nn.Embedding(size, WIDTH, sparse=sparse) for _ in range(2)))
    return model, torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)


def words_of(text: str) -> list[str]:
    """Runs of letters and their marks. `\\w` would cut Hindi and Thai words at each vowel sign."""
    text = unicodedata.normalize("NFC", text.lower())
    others = {ord(c): " " for c in set(text) if unicodedata.category(c)[0] not in "LM"}
    return text.translate(others).split()


def read_words(path: Path | None) -> list[str]:
    try:
        text = "\n".join(topics.values()) if path is None else path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    return words_of(text)


def batches(ids: Tensor, counts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """As in word2vec, frequent words are thinned out, and negatives follow count ** 0.75."""
    keep = (1e-3 * counts.sum() / counts).sqrt()
    noise = torch.multinomial(counts**0.75, 1 << 20, replacement=True)
    while True:
        text = ids[torch.rand(len(ids)) < keep[ids]]
        for _ in range(len(text) // BATCH + 1 if len(text) else 0):
            at = torch.randint(len(text), (BATCH,))
            step = torch.randint(1, WINDOW + 1, (BATCH,)) * (2 * torch.randint(2, (BATCH,)) - 1)
            candidates = noise[torch.randint(len(noise), (BATCH, 1 + NEGATIVES))]
            candidates[:, 0] = text[(at + step) % len(text)]
            yield text[at], candidates


def train_step(trainee: Trainee, batch: tuple[Tensor, Tensor]) -> float:
    model, optimizer = trainee
    optimizer.zero_grad()
    loss = model(*batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def train(trainee: Trainee, data: Iterator[tuple[Tensor, Tensor]], steps: int) -> None:
    losses = []
    for step in tqdm(range(1, steps + 1), desc="training", unit="step", leave=False):
        losses.append(train_step(trainee, next(data)))
        if step == 1 or step % max(steps // 5, 1) == 0:
            tqdm.write(f"step {step:5}  loss {statistics.mean(losses):.3f}")
            losses.clear()


def print_neighbours(vectors: Tensor, vocabulary: list[str], asked: list[str]) -> None:
    unit = F.normalize(vectors.detach(), dim=1)
    # The very commonest words say little about the text.
    first = min(40, len(vocabulary) // 4)
    print("\nNearest neighbours")
    for word in asked or vocabulary[first : first + 72 : 12]:
        if word not in vocabulary:
            print(f"  {word}: appears fewer than {MIN_COUNT} times")
            continue
        nearest = (unit @ unit[vocabulary.index(word)]).topk(min(7, len(vocabulary))).indices
        print(f"  {word}: {', '.join(vocabulary[at] for at in nearest[1:])}")


def print_step_times(size: int, data: Iterator[tuple[Tensor, Tensor]], rounds: int) -> None:
    trainees = {
        "torch_lookup_ops": our_model(size),
        "stock torch": stock_model(size, sparse=False),
        "stock torch, sparse=True": stock_model(size, sparse=True),
    }
    times = collections.defaultdict(list)
    for _ in range(rounds):
        batch = next(data)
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
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own documentation")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--words", nargs="*", default=[], help="show these words' neighbours")
    options = parser.parse_args()
    torch.manual_seed(0)

    words = read_words(options.text)
    counted = [(w, n) for w, n in collections.Counter(words).most_common() if n >= MIN_COUNT]
    if len(counted) < 2:
        sys.exit(f"{options.text} needs at least two words that appear {MIN_COUNT} times or more.")
    numbers = {word: number for number, (word, _) in enumerate(counted)}
    ids = torch.tensor([numbers[word] for word in words if word in numbers])
    data = batches(ids, torch.tensor([float(count) for _, count in counted]))
    print(f"{len(ids):,} words, {len(numbers):,} of them distinct")

    trainee = our_model(len(numbers))
    train(trainee, data, options.steps)
    print_neighbours(trainee[0].words.weight, list(numbers), words_of(" ".join(options.words)))
    print_step_times(len(numbers), data, rounds=max(2, min(21, options.steps // 10)))


if __name__ == "__main__":
    main()
