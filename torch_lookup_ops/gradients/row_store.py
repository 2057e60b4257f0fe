"""The contents of a RowGrad: a sum of row-sparse terms, or a dense tensor once it needs one."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._compat import coo_entries, has_views
from ..backends import backend_on
from ..backends.matrices import as_matrix, from_summable, summable_dtype
from ..backends.types import Bags, RowSums, accumulator_of

_FEW_TERMS = 8


def _size(term: RowSums) -> int:
    return term.values.numel() + 4 * term.sources.numel()


def _weights(term: RowSums) -> Tensor:
    return term.values.new_ones(term.sources.shape) if term.weights is None else term.weights


class RowStore:
    """Terms own their memory and are never changed in place, so copies of a store share them.

    Their values are in the accumulator dtype, so a half-precision gradient is rounded only when
    it is read.
    """

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        # Of the dense gradient, if not contiguous. Fused optimizers assume the parameter's.
        self.strides = strides
        self.terms: list[RowSums] = []
        self.dense: Tensor | None = None
        # Whether a dense gradient was added, which makes every row count as looked up.
        self.covers_all_rows = False
        self._backend = backend_on(device)

    @classmethod
    def of_sparse(cls, gradient: Tensor) -> "RowStore":
        """From a COO tensor with one sparse axis, which need not be coalesced."""
        store = cls(gradient.shape, gradient.dtype, gradient.device)
        rows, values = coo_entries(gradient)
        store.add_transposed(values, None, Bags(rows.unsqueeze(1)))
        return store

    @classmethod
    def of_dense(cls, gradient: Tensor) -> "RowStore":
        """Shares the tensor's memory. Its non-zero rows count as looked up."""
        store = cls(gradient.shape, gradient.dtype, gradient.device, gradient.stride())
        store.dense = gradient.detach()
        return store

    def copy(self) -> "RowStore":
        twin = copy.copy(self)
        twin.terms = list(self.terms)
        if self.dense is not None:
            twin.dense = self.dense.clone()
            twin.strides = twin.dense.stride()
        return twin

    def converted(self, dtype: torch.dtype, device: torch.device) -> "RowStore":
        twin = RowStore(self.shape, dtype, device, self.strides)
        rows, values = self.compact()
        if dtype != self.dtype and dtype.itemsize <= self.dtype.itemsize:
            values = values.to(dtype)  # A narrowing cast rounds, and may overflow.
        twin.set_rows(rows.to(device), values.to(device))
        return twin

    def add_transposed(self, vectors: Tensor, weights: Tensor | None, bags: Bags) -> None:
        """Adds the gradient of a bag_sum, copying all that the caller might change later."""
        summed_in = accumulator_of(self.dtype)
        matrix = as_matrix(vectors.detach(), len(bags.shape))
        if accumulator_of(matrix.dtype) != summed_in:
            matrix = matrix.to(summed_in)
        weights = None if weights is None else weights.detach()
        term = self._backend.group(matrix, weights, bags, self.shape[0])
        if term.rows.shape[0] <= matrix.shape[0]:
            self.add_terms([self._compacted(term)])
        else:
            owned = matrix.to(summed_in, copy=True, memory_format=torch.contiguous_format)
            self.add_terms([term._replace(values=owned)])

    def add_terms(self, terms: Sequence[RowSums]) -> None:
        self.terms = [*self.terms, *terms]
        # Merging whenever the size has doubled bounds memory, at a constant cost per term.
        if len(self.terms) > _FEW_TERMS and sum(map(_size, self.terms[1:])) >= _size(self.terms[0]):
            self.terms = [self._compacted(self._merged())]

    def add_to(self, dense: Tensor) -> Tensor:
        rows, values = self.compact()
        return dense.index_add_(0, rows, values.to(dense.dtype))

    def scale(self, factor: float) -> None:
        if factor != 1:
            self.terms = [term._replace(weights=_weights(term) * factor) for term in self.terms]

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> None:
        """Applies an elementwise function that keeps zero. It may change its argument."""
        term = self.padded_sums()
        self.set_rows(term.rows, function(self._values_of(term)), term.padded)

    def set_rows(self, rows: Tensor, values: Tensor, padded: bool = False) -> None:
        matrix = as_matrix(values).to(accumulator_of(self.dtype))
        self.terms = [RowSums.of_rows(rows, matrix, padded)]

    def zero(self) -> None:
        self.terms, self.covers_all_rows = [], False
        if self.dense is not None and has_views(self.dense):
            self.dense.zero_()
        else:
            self.dense = None

    def row_sums(self) -> RowSums:
        """All rows that count as looked up, as one term."""
        return self.padded_sums().trimmed()

    def padded_sums(self) -> RowSums:
        """row_sums for this device's backend alone, which saves waiting for a GPU."""
        if self.dense is None:
            return self._merged()
        matrix = as_matrix(self.dense)
        rows = matrix.any(1).bool().nonzero().squeeze(1)
        return RowSums.of_rows(rows, matrix)._replace(sources=rows)

    def compact(self) -> tuple[Tensor, Tensor]:
        """The rows' numbers, and a new tensor of their values in at least single precision."""
        term = self.row_sums()
        return term.rows, self._values_of(term)

    def norm(self) -> Tensor:
        return self._backend.sums_norm(self._merged())

    def to_sparse(self) -> Tensor:
        rows, values = self.compact()
        return torch.sparse_coo_tensor(
            rows.unsqueeze(0).clone(),
            values.to(self.dtype),
            self.shape,
            is_coalesced=True,
            check_invariants=False,
        )

    def read_dense(self) -> Tensor:
        """The dense gradient, which the caller must not change."""
        if self.dense is not None:
            return self.dense
        dense = self._backend.sums_dense(self._merged(), self.shape[0], summable_dtype(self.dtype))
        dense = from_summable(dense, self.shape, self.dtype)
        if self.strides is None or tuple(self.strides) == dense.stride():
            return dense
        return dense.new_empty_strided(self.shape, self.strides).copy_(dense)

    def become_dense(self) -> Tensor:
        """The dense gradient, which is this store's contents from now on."""
        if self.dense is None:
            with torch.inference_mode(False):  # It outlives the caller's mode.
                self.dense, self.terms = self.read_dense(), []
        return self.dense

    def _values_of(self, term: RowSums) -> Tensor:
        precise = accumulator_of(self.dtype)
        dtype = precise.to_complex() if self.dtype.is_complex else precise
        shape = (term.rows.shape[0], *self.shape[1:])
        return from_summable(self._backend.sums_compact(term), shape, dtype)

    def _compacted(self, term: RowSums) -> RowSums:
        return RowSums.of_rows(term.rows, self._backend.sums_compact(term), term.padded)

    def _merged(self) -> RowSums:
        if not self.terms:
            width = math.prod(self.shape[1:]) * (2 if self.dtype.is_complex else 1)
            values = torch.empty((0, width), dtype=accumulator_of(self.dtype), device=self.device)
            return RowSums.of_rows(values.new_empty(0, dtype=torch.int64), values)
        if len(self.terms) > 1:
            self.terms = [self._regrouped(self.terms)]
        return self.terms[0]

    def _regrouped(self, terms: Sequence[RowSums]) -> RowSums:
        rows, sources, first = [], [], 0
        for term in terms:
            if term.rows.shape == term.sources.shape and not term.padded:
                rows.append(term.rows)
            else:
                counts, entries = term.starts.diff(), term.sources.shape[0]
                rows.append(term.rows.repeat_interleave(counts, output_size=entries))
            sources.append(term.sources + first)
            first += term.values.shape[0]
        weighted = any(term.weights is not None for term in terms)
        weights = torch.cat([_weights(term) for term in terms]) if weighted else None
        values = self._backend.empty_table(
            (first, terms[0].values.shape[1]), terms[0].values.dtype, self.device
        )
        torch.cat([term.values for term in terms], out=values)
        entries_by_row = Bags(torch.cat(rows).unsqueeze(1), out_of_range="zero")
        merged = self._backend.group(values, weights, entries_by_row, self.shape[0])
        return merged._replace(
            sources=self._backend.lookup(torch.cat(sources), merged.sources, 0, "zero")
        )
