"""Embedding modules for serving, whose table is a QuantizedTable."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ..checks import check_choice, check_int64
from ..indexing import POLICIES, padding_id
from ..ops.bag import REDUCTIONS, embedding_bag
from ..ops.lookup import embedding_lookup
from ..quantized.quantize import quantize
from ..quantized.stored import DTYPES
from ..quantized.table import QuantizedTable
from .collection import EmbeddingBagCollection
from .embedding import Embedding, EmbeddingBag, offsets_for
from .table_holder import TableHolder

_Module = TypeVar("_Module", bound="_QuantizedModule")


def why_not_quantizable(module: torch.nn.Module) -> str | None:
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites the rows that are looked up"
    if module.weight.dtype not in DTYPES:
        return f"its weight is {module.weight.dtype}"
    return None


class _QuantizedModule(TableHolder):
    """The class attributes are the defaults for a module that convert gives this class."""

    row_offset: int = 0
    out_of_range: str = "error"
    max_norm = None
    _OPTIONS: tuple[str, ...] = ("padding_idx", "row_offset", "out_of_range")
    _FLOAT_FORWARDS: tuple[Any, ...]

    def __init__(
        self,
        table: QuantizedTable,
        padding_idx: int | None = None,
        *,
        row_offset: int = 0,
        out_of_range: str = "error",
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(table, QuantizedTable):
            raise TypeError(
                f"{name}: table is a {type(table).__name__}, but must be a QuantizedTable. "
                "Make one with quantize(), or use from_float()."
            )
        check_int64(name, "row_offset", row_offset)
        check_choice(name, "out_of_range", out_of_range, POLICIES)
        padding_id(name, padding_idx, len(table), row_offset, out_of_range)
        self.padding_idx, self.row_offset, self.out_of_range = padding_idx, row_offset, out_of_range
        self._hold(table)

    @classmethod
    def from_float(
        cls: type[_Module], module: torch.nn.Module, bits: int = 8, group_size: int | None = None
    ) -> _Module:
        """A quantized copy of a float embedding module, with the same options."""
        if getattr(module.forward, "__func__", None) not in cls._FLOAT_FORWARDS:
            raise TypeError(
                f"{cls.__name__}: it would not compute what the {type(module).__name__}'s forward "
                "does. Use quantize() on the weight, and build the module from that."
            )
        if reason := why_not_quantizable(module):
            raise ValueError(f"{cls.__name__}: the module cannot be quantized: {reason}.")
        options = {name: getattr(module, name) for name in cls._OPTIONS if hasattr(module, name)}
        weight: Any = module.weight
        return cls(quantize(weight, bits, group_size), **options)

    def _hold(self, table: QuantizedTable) -> None:
        super()._hold(table)
        self.num_embeddings, self.embedding_dim = len(table), table.coding.width

    def extra_repr(self) -> str:
        table = self.weight
        parts = [*map(str, table.shape), f"bits={table.bits}"]
        options = {name: getattr(self, name) for name in self._OPTIONS}
        for name, value in ({"group_size": table.group_size} | options).items():
            if value not in (None, 0, "error") or (name == "padding_idx" and value == 0):
                parts.append(f"{name}={value!r}")
        return ", ".join(parts)


class QuantizedEmbedding(_QuantizedModule):
    """Looks ids up in a QuantizedTable. The options are those of Embedding."""

    _FLOAT_FORWARDS = (torch.nn.Embedding.forward, Embedding.forward)

    def forward(self, input: Tensor) -> Tensor:
        return embedding_lookup(
            self.weight, input, row_offset=self.row_offset, out_of_range=self.out_of_range
        )


class QuantizedEmbeddingBag(_QuantizedModule):
    """Pools bags of a QuantizedTable's rows. The options are those of EmbeddingBag."""

    _OPTIONS = ("mode", "include_last_offset", *_QuantizedModule._OPTIONS)
    _FLOAT_FORWARDS = (torch.nn.EmbeddingBag.forward, EmbeddingBag.forward)

    def __init__(
        self,
        table: QuantizedTable,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        row_offset: int = 0,
        out_of_range: str = "error",
    ) -> None:
        check_choice("QuantizedEmbeddingBag", "mode", mode, REDUCTIONS)
        super().__init__(table, padding_idx, row_offset=row_offset, out_of_range=out_of_range)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return embedding_bag(
            self.weight,
            input,
            offsets_for("QuantizedEmbeddingBag", input, offsets),
            reduce=self.mode,
            weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            row_offset=self.row_offset,
            out_of_range=self.out_of_range,
            padding_idx=self.padding_idx,
        )


class QuantizedEmbeddingBagCollection(TableHolder, EmbeddingBagCollection):  # type: ignore[misc]
    """What convert makes of an EmbeddingBagCollection that it quantizes."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.weight.bits}"
