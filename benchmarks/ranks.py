"""Gloo processes on loopback that run functions on request, for benchmarks and tests."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Forking from a server that has imported these starts a rank in a fraction of a second.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch_lookup_ops.distributed"]


class RankError(Exception):
    pass


def _serve(rank: int, size: int, store: str, timeout: float, pipe: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=timeout), size, rank)
    with contextlib.suppress(EOFError):  # The pipe closes when the parent ends, however it does.
        while True:
            function, args = pipe.recv()
            try:
                pipe.send((function(*args), None))
            except BaseException:
                pipe.send((None, f"rank {rank}:\n{traceback.format_exc()}"))


class Ranks:
    """A context manager, which kills its processes on exit. Each rank has one thread."""

    def __init__(self, size: int, timeout: float = 150) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        store = str(Path(self._folder.name, "store"))
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, store, timeout, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """What `function` returns on each rank, or the RankError of a rank that died.

        If it raises on any rank, all ranks are stopped, since the others may be waiting for it.
        """
        for pipe in self._pipes:
            pipe.send((function, args))
        results: dict[Any, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            for pipe in multiprocessing.connection.wait(waiting):
                try:
                    results[pipe], failure = pipe.recv()
                except EOFError:
                    results[pipe], failure = RankError("the process ended"), None
                if failure:
                    self.close()
                    raise RankError(failure)
        return [results[pipe] for pipe in self._pipes]

    def are_alive(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
