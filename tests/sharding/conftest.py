"""A test that takes `world` runs on every rank of 2 and of 3 gloo processes, which tests share."""

import inspect
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2]))
collect_ignore_glob = [] if torch.distributed.is_available() else ["test_*.py"]


@pytest.fixture(scope="module")
def ranks_of():
    """Gives running ranks of a size. A failed test stops its ranks, so they are started anew."""
    from benchmarks.ranks import Ranks

    started = {}

    def running(size):
        if size in started and not started[size].are_alive():
            started.pop(size).close()
        if size not in started:
            started[size] = Ranks(size)
        return started[size]

    yield running
    for ranks in started.values():
        ranks.close()


@pytest.fixture(params=[2, 3])
def world(request):
    return request.param


@pytest.fixture(autouse=True)
def _share_ranks(ranks_of):
    """Puts ranks_of among the arguments that pytest_pyfunc_call finds."""


def pytest_pyfunc_call(pyfuncitem):
    from replicas import run_seeded

    given, names = pyfuncitem.funcargs, inspect.signature(pyfuncitem.obj).parameters
    if "world" not in names:
        return None
    ranks = given["ranks_of"](given["world"])
    results = ranks.run(run_seeded, pyfuncitem.obj, {name: given[name] for name in names})
    assert results == [None] * given["world"]
    return True
