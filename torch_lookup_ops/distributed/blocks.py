"""Saves shards in blocks, since torch.distributed.checkpoint reads each saved piece whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType

_BLOCK_VALUES = 2**20
_MOST_BLOCKS = 32  # Per shard: planning takes longer with each.


class BlockPlanner(dcp.DefaultSavePlanner):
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
