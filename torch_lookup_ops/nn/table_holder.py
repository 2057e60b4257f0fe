"""How a module keeps a quantized table: as its `weight`, through casts, in files and in ties."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ..checks import check_shape
from ..quantized.quantize import quantize
from ..quantized.stored import KEYS, header_fields, read_fields
from ..quantized.table import QuantizedTable, empty_packed


class TableHolder(torch.nn.Module):
    """Holds the table's rows as the buffer `packed`. Its state_dict is the table's stored form.

    A holder that is tied to another reads that one's table and stores nothing. Sharing the buffer
    would not do: every move to a device unties buffers, and safetensors refuses shared tensors.
    """

    _owner: "TableHolder | None" = None
    packed: Tensor

    @property
    def weight(self) -> QuantizedTable:
        owner: Any = self if self._owner is None else self._owner
        return QuantizedTable(owner._buffers["packed"], owner._shape, owner._coding)

    @property
    def header(self) -> Tensor:
        """torch.distributed.checkpoint expects an attribute for each key of a state_dict."""
        return self.weight.state_dict()["header"]

    @header.setter
    def header(self, header: Tensor) -> None:
        """torch.func.functional_call assigns each key of a state_dict."""
        if not torch.equal(header.cpu(), self.header):
            raise ValueError(
                f"{type(self).__name__}: the header {header.tolist()} is not that of its table, "
                f"{self.header.tolist()}. Use load_state_dict to change the table's format."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, QuantizedTable):
            raise TypeError(f"{type(self).__name__}: weight must be a QuantizedTable.")
        elif self._owner is None or not self._owner._holds(value):
            self._hold(value)

    def _holds(self, table: QuantizedTable) -> bool:
        own = self.weight
        return own.packed is table.packed and (own.shape, own.coding) == (table.shape, table.coding)

    def _hold(self, table: QuantizedTable) -> None:
        self.register_buffer("packed", table.packed)
        self._shape, self._coding, self._owner = table.shape, table.coding, None

    def _tie_to(self, owner: "TableHolder") -> None:
        vars(self)["_owner"] = owner  # Not as a child, or the table would be saved twice.

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Casts such as half() change the dtype of the results, and leave the codes alone."""
        if self._owner is not None:
            self._owner._apply(fn, recurse=False)
            return super()._apply(fn, *args, **kwargs)
        packed = self.packed
        dtype = fn(torch.empty(0, dtype=self._coding.dtype, device=packed.device)).dtype
        coding = self.weight.to(dtype).coding
        casts_codes = fn(packed.new_empty(0)).dtype != packed.dtype  # As Module.type() does.
        super()._apply(lambda t: t if casts_codes and t is packed else fn(t), *args, **kwargs)
        self._coding = coding
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickles get the versioned header too."""
        state = super().__getstate__()
        if self._owner is None:
            state["_header"] = header_fields(state.pop("_shape"), state.pop("_coding"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_header" in state:
            self._shape, self._coding = read_fields(vars(self).pop("_header"))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._owner is None:
            destination[prefix + "header"] = self.header
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, *problems: Any
    ) -> None:
        """Takes on the stored bits and groups, and with assign=True the stored dtype too.

        A float `weight`, as saved before convert, is quantized as the present table was.
        """
        state = dict(state)
        is_coded = any(prefix + key in state for key in KEYS)
        floats = None if is_coded else state.pop(prefix + "weight", None)
        if self._owner is None and (is_coded or floats is not None):
            try:
                if floats is None:
                    stored = QuantizedTable.from_state_dict(state, prefix)
                else:
                    stored = quantize(floats, self.weight.bits, self.weight.group_size)
                self._prepare_for(stored, metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                problems[-1].append(f"While loading {prefix}weight: {error}")
                return
            state.pop(prefix + "header", None)
            state[prefix + "packed"] = stored.packed  # The kernels need it contiguous.
        super()._load_from_state_dict(state, prefix, metadata, strict, *problems)

    def _prepare_for(self, stored: QuantizedTable, assign: bool) -> None:
        check_shape(type(self).__name__, "the stored table", cast(Tensor, stored), self._shape)
        coding = (stored if assign else stored.to(self._coding.dtype)).coding
        if assign:
            self.packed = stored.packed
        elif coding != self._coding:  # Whoever shares the present rows would misread them.
            self.packed = empty_packed(len(stored), coding, self.packed.device)
        self._coding = coding


# A module that has one of these cannot become a TableHolder.
HOLDER_NAMES = sorted(
    {*dir(TableHolder), "packed", "_shape", "_coding"} - {*dir(torch.nn.Module), "weight"}
)
