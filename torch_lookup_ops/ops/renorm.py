"""The max_norm of the embedding modules."""

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.types import Bags
from ..indexing import bad_id_error, check_table_and_ids


# It waits for a GPU, so torch.compile must leave it out of CUDA graphs.
@torch.library.custom_op(
    "torch_lookup_ops::_renorm_rows_", mutates_args=["table"], tags=[torch.Tag.cudagraph_unsafe]
)
def renorm_rows_(
    table: Tensor,
    ids: Tensor,
    max_norm: float,
    norm_type: float,
    row_offset: int,
    out_of_range: str,
) -> None:
    """Scales the rows that `ids` name down to `max_norm`, as torch.embedding_renorm_ does."""
    check_table_and_ids("max_norm", table, ids, row_offset, out_of_range)
    backend, size = backend_for(table), table.shape[0]
    try:
        named = Bags(ids.reshape(1, -1), None, row_offset, out_of_range)
        distinct = backend.group(table, None, named, size).trimmed().rows
    except IndexError:
        raise bad_id_error("max_norm", ids, size, row_offset) from None
    rows = backend.lookup(table, distinct, 0, "error")
    precise = rows.to(torch.promote_types(rows.dtype, torch.float32))
    norms = torch.linalg.vector_norm(precise, norm_type, dim=1)
    over = norms > max_norm
    scaled = precise[over] * (max_norm / (norms[over] + 1e-7)).unsqueeze(1)
    table.index_copy_(0, distinct[over], scaled.to(table.dtype))
