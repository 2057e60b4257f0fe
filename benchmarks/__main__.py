"""Runs benchmark suites. Each module of benchmarks/suites has SUITES: name -> case generator."""

import argparse
import dataclasses
import importlib
import json
import os
import pkgutil
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from . import report, suites
from .harness import Case, Result, measure

Suite = Callable[[random.Random], Iterator[Case]]
HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"


def all_suites() -> dict[str, Suite]:
    found: dict[str, Suite] = {}
    for module in pkgutil.iter_modules(suites.__path__):
        found |= importlib.import_module(f"{suites.__name__}.{module.name}").SUITES
    return found


def parse(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--seed", type=int, default=0, help="draws other shapes")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--match", default="", help="only cases whose name has this text")
    parser.add_argument("--peers", nargs="*", help="only these, besides stock torch")
    parser.add_argument("--seconds", type=float, default=0.1, help="per contender and case")
    parser.add_argument("--no-huge-pages", action="store_true", help=f"skips the {HUGE_PAGES} run")
    parser.add_argument("--json", type=Path, help="also writes the results here")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no suite {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    return options


def run_suite(name: str, suite: Suite, options: argparse.Namespace) -> list[Result]:
    torch.manual_seed(options.seed)
    print(
        report.heading(name + (f", torch with {HUGE_PAGES}=1" if HUGE_PAGES in os.environ else ""))
    )
    results = []
    for case in suite(random.Random(options.seed)):
        if options.match in case.name:
            torch.compiler.reset()
            wanted = case.peers if options.peers is None else options.peers
            results.append(measure(case, wanted.__contains__, options.seconds))
            print(report.describe(results[-1]), flush=True)
    print(report.summary(results), flush=True)
    return results


def main() -> None:
    found = all_suites()
    options = parse(list(found))
    torch.set_num_threads(options.threads)
    results = {name: run_suite(name, found[name], options) for name in options.suites or found}
    if options.json and HUGE_PAGES not in os.environ:
        rows = {name: list(map(dataclasses.asdict, cases)) for name, cases in results.items()}
        options.json.write_text(json.dumps(rows, indent=1))
    if not options.no_huge_pages and HUGE_PAGES not in os.environ:
        # torch reads this setting once, so it takes a process of its own.
        command = [sys.executable, "-m", __package__, *sys.argv[1:], "--peers"]
        subprocess.run(command, env=os.environ | {HUGE_PAGES: "1"}, check=True)


if __name__ == "__main__":
    main()
