"""Loads the compiled kernels for the best instruction set that this CPU has."""

import importlib.util
import os
import platform
from pathlib import Path

import torch


def supported_instruction_sets() -> list[str]:
    """From best to plainest. Asking torch makes ATEN_CPU_CAPABILITY hold for both libraries."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon"]
    known = ["avx512", "avx2", "baseline"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    return known[known.index(best) :] if best in known else ["baseline"]


def load() -> str:
    """Registers torch.ops.torch_lookup_ops_cpu, and returns the instruction set behind it."""
    candidates = supported_instruction_sets()
    if forced := os.environ.get("TLO_ISA"):
        if forced not in candidates:
            raise ImportError(f"TLO_ISA is {forced!r}, but this CPU runs {', '.join(candidates)}.")
        candidates = [forced]
    for name in candidates:
        spec = importlib.util.find_spec(f"torch_lookup_ops._kernels_{name}")
        if spec is not None and spec.origin is not None:
            torch.ops.load_library(spec.origin)
            return name
    raise ImportError(
        f"torch_lookup_ops has no compiled kernels for {', '.join(candidates)} in "
        f"{Path(__file__).parents[2]}. If that is a source checkout, run `make build` there, or "
        "start Python in another folder to use an installed copy."
    )
