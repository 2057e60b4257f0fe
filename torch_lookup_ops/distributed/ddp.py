"""Tells each new DistributedDataParallel to leave alone the tables that do their own exchange."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import hidden_from_dynamo
from ..data_parallel import REPLICAS
from ..shards import is_dtensor
from .channel import channel_of
from .replicas import RowExchange
from .tables import ShardedTable


def _check_covered(name: str, table_ranks: list[int], ddp: DistributedDataParallel) -> None:
    ranks = dist.get_process_group_ranks(ddp.process_group)
    if sorted(ranks) != sorted(table_ranks):
        raise ValueError(
            f"DistributedDataParallel runs on ranks {ranks}, but {name or 'a table'} "
            f"averages its gradient over ranks {table_ranks}. Give both the same ranks."
        )


@hidden_from_dynamo
def _on_submodule(parent: nn.Module, name: str, model: Any) -> None:
    """DDP stores the model just before it broadcasts the parameters and builds its buckets."""
    if not (isinstance(parent, DistributedDataParallel) and name == "module"):
        return
    # The composable replicate() hands DDP a bare list of parameters, with DTensors made local.
    localized = {
        weight
        for table in ShardedTable.instances
        for weight in table.parameters()
        if not is_dtensor(weight)
    }
    if localized and not localized.isdisjoint(model.parameters()):
        raise ValueError(
            "A sharded table's rows would be averaged with those of other shards. Give "
            "replicate() the table in ignored_modules, or DistributedDataParallel no device_mesh."
        )
    tables: set[Any] = set()
    channels = set()
    for path, module in model.named_modules():
        if isinstance(module, ShardedTable):
            _check_covered(path, module.weight.device_mesh.mesh.tolist(), parent)
            tables.add(module.weight)
            channels.add(channel_of(module.weight.device_mesh))
        if isinstance(exchange := REPLICAS.get(module), RowExchange):
            _check_covered(path, dist.get_process_group_ranks(exchange.group()), parent)
            tables.update(exchange.tables(list(module.parameters())))
    if tables and all(p in tables or not p.requires_grad for p in model.parameters()):
        raise ValueError(
            "DistributedDataParallel has nothing to average: all trained parameters are tables "
            "that exchange their own gradients. Use the model without it."
        )
    for channel in channels:
        channel.ddps.add(parent)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in tables:
            # DDP's reducer puts a dot before the name of a parameter of the root module.
            parent.parameters_to_ignore.update((path, f".{path}"))


nn.modules.module.register_module_module_registration_hook(_on_submodule)
