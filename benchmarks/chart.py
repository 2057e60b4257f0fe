"""Draws the README's chart from the results that `--json` wrote. It needs matplotlib."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot, ticker

from .harness import Result
from .report import speedups

# suite: what it times, and the peers whose best it is set against
ROWS = {
    "lookup": ("Lookup, results to 20 MiB", "F.embedding", ["torch"]),
    "lookup-large": ("Lookup, larger results", "F.embedding", ["torch"]),
    "lookup-backward": ("Lookup with dense backward", "F.embedding", ["torch"]),
    "take": ("take_along_axis", "gather or take_along_dim", ["gather", "take_along_dim"]),
    "bag": ("Bag, sum and mean", "F.embedding_bag", ["torch"]),
    "step-adagrad": ("Training step, Adagrad", "sparse=True", ["torch"]),
    "step-rowwise": ("Training step, row-wise Adagrad", "FBGEMM", ["fbgemm"]),
    "einsum": ("einsum", "torch.einsum", ["torch"]),
    "rows-dense-backward": ("Rows with backward", "eager or compiled", ["torch", "compile"]),
    "log-softmax-backward": ("log_softmax_take with backward", "compiled", ["compile"]),
    "quantized": ("Quantized lookups and bags", "torch.ops.quantized", ["torch.ops.quantized"]),
}


def draw(suites: dict[str, list[Result]], path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 4.8), layout="constrained")
    for place, (suite, (_, _, peers)) in enumerate(ROWS.items()):
        ratios = [min(speedups(result)[peer] for peer in peers) for result in suites[suite]]
        mean = statistics.geometric_mean(ratios)
        axes.barh(place, mean - 1, left=1, height=0.66, color="#9ecae1")
        axes.scatter(ratios, [place] * len(ratios), s=7, color="#08519c", linewidths=0)
        axes.text(1.01, place, f"{mean:.1f}x", va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(ROWS)), [f"{work}\nvs {peer}" for work, peer, _ in ROWS.values()])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_xlabel("Speed-up on 2 threads. A bar is the geometric mean, and a dot is one case.")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--to", type=Path, default=Path("docs/speedups.svg"))
    options = parser.parse_args()
    suites = {
        name: [Result(**row) for row in rows]
        for path in options.results
        for name, rows in json.loads(path.read_text()).items()
    }
    if missing := ROWS.keys() - suites.keys():
        parser.error(f"the results lack {', '.join(sorted(missing))}")
    draw(suites, options.to)


if __name__ == "__main__":
    main()
