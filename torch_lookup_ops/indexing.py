"""The one rule for indices, in plain torch, and the errors that explain it.

csrc/kernels/resolve.h is the same rule for the CPU kernels.
"""

import torch
from torch import Tensor

from .checks import check_choice, check_dense, check_indices, check_int64

POLICIES = {"error": 0, "zero": 1, "clamp": 2, "wrap": 3}
# What an index resolves to when it names no row.
MISSING = -1
PADDING = -2

_INT64_MAX = 2**63 - 1


def resolve(
    indices: Tensor,
    size: int | Tensor,
    out_of_range: str,
    offset: int = 0,
    padding: int | Tensor | None = None,
    counts_from_end: bool = False,
) -> Tensor:
    """The int64 rows that indices name, or MISSING or PADDING. It never raises or synchronises.

    `size` and `padding` may be tensors with a value for each index. Such sizes are at least 1.
    """
    wide = indices.to(torch.int64)
    # A uint64 index of 2^63 or more has wrapped around to a negative number.
    huge = wide < 0 if indices.dtype == torch.uint64 else None
    if counts_from_end:
        wide = torch.where(wide < 0 if huge is None else (wide < 0) & ~huge, wide + size, wide)
    rows = wide - offset if offset != 0 else wide
    below = wide < offset
    # Where the subtraction overflowed, the row is negative.
    outside = below | (rows < 0) | (rows >= size)
    if huge is not None:
        below = below & ~huge
        outside = (rows < 0) | (rows >= size) | below | (huge & (offset <= 0))

    if out_of_range in ("error", "zero") or (not isinstance(size, Tensor) and size == 0):
        rows = rows.masked_fill(outside, MISSING)
    elif out_of_range == "clamp":
        rows = torch.where(outside, size - 1, rows).masked_fill(below, 0)
    else:
        rows = wide % size - offset % size
        if huge is not None:
            rows = rows % size + huge * (2 * (_INT64_MAX % size + 1) % size)
        rows = rows % size
    if padding is not None:
        rows = rows.masked_fill(
            wide == padding if huge is None else (wide == padding) & ~huge, PADDING
        )
    return rows


def can_refuse(size: int, out_of_range: str) -> bool:
    return out_of_range == "error" or (size == 0 and out_of_range != "zero")


def first_marked(name: str, indices: Tensor, marked: Tensor) -> tuple[str, list[int]]:
    """Describes the first index where `marked` is true, and gives its position."""
    flat = marked.flatten().to(torch.uint8).argmax()
    position = [int(at) for at in torch.unravel_index(flat, marked.shape)] if marked.dim() else []
    return f"{name}{position or ''} is {indices[tuple(position)].item()}", position


def bad_id_error(
    op: str, ids: Tensor, rows: int, row_offset: int, padding: int | None = None
) -> IndexError:
    found, _ = first_marked("ids", ids, resolve(ids, rows, "error", row_offset, padding) == MISSING)
    held = f"holds ids {row_offset} to {row_offset + rows - 1}" if rows else "is empty"
    return IndexError(
        f"{op}: {found}, but the table {held}.\n"
        'Pass out_of_range="zero" if missing ids are expected.'
    )


def check_table_and_ids(
    op: str, table: Tensor, ids: Tensor, row_offset: int, out_of_range: str
) -> None:
    check_dense(op, "table", table)
    if table.dim() == 0:
        raise ValueError(f"{op}: table is a scalar, but needs at least one axis.")
    check_indices(op, "ids", ids, table)
    check_int64(op, "row_offset", row_offset)
    check_choice(op, "out_of_range", out_of_range, POLICIES)


def padding_id(
    op: str, padding_idx: int | None, rows: int, row_offset: int, out_of_range: str
) -> int | None:
    """The id that `padding_idx` stands for. It may lie outside the table where other ids may."""
    if padding_idx is None:
        return None
    check_int64(op, "padding_idx", padding_idx)
    padding = padding_idx if padding_idx >= 0 else row_offset + rows + padding_idx
    if (padding_idx < 0 or out_of_range == "error") and not 0 <= padding - row_offset < rows:
        raise ValueError(
            f"{op}: padding_idx is {padding_idx}, but must be an id from {row_offset} to "
            f"{row_offset + rows - 1}, or count back by at most {rows}."
        )
    check_int64(op, "padding_idx", padding)
    return padding
