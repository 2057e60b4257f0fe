"""Numbered checkpoints of a model and its optimizer, in torch.distributed.checkpoint's format.

They need little memory beyond the shards and their state. torch's get_state_dict learns the shape
of an optimizer's state by taking a step with dense gradients, and its reader holds a whole saved
shard at a time, which is the whole table if one rank saved it.
"""

import os
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer

from ..checks import check_int64, check_shape
from ..shards import empty_like_shards, is_dtensor
from .blocks import BlockPlanner

# What DDP, torch.compile and activation checkpointing put into a parameter's name.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def _finished(directory: Path) -> dict[int, Path]:
    """A checkpoint's .metadata appears, by a rename, only after all ranks have written."""
    folders = [file.parent for file in directory.glob("step-*/.metadata")]
    return {int(path.name[5:]): path for path in folders if path.name[5:].isdecimal()}


def _check_agreed(op: str, names: list[Any], **facts: Any) -> None:
    """Ranks that went separate ways from here would hang, or write a checkpoint with holes."""
    if dist.is_initialized():
        seen: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(seen, facts | {"hash of names": zlib.crc32(repr(names).encode())})
        for rank, theirs in enumerate(seen):
            if theirs != seen[0]:
                raise RuntimeError(
                    f"{op}: rank 0 has {seen[0]}, but rank {rank} has {theirs}. All ranks must "
                    "pass the same step, parameters of the same names, and a directory they share."
                )


def _trained_names(model: nn.Module, optimizer: Optimizer | None) -> list[list[str]]:
    """The names of each group's parameters. An optimizer's state knows them by position alone."""
    names = {
        id(parameter): ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        for name, parameter in model.named_parameters()
    }
    groups = [] if optimizer is None else optimizer.param_groups
    return [[names.get(id(p), "?") for p in group["params"]] for group in groups]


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
    finished = _finished(Path(directory))
    weights, trained = get_model_state_dict(model), _trained_names(model, optimizer)
    _check_agreed("save_checkpoint", [sorted(weights), trained], step=step, exists=step in finished)
    check_int64("save_checkpoint", "step", step)
    if step < 0:
        raise ValueError(f"save_checkpoint: step is {step}, but must be at least 0.")
    folder = Path(directory) / f"step-{step}"
    if step in finished:
        raise FileExistsError(f"save_checkpoint: {folder} already holds a checkpoint.")
    state: dict[str, Any] = {"model": weights}
    if optimizer is not None:
        state |= {"optimizer": optimizer.state_dict(), "trained": trained}
        state["optimizer_class"] = type(optimizer).__name__
    _run(dcp.save, state, folder, planner=BlockPlanner())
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
        if path[:2] == ("optimizer", "state"):
            number, name = path[2:]
            room = _room_for(metadata.state_dict_metadata[key], name, parameters[int(number)])
            state.setdefault(number, {})[name] = room
    return state


def _room_for_groups(optimizer: Optimizer, metadata: Any) -> list[dict[str, Any]]:
    """The checkpoint says what there is here too: a scheduler adds settings, such as initial_lr."""
    groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
    for key, path in metadata.planner_data.items():
        if path[:2] == ("optimizer", "param_groups"):
            number, name = path[2:]
            own = optimizer.param_groups[number].get(name)
            like = own if isinstance(own, torch.Tensor) else torch.empty(0, device="cpu")
            groups[number][name] = _room_for(metadata.state_dict_metadata[key], name, like)
    return groups


def _check_model(weights: dict[str, Any], metadata: Any) -> None:
    saved = {path[1] for path in metadata.planner_data.values() if path[0] == "model"}
    if saved != weights.keys():
        raise ValueError(
            f"load_checkpoint: only the checkpoint has {sorted(saved - weights.keys())}, and only "
            f"the model has {sorted(weights.keys() - saved)}."
        )
    for name, weight in weights.items():
        if isinstance(weight, torch.Tensor):
            shape = metadata.state_dict_metadata[f"model.{name}"].size
            check_shape("load_checkpoint", f"the model's {name}", weight, shape)


def _check_optimizer(kind: str, names: list[list[str]], metadata: Any, folder: Path) -> None:
    if "trained" not in metadata.state_dict_metadata:
        raise ValueError(f"load_checkpoint: {folder} was saved without an optimizer.")
    saved = dict.fromkeys(["optimizer_class", "trained"])
    _run(dcp.load, saved, folder)
    if saved["optimizer_class"] != kind:
        raise ValueError(
            f"load_checkpoint: the saved optimizer is {saved['optimizer_class']}, but this one is "
            f"{kind}. Leave the optimizer out to load only the weights."
        )
    if saved["trained"] != names:
        raise ValueError(
            f"load_checkpoint: the saved optimizer's groups hold {saved['trained']}, but this "
            f"one's hold {names}."
        )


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
    weights, trained = get_model_state_dict(model), _trained_names(model, optimizer)
    facts = {"step": step, "exists": step in finished, "last finished": latest}
    _check_agreed("load_checkpoint", [sorted(weights), trained], **facts)
    if step is not None and step not in finished:
        raise FileNotFoundError(f"load_checkpoint: {directory} has no finished step {step}.")
    step = latest if step is None else step
    if step is None:
        return None

    state: dict[str, Any] = {"model": weights}
    metadata = dcp.FileSystemReader(finished[step]).read_metadata()
    _check_model(weights, metadata)
    if optimizer is not None:
        _check_optimizer(type(optimizer).__name__, trained, metadata, finished[step])
        state["optimizer"] = {
            "state": _room_for_state(optimizer, metadata),
            "param_groups": _room_for_groups(optimizer, metadata),
        }
    _run(dcp.load, state, finished[step])
    set_model_state_dict(model, state["model"])
    if optimizer is not None:
        by_number = {int(key): value for key, value in state["optimizer"]["state"].items()}
        optimizer.load_state_dict(state["optimizer"] | {"state": by_number})
    return step
