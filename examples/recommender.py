"""Trains a click model over many categorical features, in an ordinary training loop.

The CSV file has a header row and a column of 0 or 1 labels. Other named columns are categorical.
Without a file, the data is synthetic.
"""

import argparse
import csv
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_lookup_ops as tlo

WIDTH = 16
BATCH = 1024
LABELS = {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0, "false": 0.0, "true": 1.0}


class ClickModel(torch.nn.Module):
    def __init__(self, table_sizes: list[int]) -> None:
        super().__init__()
        self.features = tlo.nn.EmbeddingBagCollection(table_sizes, WIDTH, grad_layout="rows")
        torch.nn.init.normal_(self.features.weight, std=0.01)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(len(table_sizes) * WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.features(ids).flatten(1)).squeeze(1)


def synthetic_data(samples: int = 300_000, features: int = 26) -> tuple[Tensor, Tensor]:
    """Zipf-distributed categories, each of which shifts the odds of a click by a fixed amount."""
    sizes = torch.logspace(1, 5.5, features)
    ids = (sizes ** torch.rand(samples, features)).long() - 1
    effects = 0.4 * torch.randn(int(sizes.max()), features)
    return ids, torch.bernoulli(torch.sigmoid(effects.gather(0, ids).sum(1) - 1))


def read_rows(path: Path, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        sys.exit(f"Cannot read {path} as UTF-8 CSV: {error}")
    return [(line, row) for line, row in rows if any(row)]


def read_csv(path: Path, label: str, delimiter: str) -> tuple[Tensor, Tensor]:
    rows = read_rows(path, delimiter)
    if len(rows) < 11:
        sys.exit(f"{path} needs a header row and at least 10 rows of data.")
    header_line, header = rows[0]
    names = [name.lower() for name in header]
    if label.lower() not in names or sum(map(bool, names)) < 2:
        sys.exit(
            f"{path}, line {header_line}: the header is {header}, but needs a column {label!r} and "
            "at least one other. Name the label with --label, or the separator with --delimiter."
        )
    label_at = names.index(label.lower())
    features = [at for at, name in enumerate(names) if name and at != label_at]
    categories: dict[int, dict[str, int]] = {at: {} for at in features}
    ids, labels = [], []
    for line, row in rows[1:]:
        if len(row) != len(header):
            sys.exit(f"{path}, line {line}: {len(row)} fields, but the header has {len(header)}.")
        if row[label_at].lower() not in LABELS:
            sys.exit(f"{path}, line {line}: {label} is {row[label_at]!r}, but must be 0 or 1.")
        labels.append(LABELS[row[label_at].lower()])
        ids.append([known.setdefault(row[at], len(known)) for at, known in categories.items()])
    return torch.tensor(ids), torch.tensor(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path)
    parser.add_argument("--label", default="click", help="the label column (default: click)")
    parser.add_argument("--delimiter", default=",", choices=[",", ";", "|", "tab"])
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    torch.manual_seed(0)

    delimiter = "\t" if options.delimiter == "tab" else options.delimiter
    ids, labels = (
        read_csv(options.csv, options.label, delimiter) if options.csv else synthetic_data()
    )
    table_sizes = (ids.amax(0) + 1).tolist()
    print(
        f"{len(ids):,} {'' if options.csv else 'synthetic '}samples, {len(table_sizes)} features, "
        f"{sum(table_sizes):,} table rows"
    )
    held_out, training = torch.randperm(len(ids)).tensor_split([len(ids) // 10])
    rate = labels[training].mean().clamp(1e-6, 1 - 1e-6).expand(len(held_out))
    baseline = F.binary_cross_entropy(rate, labels[held_out])
    print(f"always guessing the click rate: log loss {baseline:.4f}")

    model = ClickModel(table_sizes)
    optimizer = tlo.optim.RowwiseAdagrad(model.parameters(), lr=0.03)
    for epoch in range(1, options.epochs + 1):
        batches = training[torch.randperm(len(training))].split(min(BATCH, len(training) // 50 + 1))
        start = time.perf_counter()
        for batch in batches:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        per_step = (time.perf_counter() - start) / len(batches)
        with torch.no_grad():
            loss = F.binary_cross_entropy_with_logits(model(ids[held_out]), labels[held_out])
        print(f"epoch {epoch}: held-out log loss {loss:.4f}")
        print(f"{per_step * 1e3:.2f} ms per step", file=sys.stderr)


if __name__ == "__main__":
    main()
