"""Embedding modules for serving, whose table is a QuantizedTable."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..checks import check_choice, check_int64, check_shape
from ..indexing import POLICIES, padding_id
from ..ops.bag import REDUCTIONS, embedding_bag
from ..ops.lookup import embedding_lookup
from ..quantized.quantize import quantize
from ..quantized.stored import DTYPES, KEYS, write_header
from ..quantized.table import QuantizedTable, empty_packed
from .embedding import offsets_for

_Module = TypeVar("_Module", bound="_QuantizedModule")


def why_not_quantizable(module: torch.nn.Module) -> str | None:
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites the rows that are looked up"
    if module.weight.dtype not in DTYPES:
        return f"its weight is {module.weight.dtype}"
    return None


class _QuantizedModule(torch.nn.Module):
    """Holds the table as the buffer `packed`. Its state_dict is the table's stored form."""

    row_offset: int = 0
    out_of_range: str = "error"
    max_norm = None
    _OPTIONS: tuple[str, ...] = ("padding_idx", "row_offset", "out_of_range")

    packed: Tensor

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
        if reason := why_not_quantizable(module):
            raise ValueError(f"{cls.__name__}: the module cannot be quantized: {reason}.")
        options = {name: getattr(module, name) for name in cls._OPTIONS if hasattr(module, name)}
        weight: Any = module.weight
        return cls(quantize(weight, bits, group_size), **options)

    def _hold(self, table: QuantizedTable) -> None:
        self.register_buffer("packed", table.packed)
        self._shape, self._coding = table.shape, table.coding
        self.num_embeddings, self.embedding_dim = len(table), table.coding.width

    @property
    def weight(self) -> QuantizedTable:
        return QuantizedTable(self._buffers["packed"], self._shape, self._coding)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedTable):
            self._hold(value)
        else:
            raise TypeError(f"{type(self).__name__}: weight must be a QuantizedTable.")

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Casts such as half() change the dtype of the results."""
        dtype = fn(torch.empty(0, dtype=self._coding.dtype, device=self.packed.device)).dtype
        coding = self.weight.to(dtype).coding
        # Module.type() casts integer tensors too.
        super()._apply(lambda t: t if fn(t[:0]).dtype != t.dtype else fn(t), *args, **kwargs)
        self._coding = coding
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "header"] = write_header(self._shape, self._coding)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, *problems: Any
    ) -> None:
        """Takes on the stored bits and groups, and with assign=True the stored dtype too."""
        if any(prefix + key in state for key in KEYS):
            try:
                stored = QuantizedTable.from_state_dict(state, prefix)
                self._prepare_for(stored, metadata.get("assign_to_params_buffers", False))
            except ValueError as error:
                problems[-1].append(f"While loading {prefix}packed: {error}")
                return
            state = {key: value for key, value in state.items() if key != prefix + "header"}
        super()._load_from_state_dict(state, prefix, metadata, strict, *problems)

    def _prepare_for(self, stored: QuantizedTable, assign: bool) -> None:
        check_shape(type(self).__name__, "the stored table", cast(Tensor, stored), self._shape)
        # Whoever shares the present rows would misread them in another coding.
        if stored.to(self._coding.dtype).coding != self._coding:
            device = self.packed.device
            self.packed = (
                stored.packed if assign else empty_packed(len(stored), stored.coding, device)
            )
        self._coding = (stored if assign else stored.to(self._coding.dtype)).coding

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

    def forward(self, input: Tensor) -> Tensor:
        return embedding_lookup(
            self.weight, input, row_offset=self.row_offset, out_of_range=self.out_of_range
        )


class QuantizedEmbeddingBag(_QuantizedModule):
    """Pools bags of a QuantizedTable's rows. The options are those of EmbeddingBag."""

    _OPTIONS = ("mode", "include_last_offset", *_QuantizedModule._OPTIONS)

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
