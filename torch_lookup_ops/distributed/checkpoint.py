"""Numbered checkpoints of a model and its optimizer, in torch.distributed.checkpoint's format.

They need little memory beyond the shards and their state. torch's get_state_dict learns the shape
of an optimizer's state by taking a step with dense gradients, and its reader holds a whole saved
shard at a time, which is the whole table if one rank saved it.
"""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer

from ..checks import check_int64
from ..shards import empty_like_shards, is_dtensor

_STATE_PATH = ("optimizer", "state")
_BLOCK_VALUES = 2**20
_MOST_BLOCKS = 32  # Per shard: planning takes longer with each.


class _BlockPlanner(dcp.DefaultSavePlanner):
    """Saves each shard as several blocks of rows."""

    def create_local_plan(self) -> dcp.SavePlan:
        self._blocks: dict[MetadataIndex, tuple[MetadataIndex, slice]] = {}
        plan = super().create_local_plan()
        items = [block for item in plan.items for block in self._split(item)]
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        if index not in self._blocks:
            return super().lookup_object(index)
        shard, rows = self._blocks[index]
        return super().lookup_object(shard)[rows]

    def _split(self, item: Any) -> Iterator[dcp.WriteItem]:
        data = item.tensor_data
        if item.type == WriteItemType.BYTE_IO or data.chunk.sizes.numel() <= _BLOCK_VALUES:
            yield item
            return
        (first, *other_offsets), (rows, *other_sizes) = data.chunk.offsets, data.chunk.sizes
        step = -(-rows // min(_MOST_BLOCKS, -(-data.chunk.sizes.numel() // _BLOCK_VALUES)))
        for start in range(0, rows, step):
            offsets = torch.Size([first + start, *other_offsets])
            sizes = torch.Size([min(step, rows - start), *other_sizes])
            index = MetadataIndex(item.index.fqn, offsets)
            self._blocks[index] = item.index, slice(start, start + step)
            block = dataclasses.replace(data, chunk=dcp.ChunkStorageMetadata(offsets, sizes))
            yield dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=block)


def _finished(directory: Path) -> dict[int, Path]:
    """A checkpoint's .metadata appears, by a rename, only after all ranks have written."""
    folders = [file.parent for file in directory.glob("step-*/.metadata")]
    return {int(path.name[5:]): path for path in folders if path.name[5:].isdecimal()}


def _run(function: Any, state: dict[str, Any], folder: Path, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        function(state, checkpoint_id=folder, **options)


def save_checkpoint(
    directory: str | os.PathLike[str],
    step: int,
    model: nn.Module,
    optimizer: Optimizer | None = None,
) -> Path:
    """Writes `directory/step-<step>` and returns that path. Every rank must call it.

    It never overwrites a finished checkpoint, so a rank that dies meanwhile cannot damage one.
    """
    check_int64("save_checkpoint", "step", step)
    if step < 0:
        raise ValueError(f"save_checkpoint: step is {step}, but must be at least 0.")
    folder = Path(directory) / f"step-{step}"
    if step in _finished(Path(directory)):
        raise FileExistsError(f"save_checkpoint: {folder} already holds a checkpoint.")
    state: dict[str, Any] = {"model": get_model_state_dict(model)}
    if optimizer is not None:
        state["optimizer"] = optimizer.state_dict()
    _run(dcp.save, state, folder, planner=_BlockPlanner())
    return folder


def _room_for(saved: Any, name: str, parameter: Any) -> Any:
    if not isinstance(saved, dcp.TensorStorageMetadata):
        return None
    axes, dtype = len(saved.size), saved.properties.dtype
    if name == "step":
        return torch.empty(saved.size, dtype=dtype, device="cpu")
    if is_dtensor(parameter) and saved.size == parameter.shape[:axes]:
        return empty_like_shards(parameter, axes, dtype)
    return torch.empty(saved.size, dtype=dtype, device=parameter.device)


def _room_for_state(optimizer: Optimizer, metadata: Any) -> dict[str, dict[str, Any]]:
    """Parameters that never had a gradient have no state, so the checkpoint says what there is."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[str, dict[str, Any]] = {}
    for key, path in metadata.planner_data.items():
        if path[:2] == _STATE_PATH:
            number, name = path[2:]
            if int(number) >= len(parameters):
                raise ValueError("load_checkpoint: the saved optimizer has more parameters.")
            room = _room_for(metadata.state_dict_metadata[key], name, parameters[int(number)])
            state.setdefault(number, {})[name] = room
    return state


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int | None = None,
) -> int | None:
    """Restores `step`, by default the last finished one, on any number of ranks.

    Returns that step, or None if there is no checkpoint yet. Every rank must call it. It also works
    in a plain process, with tlo.nn's tables in place of the sharded ones.
    """
    finished = _finished(Path(directory))
    latest = max(finished, default=None)
    if dist.is_initialized():
        seen: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(seen, latest)
        if len(set(seen)) > 1:
            raise RuntimeError(
                f"load_checkpoint: the ranks see different last steps in {directory}: {seen}. "
                "It must be on a file system that they share."
            )
    if step is not None and step not in finished:
        raise FileNotFoundError(f"load_checkpoint: {directory} has no finished step {step}.")
    step = latest if step is None else step
    if step is None:
        return None

    state: dict[str, Any] = {"model": get_model_state_dict(model)}
    if optimizer is not None:
        metadata = dcp.FileSystemReader(finished[step]).read_metadata()
        state["optimizer"] = optimizer.state_dict() | {
            "state": _room_for_state(optimizer, metadata)
        }
    _run(dcp.load, state, finished[step])
    set_model_state_dict(model, state["model"])
    if optimizer is not None:
        by_number = {int(key): value for key, value in state["optimizer"]["state"].items()}
        optimizer.load_state_dict(state["optimizer"] | {"state": by_number})
    return step
