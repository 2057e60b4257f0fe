"""Drop-in replacements for torch.nn.Embedding and torch.nn.EmbeddingBag."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._compat import is_exporting
from ..backends import backend_for
from ..checks import check_choice, check_int64, check_is_tensor
from ..gradients.layouts import GRAD_LAYOUTS
from ..indexing import POLICIES, padding_id
from ..ops.bag import REDUCTIONS, embedding_bag
from ..ops.lookup import embedding_lookup
from ..ops.renorm import renorm_rows_


def as_integer(value: Any) -> Any:
    """torch's modules take a tensor for an integer, as in `Embedding(ids.max() + 1, width)`."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def empty_table(rows: int, width: int, device: Any, dtype: torch.dtype | None) -> Tensor:
    like = torch.empty(0, device=device, dtype=dtype)
    return backend_for(like).empty_table((rows, width), like.dtype, like.device)


def offsets_for(module: str, input: Tensor, offsets: Tensor | None) -> Tensor | None:
    """The offsets that a bag module passes on. As in torch, nested ids bring their own."""
    if isinstance(input, Tensor):
        if input.is_nested:
            return None
        if offsets is None and input.dim() == 1:
            raise ValueError(f"{module}: input has one axis, so it needs offsets.")
    return offsets


class _TableOptions(torch.nn.Module):
    """What both modules add to torch's. The class attributes are the defaults."""

    row_offset: int = 0
    out_of_range: str = "error"
    _has_row_grads: bool = False

    weight: Tensor
    num_embeddings: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    sparse: bool

    @property
    def grad_layout(self) -> str:
        """Follows `sparse`, which DDP and users' code read and write."""
        return "coo" if self.sparse else "rows" if self._has_row_grads else "dense"

    @grad_layout.setter
    def grad_layout(self, layout: str) -> None:
        check_choice(type(self).__name__, "grad_layout", layout, GRAD_LAYOUTS)
        self.sparse, self._has_row_grads = layout == "coo", layout == "rows"

    def _set_options(
        self,
        padding_idx: int | None,
        row_offset: int = 0,
        out_of_range: str = "error",
        grad_layout: str | None = None,
    ) -> None:
        name = type(self).__name__
        padding_idx, row_offset = as_integer(padding_idx), as_integer(row_offset)
        self.num_embeddings = as_integer(self.num_embeddings)
        check_int64(name, "row_offset", row_offset)
        check_choice(name, "out_of_range", out_of_range, POLICIES)
        if self.sparse and grad_layout not in (None, "coo"):
            raise ValueError(f"{name}: sparse=True means grad_layout='coo', not {grad_layout!r}.")
        self.row_offset, self.out_of_range = row_offset, out_of_range
        padding = padding_id(name, padding_idx, self.num_embeddings, row_offset, out_of_range)
        # A negative id can only be written as counting back.
        self.padding_idx = padding_idx if padding is not None and padding < 0 else padding
        if grad_layout is not None:
            self.grad_layout = grad_layout

    @classmethod
    def _with_options(cls, args: Any, kwargs: dict[str, Any], padding_place: int) -> Any:
        """torch's from_pretrained, given our options too. It must not see an id as padding_idx."""
        names = ("row_offset", "out_of_range", "grad_layout")
        options = {name: kwargs.pop(name) for name in names if name in kwargs}
        padding_idx = kwargs.pop("padding_idx", None)
        if len(args) > padding_place:
            padding_idx, args = (
                args[padding_place],
                (*args[:padding_place], None, *args[padding_place + 1 :]),
            )
        module = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        module._set_options(padding_idx, **options)
        return module

    def _fill_padding_idx_with_zero(self) -> None:
        rows, offset = self.num_embeddings, self.row_offset
        padding = padding_id("padding", self.padding_idx, rows, offset, self.out_of_range)
        if padding is not None and 0 <= padding - offset < rows:
            with torch.no_grad():
                self.weight[padding - offset].zero_()

    def _renorm(self, ids: Tensor, max_norm: float) -> None:
        check_is_tensor(type(self).__name__, input=ids)
        if isinstance(ids, Tensor) and ids.is_nested:
            ids = ids.values()
        # Without no_grad, a compiled graph adds dense zeros to the table's gradient. But
        # torch.export.load cannot read a no_grad block that has no result.
        with contextlib.nullcontext() if is_exporting() else torch.no_grad():
            table = self.weight.detach()
            renorm_rows_(table, ids, max_norm, self.norm_type, self.row_offset, self.out_of_range)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.row_offset:
            text += f", row_offset={self.row_offset}"
        if self.out_of_range != "error":
            text += f", out_of_range={self.out_of_range!r}"
        return text + (", grad_layout='rows'" if self.grad_layout == "rows" else "")


class Embedding(_TableOptions, torch.nn.Embedding):
    """torch.nn.Embedding, with the `row_offset`, `out_of_range` and `grad_layout` of the lookup."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        row_offset: int = 0,
        out_of_range: str = "error",
        grad_layout: str | None = None,
    ) -> None:
        table = (
            empty_table(num_embeddings, embedding_dim, device, dtype)
            if _weight is None
            else _weight
        )
        super().__init__(
            num_embeddings,
            embedding_dim,
            None,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            table,
            _freeze,
        )
        self._set_options(padding_idx, row_offset, out_of_range, grad_layout)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> "Embedding":
        """Takes the arguments of torch's, and this class's three further keywords."""
        return cls._with_options(args, kwargs, padding_place=2)

    def forward(self, input: Tensor) -> Tensor:
        if self.max_norm is not None:
            self._renorm(input, self.max_norm)
        return embedding_lookup(
            self.weight,
            input,
            row_offset=self.row_offset,
            out_of_range=self.out_of_range,
            padding_idx=self.padding_idx,
            grad_layout=self.grad_layout,
            scale_grad_by_freq=self.scale_grad_by_freq,
        )


class EmbeddingBag(_TableOptions, torch.nn.EmbeddingBag):
    """torch.nn.EmbeddingBag, with the `row_offset`, `out_of_range` and `grad_layout` of the bag."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        row_offset: int = 0,
        out_of_range: str = "error",
        grad_layout: str | None = None,
    ) -> None:
        check_choice("EmbeddingBag", "mode", mode, REDUCTIONS)
        table = (
            empty_table(num_embeddings, embedding_dim, device, dtype)
            if _weight is None
            else _weight
        )
        super().__init__(
            num_embeddings,
            embedding_dim,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            mode,
            sparse,
            table,
            include_last_offset,
        )
        self._set_options(padding_idx, row_offset, out_of_range, grad_layout)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> "EmbeddingBag":
        """Takes the arguments of torch's, and this class's three further keywords."""
        return cls._with_options(args, kwargs, padding_place=8)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        offsets = offsets_for("EmbeddingBag", input, offsets)
        if self.max_norm is not None:
            # Pooling no columns finds a bad call before any row is changed.
            self._pool(self.weight.detach()[:, :0], input, offsets, per_sample_weights)
            self._renorm(input, self.max_norm)
        return self._pool(self.weight, input, offsets, per_sample_weights)

    def _pool(self, table: Tensor, ids: Tensor, offsets: Any, weights: Any) -> Tensor:
        return embedding_bag(
            table,
            ids,
            offsets,
            reduce=self.mode,
            weights=weights,
            include_last_offset=self.include_last_offset,
            row_offset=self.row_offset,
            out_of_range=self.out_of_range,
            padding_idx=self.padding_idx,
            grad_layout=self.grad_layout,
            scale_grad_by_freq=self.scale_grad_by_freq,
        )
