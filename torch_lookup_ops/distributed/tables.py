"""Embedding modules whose rows are split over the ranks of a device mesh."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard

from .._compat import hide_from_fsdp, is_exporting, never_compiled, same_raggedness
from ..backends.types import RowSums
from ..checks import check_choice, check_floats, check_int64
from ..indexing import PADDING, POLICIES, padding_id, resolve
from ..nn.embedding import empty_table, offsets_for
from ..ops.bag import REDUCTIONS, embedding_bag
from ..ops.lookup import embedding_lookup
from ..shards import from_local, is_dtensor, local_part
from .channel import channel_of
from .entries import Spread, grouped, places_in
from .exchange import fetch_rows, held_rows

# Rows are drawn in blocks of about this many values, each from a seed of its own.
_BLOCK_VALUES = 2**18


def _default_mesh(name: str, device: Any) -> DeviceMesh:
    if not dist.is_initialized():
        raise RuntimeError(f"{name}: call torch.distributed.init_process_group first.")
    device_type = "cpu" if device is None else torch.device(device).type
    if device is None or device_type == "meta":
        device_type = "cuda" if "nccl" in dist.get_backend() else "cpu"
    return init_device_mesh(device_type, (dist.get_world_size(),))


def _seat_of(tensor: Any) -> tuple[Any, ...]:
    """A pickled DTensor remembers where in its mesh the process that saved it was."""
    return tensor.device_mesh.shape, tuple(tensor.device_mesh.get_coordinate() or ())


class ShardedTable(nn.Module):
    """What the two modules share: the shard, and fetching the rows that ids name."""

    instances: ClassVar["weakref.WeakSet[ShardedTable]"] = weakref.WeakSet()
    weight: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        ShardedTable.instances.add(self)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mesh: DeviceMesh | None = None,
        padding_idx: int | None = None,
        row_offset: int = 0,
        out_of_range: str = "error",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        for argument, size in (
            ("num_embeddings", num_embeddings),
            ("embedding_dim", embedding_dim),
        ):
            check_int64(name, argument, size)
            if not 1 <= size < 2**61:
                raise ValueError(f"{name}: {argument} is {size}, but must be from 1 to 2**61.")
        check_int64(name, "row_offset", row_offset)
        check_choice(name, "out_of_range", out_of_range, POLICIES)
        check_floats(name, "dtype", torch.empty(0, dtype=dtype))
        padding_id(name, padding_idx, num_embeddings, row_offset, out_of_range)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        self.padding_idx, self.row_offset, self.out_of_range = padding_idx, row_offset, out_of_range

        if device is None and torch.get_default_device().type == "meta":
            device = "meta"
        mesh = _default_mesh(name, device) if mesh is None else mesh
        if mesh.ndim != 1:
            raise ValueError(f"{name}: mesh has {mesh.ndim} dimensions, but needs one.")
        if mesh.get_coordinate() is None or mesh.mesh.tolist() != sorted(mesh.mesh.tolist()):
            raise ValueError(f"{name}: mesh must hold this rank, and list ranks in rising order.")
        self.local_rows = held_rows(self.num_embeddings, mesh)
        self._number = next(channel_of(mesh).table_numbers)
        shard = empty_table(len(self.local_rows), embedding_dim, device or mesh.device_type, dtype)
        self.weight = nn.Parameter(
            from_local(shard, mesh, [Shard(0)], (self.num_embeddings, self.embedding_dim))
        )
        if mesh.size() == dist.get_world_size():
            hide_from_fsdp(self)
        self.reset_parameters()
        ShardedTable.instances.add(self)

    @torch.no_grad()
    def reset_parameters(self, draw: Callable[..., Any] = nn.init.normal_) -> None:
        """Ranks that share a seed build one table, whatever their number.

        Args:
            draw: Fills a block of rows when called as `draw(block, generator=generator)`.
        """
        shard, held = local_part(self.weight), self.local_rows
        if shard.is_meta:
            return
        # One draw on each rank keeps the ranks' generators in step for the layers that follow.
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(shard.device)
        step = min(max(1, _BLOCK_VALUES // self.embedding_dim), self.num_embeddings)
        block = shard.new_empty((step, self.embedding_dim))
        for first in range(held.start // step * step, held.stop, step):
            draw(block, generator=generator.manual_seed(seed + first // step))
            start, stop = max(first, held.start), min(first + step, held.stop)
            shard[start - held.start : stop - held.start] = block[start - first : stop - first]
        padding = self._padding()
        if padding is not None and padding - self.row_offset in held:
            shard[padding - self.row_offset - held.start] = 0

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, *problems: Any
    ) -> None:
        """Takes this rank's rows of a whole table, and refuses another rank's shard."""
        key, weight = prefix + "weight", self.weight
        given = state.get(key)
        if is_dtensor(given) and is_dtensor(weight) and _seat_of(given) != _seat_of(weight):
            problems[-1].append(
                f"{key} holds only the rows of another rank, or of another mesh. torch.save stores "
                "one rank's shard; use tlo.distributed.save_checkpoint on all ranks."
            )
            return
        if isinstance(given, Tensor) and not is_dtensor(given) and given.shape == weight.shape:
            mesh, held = self._checked_weight().device_mesh, self.local_rows
            rows = given.detach()[held.start : held.stop]
            if metadata.get("assign_to_params_buffers"):
                rows = rows.clone(memory_format=torch.contiguous_format)
            state = {**state, key: from_local(rows, mesh, [Shard(0)], weight.shape)}
        super()._load_from_state_dict(state, prefix, metadata, strict, *problems)

    def _checked_weight(self) -> Any:
        if not is_dtensor(self.weight) or self.weight.placements != (Shard(0),):
            raise TypeError(f"{type(self).__name__}: weight must be a DTensor sharded on rows.")
        return self.weight

    def _padding(self) -> int | None:
        rule = (self.num_embeddings, self.row_offset, self.out_of_range)
        return padding_id(type(self).__name__, self.padding_idx, *rule)

    def _requests(self, ids: Tensor) -> Tensor:
        """Negative where an id names no row. Padding names none."""
        rule = (self.num_embeddings, self.out_of_range, self.row_offset)
        return 2 * resolve(ids, *rule, self._padding())

    def _fetch(
        self, ids: Tensor, operator: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor, RowSums]:
        """The distinct rows that `ids` name, ids into them, and the entries that name each.

        Padding that was not fetched is one past the last row. Nested ids give flat ids.
        """
        if is_exporting():
            raise RuntimeError(
                f"{type(self).__name__} cannot be exported. Use save_checkpoint, and load that "
                "into a model that has tlo.nn's tables."
            )
        table = self._checked_weight()
        requests: Tensor | Exception
        try:
            # A table of no columns finds a bad call while the other ranks can still be told.
            operator(
                local_part(table).new_empty((self.num_embeddings, 0)),
                ids,
                row_offset=self.row_offset,
                out_of_range=self.out_of_range,
                padding_idx=self.padding_idx,
            )
            wanted = self._requests(ids.values() if ids.is_nested else ids)
            groups = grouped(wanted, 2 * self.num_embeddings)
            requests = groups.rows
        except Exception as error:
            requests = error
        rows = fetch_rows(table, self._number, requests)
        places = places_in(groups, wanted.shape)
        if self.padding_idx is not None:
            places.masked_fill_(wanted == 2 * PADDING, rows.shape[0])
        return rows, places, groups

    def extra_repr(self) -> str:
        defaults = {"padding_idx": None, "row_offset": 0, "out_of_range": "error"}
        options = [f"{k}={getattr(self, k)!r}" for k in defaults if getattr(self, k) != defaults[k]]
        sizes = f"{self.num_embeddings}, {self.embedding_dim}, local_rows={self.local_rows}"
        return ", ".join([sizes, *options])


class ShardedEmbedding(ShardedTable):
    """An embedding table whose rows are split over `mesh`, by default all ranks.

    Every rank calls it with its own ids, any number of them, and gets their full rows. `weight` is
    a DTensor sharded on rows, of which this rank holds `local_rows`. Its gradient is row-sparse and
    averaged over the ranks. The other arguments are those of tlo.nn.Embedding.
    """

    def _requests(self, ids: Tensor) -> Tensor:
        """Padding is looked up like any id, but its request is odd, so it gets no gradient."""
        requests = super()._requests(ids)
        if self.padding_idx is None:
            return requests
        rows = resolve(ids, self.num_embeddings, self.out_of_range, self.row_offset)
        return torch.where(requests == 2 * PADDING, 2 * rows + 1, requests)

    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        result = Spread.apply(*self._fetch(input, embedding_lookup))
        return same_raggedness(input, result) if input.is_nested else result


class ShardedEmbeddingBag(ShardedTable):
    """ShardedEmbedding for bags. `mode` and `include_last_offset` are as in tlo.nn.EmbeddingBag."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mesh: DeviceMesh | None = None,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        row_offset: int = 0,
        out_of_range: str = "error",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("ShardedEmbeddingBag", "mode", mode, REDUCTIONS)
        super().__init__(
            num_embeddings,
            embedding_dim,
            mesh=mesh,
            padding_idx=padding_idx,
            row_offset=row_offset,
            out_of_range=out_of_range,
            device=device,
            dtype=dtype,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @never_compiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        def pool(table: Tensor, ids: Tensor, **options: Any) -> Tensor:
            return embedding_bag(
                table,
                ids,
                offsets_for("ShardedEmbeddingBag", ids, offsets),
                reduce=self.mode,
                weights=per_sample_weights,
                include_last_offset=self.include_last_offset,
                **options,
            )

        rows, places, _ = self._fetch(input, pool)
        places = same_raggedness(input, places) if input.is_nested else places
        padding = None if self.padding_idx is None else rows.shape[0]
        return pool(rows, places, out_of_range="zero", padding_idx=padding, grad_layout="rows")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
