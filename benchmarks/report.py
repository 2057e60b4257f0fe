"""Prints results as Markdown. A peer's column is its time over ours: above 1, we are faster."""

import statistics

from .harness import LIMIT, OURS, Result

BEST = "best peer"
_MANY_CASES = 50
_SHORT_CALL = 50e-6


def speedups(result: Result) -> dict[str, float]:
    ours = result.seconds[OURS]
    ratios = {
        name: time / ours for name, time in result.seconds.items() if name not in (OURS, LIMIT)
    }
    return ratios | ({BEST: min(ratios.values())} if len(ratios) > 1 else {})


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def describe(result: Result) -> str:
    parts = [f"{name} {ratio:.2f}x" for name, ratio in speedups(result).items() if name != BEST]
    if LIMIT in result.seconds:
        parts.append(f"ours/limit {result.seconds[OURS] / result.seconds[LIMIT]:.2f}")
    peaks = " vs ".join(f"{size / 2**20:.0f}" for size in result.peak_bytes.values())
    return f"| {result.name} | {_duration(result.seconds[OURS])} | {', '.join(parts)} | {peaks} |"


def heading(title: str) -> str:
    columns = "| Case | Ours | Speed-up over | Peak MiB, ours vs torch |\n|---|---|---|---|"
    return f"\n### {title}\n\n{columns}"


def summary(results: list[Result]) -> str:
    by_peer: dict[str, list[float]] = {}
    for result in results:
        for name, ratio in speedups(result).items():
            by_peer.setdefault(name, []).append(ratio)
    lines = [
        f"- {name}: geometric mean {statistics.geometric_mean(ratios):.2f}x, "
        f"worst {min(ratios):.2f}x, {len(ratios)} cases"
        for name, ratios in by_peer.items()
    ]
    return "\n".join(["", *lines, *_worst(results)])


def _worst(results: list[Result]) -> list[str]:
    """Picks the worst out of a list that is too long to read, apart from calls that cost little."""
    if len(results) < _MANY_CASES:
        return []
    long = [result for result in results if result.seconds["torch"] > _SHORT_CALL]
    long.sort(key=lambda result: speedups(result)["torch"])
    title = f"the worst of the {len(long)} that take torch over {_duration(_SHORT_CALL)}"
    return [heading(title), *map(describe, long[:15])]
