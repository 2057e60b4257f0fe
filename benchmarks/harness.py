"""Times the contenders of a case in turn, round after round, and measures their peak memory."""

import contextlib
import ctypes
import gc
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

OURS = "ours"
LIMIT = "limit"

# Takes a number that differs on every call, by which it picks its batch of ids.
Call = Callable[[int], Any]


@dataclass
class Case:
    """`peers` maps a name to a function that sets the peer up; the first is stock eager torch.

    A set-up function raises ImportError if its library is not installed. `limit` does the least
    that any implementation must, such as a plain copy of the result's bytes.
    """

    name: str
    ours: Call
    peers: dict[str, Callable[[], Call]]
    limit: Call | None = None


@dataclass
class Result:
    name: str
    seconds: dict[str, float]
    peak_bytes: dict[str, int] = field(default_factory=dict)


def _finish() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _time(call: Call, repeats: int, numbers: Iterator[int]) -> float:
    batch = list(itertools.islice(numbers, repeats))
    _finish()
    start = time.perf_counter()
    for number in batch:
        call(number)
    _finish()
    return (time.perf_counter() - start) / repeats


def _status_bytes(name: str) -> int:
    match = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def peak_bytes(call: Callable[[], Any]) -> int:
    """How far one call raises GPU memory, or else resident memory, which needs Linux and glibc."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        call()
        if peak := torch.cuda.max_memory_allocated() - held:
            return peak
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    result = call()
    peak = _status_bytes("VmHWM")
    del result
    return max(peak - before, 0)


def measure(case: Case, wanted: Callable[[str], bool], seconds: float) -> Result:
    """The median time per call of each contender, over rounds that take about `seconds` each."""
    calls = {OURS: case.ours}
    for place, (name, set_up) in enumerate(case.peers.items()):
        if place == 0 or wanted(name):
            with contextlib.suppress(ImportError):
                calls[name] = set_up()
    if case.limit is not None:
        calls[LIMIT] = case.limit

    numbers = itertools.count()
    for call in calls.values():
        _time(call, 2, numbers)
    estimates = {name: _time(call, 1, numbers) for name, call in calls.items()}
    rounds = 9 if max(estimates.values()) < 0.05 else 5
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            repeats = max(1, min(round(seconds / rounds / estimates[name]), 2000))
            # Lets the last contender's threads come to rest, and takes back any free memory that
            # a virtual machine has meanwhile returned to its host.
            _time(call, max(1, repeats // 4), numbers)
            samples[name].append(_time(call, repeats, numbers))
            estimates[name] = samples[name][-1]

    result = Result(case.name, {name: statistics.median(times) for name, times in samples.items()})
    if Path("/proc/self/clear_refs").exists():
        for name in list(calls)[:2]:
            result.peak_bytes[name] = peak_bytes(lambda call=calls[name]: call(next(numbers)))
    return result
