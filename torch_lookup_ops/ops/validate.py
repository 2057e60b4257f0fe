"""validate: checks a call without its data."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat import tree_map_only


def validate(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Raises what `op(*args, **kwargs)` would for its shapes, dtypes and options.

    Returns a meta tensor with the result's shape and dtype. The tensors may be meta tensors
    themselves; no data is read, so indices are not checked against their range.
    """
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return op(*args, **kwargs)
