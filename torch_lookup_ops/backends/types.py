"""The plain data that passes between operators and backends, and what a backend provides."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .coding import Coding


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    """The real dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


class Bags(NamedTuple):
    """Ids cut into bags: along their last axis, or at `starts`, which ends with their number."""

    ids: Tensor
    starts: Tensor | None = None
    row_offset: int = 0
    out_of_range: str = "error"
    padding: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ids.shape[:-1]) if self.starts is None else (self.starts.shape[0] - 1,)

    @property
    def total(self) -> int:
        return math.prod(self.shape)


class RowSums(NamedTuple):
    """A table's gradient, as bags over the transposed index.

    Row `rows[g]` is the sum of `weights[e] * values[sources[e]]` for `e` from `starts[g]` up to
    `starts[g + 1]`. `rows` is strictly increasing, and `values` is a real matrix.

    A GPU backend would have to wait for its device to learn how many rows there are. It returns
    `padded` sums instead, which end with spare groups: their row is -1, and their entries count
    for nothing. That backend's own primitives take such sums; other code calls `trimmed` first.
    """

    rows: Tensor
    starts: Tensor
    sources: Tensor
    weights: Tensor | None
    values: Tensor
    padded: bool = False

    @classmethod
    def of_rows(cls, rows: Tensor, values: Tensor, padded: bool = False) -> "RowSums":
        """The gradient whose row `rows[g]` is `values[g]`."""
        starts = torch.arange(rows.shape[0] + 1, device=rows.device)
        return cls(rows, starts, starts[:-1], None, values, padded)

    def trimmed(self) -> "RowSums":
        """Without spare groups. For padded sums, this waits for the device."""
        if not self.padded:
            return self
        count = (self.rows >= 0).sum(0, keepdim=True)
        groups, entries = torch.cat([count, self.starts[count]]).tolist()
        weights = None if self.weights is None else self.weights[:entries]
        starts, sources = self.starts[: groups + 1], self.sources[:entries]
        return RowSums(self.rows[:groups], starts, sources, weights, self.values)


class Factor(NamedTuple):
    """The rows of a matrix that `ids`, of any shape and strides, name in row-major order."""

    table: Tensor
    ids: Tensor
    row_offset: int = 0
    out_of_range: str = "error"
    coding: Coding | None = None  # If given, `table` holds packed rows, which are read as float32.


class Labels(NamedTuple):
    """For logits [*positions, classes], the `indices` [*positions, k] of the classes to score."""

    indices: Tensor
    temperature: float
    ignore_index: int


class Rule(enum.IntEnum):
    SGD = 0
    ADAGRAD = 1
    ROWWISE_ADAGRAD = 2
    ADAMW = 3


class Update(NamedTuple):
    """One optimizer step. With gradient g (negated to `maximize`), weights w and state m, v:

    SGD      g += weight_decay * w;  m = beta1 * m + gain * g;  w -= lr * m
    Adagrad  g += weight_decay * w;  v += g^2 (row-wise: its mean);  w -= lr * g / (sqrt(v) + eps)
    AdamW    m = beta1 * m + gain * g;  v = beta2 * v + (1 - beta2) * g^2
             w = (1 - weight_decay) * w - lr * m / (sqrt(v) * correction + eps)

    SGD without state uses g for m. AdamW with a third state keeps the largest v there, and uses it.
    `seed` drives the stochastic rounding of half-precision weights.
    """

    rule: Rule
    lr: float
    weight_decay: float
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    gain: float = 0.0
    correction: float = 1.0
    maximize: bool = False
    nesterov: bool = False
    seed: int = 0


class Engine(NamedTuple):
    """Computes one step of an einsum from its operands. Printed plans show the name."""

    name: str
    run: Callable[..., Tensor]


class Backend(Protocol):
    """The primitives that all operators are built from.

    Operators have checked shapes, dtypes and options. A backend checks data: it raises a bare
    IndexError for a refused index or ValueError for bad `starts`, and the operator explains it.
    Results are contiguous. In the bag primitives, tables and values are matrices of FLOAT_DTYPES.
    """

    def lookup(self, table: Tensor, ids: Tensor, row_offset: int, out_of_range: str) -> Tensor: ...

    def lookup_into(
        self, table: Tensor, ids: Tensor, row_offset: int, out_of_range: str, out: Tensor
    ) -> bool:
        """Writes straight into `out`, or returns False having written nothing."""

    def lookup_transpose(self, values: Tensor, bags: Bags, rows: int) -> Tensor:
        """A table of `rows` rows, each the sum of the `values` of its id. Bags hold one id each."""

    def take(
        self, x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str
    ) -> Tensor: ...

    def take_into(
        self, x: Tensor, indices: Tensor, axis: int, broadcast: bool, out_of_range: str, out: Tensor
    ) -> bool: ...

    def take_transpose(
        self,
        values: Tensor,
        indices: Tensor,
        shape: Sequence[int],
        axis: int,
        broadcast: bool,
        out_of_range: str,
    ) -> Tensor: ...

    def bag_sum(self, table: Tensor, weights: Tensor | None, mean: bool, bags: Bags) -> Tensor: ...

    def bag_max(
        self, table: Tensor, weights: Tensor | None, with_winners: bool, bags: Bags
    ) -> tuple[Tensor, Tensor]:
        """The maxima, and the flat entry that each came from (-1 for none; no rows if unwanted)."""

    def bag_dots(self, table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
        """Each entry's row times its bag's vector, in the ids' shape and the accumulator dtype."""

    def quantized_lookup(
        self, packed: Tensor, coding: Coding, ids: Tensor, row_offset: int, out_of_range: str
    ) -> Tensor:
        """`ids.shape + [width]` values, bit for bit those of Coding's formula.

        The four quantized primitives compute in float32, and round once to `coding.dtype`. If that
        is float64 they may return float32.
        """

    def quantized_sum(
        self, packed: Tensor, coding: Coding, weights: Tensor | None, mean: bool, bags: Bags
    ) -> Tensor: ...

    def quantized_max(
        self, packed: Tensor, coding: Coding, weights: Tensor | None, with_winners: bool, bags: Bags
    ) -> tuple[Tensor, Tensor]: ...

    def quantized_dots(self, packed: Tensor, coding: Coding, vectors: Tensor, bags: Bags) -> Tensor:
        """As bag_dots, always in float32."""

    def stack_ids(self, bags: Bags, sizes: Sequence[int]) -> Tensor:
        """Rows of the matrix that stacks tables of these `sizes`; bag b is in table b % tables.

        Padded ids are [samples, tables, length]. A missing id gives -1 and padding sum(sizes).
        A negative `bags.padding` counts back from the end of each table.
        """

    def group(self, values: Tensor, weights: Tensor | None, bags: Bags, rows: int) -> RowSums:
        """The gradient of bag_sum for upstream `values`. It shares no memory but `values`."""

    def bag_transpose(
        self, values: Tensor, weights: Tensor | None, bags: Bags, rows: int, dtype: torch.dtype
    ) -> Tensor:
        """sums_dense of `group`."""

    def sums_compact(self, sums: RowSums) -> Tensor:
        """One row per group, in the accumulator dtype."""

    def sums_norm(self, sums: RowSums) -> Tensor:
        """The Euclidean norm of the whole gradient."""

    def sums_dense(self, sums: RowSums, rows: int, dtype: torch.dtype) -> Tensor: ...

    def sums_update(
        self, sums: RowSums, table: Tensor, states: Sequence[Tensor], update: Update
    ) -> None:
        """Applies `update` to the rows of `sums`. The table is real, of any rank and strides."""

    def row_products(self, factors: Sequence[Factor]) -> Tensor:
        """The elementwise products [ids, width] of up to four factors with equally many ids.

        Tables may differ in dtype, but not in their accumulator dtype, which is that of the
        results here and in the next four primitives. A missing id names a row of zeros.
        """

    def product_dots(self, factors: Sequence[Factor]) -> Tensor:
        """The last factor's rows dotted with row_products of the others, at the shape of its ids.

        It may have k times as many ids as they do; each product then serves k in a row.
        """

    def weighted_sums(self, factor: Factor, weights: Tensor | None) -> Tensor:
        """bag_sum over the last axis of the ids, without its rounding to the table's dtype."""

    def matrix_products(self, table: Tensor, vectors: Tensor, bags: Bags) -> Tensor:
        """`table[ids[e]] @ vectors[e]`, for a 3-D table of any strides. Bags hold one id each."""

    def outer_sums(self, left: Tensor, groups: RowSums) -> Tensor:
        """For each group, the sum of outer(left[s], groups.values[s]) over its sources s.

        There are no weights, and a group may be empty.
        """

    def log_softmax_take(self, logits: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Log-probabilities [*positions, k] and norms [*positions, 2], in the accumulator dtype.

        The norms are the largest logit and log(sum(exp((logit - largest) / temperature))). Ignored
        labels give 0, as do the norms of a position that has no others. Any strides are allowed.
        """

    def log_softmax_gradient(
        self, logits: Tensor, labels: Labels, upstream: Tensor, norms: Tensor, out: Tensor
    ) -> None:
        """Fills `out`, which is like the logits but for its strides. Each element is rounded once.

        A position whose labels are all ignored gets zeros, whatever its logits and `upstream`.
        """

    def contraction(
        self, inputs: Sequence[str], output: str, sizes: Mapping[str, int], dtype: torch.dtype
    ) -> Engine:
        """Chooses how to compute a step of an einsum. The choice is cached."""

    def empty_table(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialised memory that suits reads of random rows."""
