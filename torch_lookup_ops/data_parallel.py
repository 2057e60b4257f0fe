"""Keeps row gradients recognisable under DistributedDataParallel, with no set-up by the user.

DDP puts a plain tensor in `.grad` under gradient_as_bucket_view, and on a rank that did not use
the parameter. An optimizer would then move every row, perhaps on some ranks only. So after each
backward pass the ranks agree on which gradients were made of rows, and make RowGrads of them again.
"""

import enum
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._compat import (
    after_backward,
    hidden_from_dynamo,
    is_joining,
    never_compiled,
    output_tensors,
    reduces_in_python,
)
from .gradients.row_grad import RowGrad
from .gradients.row_store import RowStore
from .nn.collection import EmbeddingBagCollection
from .optim.base import RowOptimizer
from .shards import is_dtensor


class Kind(enum.IntEnum):
    """What a gradient is made of. The kind of a sum is the largest of its terms' kinds."""

    NONE = 0
    ROWS = 1
    DENSE = 2


def row_tables(model: nn.Module) -> list[nn.Parameter]:
    """The trained weights of the modules that have grad_layout="rows"."""
    modules: Any = model.modules()
    weights = [m.weight for m in modules if getattr(m, "grad_layout", None) == "rows"]
    return list(dict.fromkeys(w for w in weights if w.requires_grad and not is_dtensor(w)))


def _kind_of(grad: Tensor | None) -> Kind:
    return Kind.ROWS if isinstance(grad, RowGrad) and not grad.store.covers_all_rows else Kind.DENSE


class Replicas:
    """Notes which gradients arrive in a model, and settles them when a backward pass ends."""

    def __init__(self, model: nn.Module) -> None:
        self._ddp: weakref.ref[DistributedDataParallel] | None = None
        # The parameters hold this object through their hooks, so it must not hold them.
        self._model = weakref.ref(model)
        self._arrived: dict[int, Kind] = {}
        self._made_of_rows: set[int] = set()
        self._watched: set[int] = set()
        self._queued: weakref.ref[Any] | None = None
        self._has_arrivals = self._ddp_reduces = False
        self._watch()
        REPLICAS[model] = self

    def after_forward(self, ddp: DistributedDataParallel, output: Any) -> None:
        self._ddp, self._model = weakref.ref(ddp), weakref.ref(ddp.module)
        self._ddp_reduces |= ddp.require_backward_grad_sync
        self._watch()
        for parameter in self._parameters():
            if id(parameter) in self._made_of_rows:  # DDP may just have rebuilt its buckets.
                self._label(parameter, Kind.ROWS)
        # A parameter's hook may run in the nested backward pass of a checkpoint, which ends early.
        for tensor in output_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._queue)

    def settle(self, parameters: list[nn.Parameter], kinds: list[int]) -> None:
        """`kinds` is the same on every rank."""
        for parameter, kind in zip(parameters, kinds, strict=True):
            if kind != Kind.NONE:
                self._label(parameter, kind)
            elif id(parameter) in self._made_of_rows:  # Unused, but left from an earlier pass.
                self._label(parameter, Kind.ROWS)

    def agree(self, parameters: list[nn.Parameter], kinds: list[int]) -> list[int]:
        if self.is_joining():
            model = self._model()
            declared = set(row_tables(model)) if model is not None else set()
            return [k or int(p in declared) for p, k in zip(parameters, kinds, strict=True)]
        largest = torch.tensor(kinds, dtype=torch.uint8, device=parameters[0].device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group())
        return largest.tolist()

    def is_joining(self) -> bool:
        ddp = self._ddp and self._ddp()
        return ddp is not None and is_joining(ddp)

    def group(self) -> Any:
        """DDP's process group, or None for all ranks."""
        ddp = None if self._ddp is None else self._ddp()
        return None if ddp is None else ddp.process_group

    def _parameters(self) -> list[nn.Parameter]:
        model = self._model()
        return [] if model is None else [p for p in model.parameters() if p.requires_grad]

    def _watch(self) -> None:
        for parameter in self._parameters():
            if id(parameter) not in self._watched:
                self._watched.add(id(parameter))
                parameter.register_post_accumulate_grad_hook(self._note)

    def _note(self, parameter: Tensor) -> None:
        kind = self._arrived[id(parameter)] = _kind_of(parameter.grad)
        self._mark(parameter, kind)
        self._has_arrivals = True
        self._queue()

    def _queue(self, _: Any = None) -> None:
        if self._queued is None or self._queued() is None:
            # Only the backward pass holds this method object, so a pass that raises drops it.
            finish = self._finish
            self._queued = weakref.ref(finish)
            after_backward(finish)

    @torch.no_grad()
    def _finish(self) -> None:
        is_due = self._has_arrivals and (self._ddp is None or self._ddp_reduces)
        self._queued, self._has_arrivals = None, False
        parameters = self._parameters()
        if is_due and parameters:
            kinds: list[int] = [self._arrived.get(id(p), Kind.NONE) for p in parameters]
            self._arrived, self._ddp_reduces = {}, False
            self.settle(parameters, self.agree(parameters, kinds))

    def _mark(self, parameter: Tensor, kind: int) -> None:
        (self._made_of_rows.add if kind == Kind.ROWS else self._made_of_rows.discard)(id(parameter))

    def _label(self, parameter: Tensor, kind: int) -> None:
        self._mark(parameter, kind)
        grad = parameter.grad
        if isinstance(grad, RowGrad):
            grad.store.covers_all_rows |= kind == Kind.DENSE
        elif grad is not None and kind == Kind.ROWS:
            parameter.grad = RowGrad(RowStore.of_dense(grad))


REPLICAS: weakref.WeakKeyDictionary[nn.Module, Replicas] = weakref.WeakKeyDictionary()


def _needs_watching(ddp: DistributedDataParallel) -> bool:
    """Only tlo.optim tells rows from a dense gradient, so other models pay nothing."""
    trained = {
        id(parameter)
        for optimizer in RowOptimizer.instances
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    replaces_grads = ddp.gradient_as_bucket_view or ddp.find_unused_parameters or ddp.static_graph
    return (
        bool(trained)
        and bool(replaces_grads or row_tables(ddp))
        and any(id(parameter) in trained for parameter in ddp.parameters())
    )


@never_compiled
def _after_forward(ddp: DistributedDataParallel, _: Any, output: Any) -> None:
    if torch.is_grad_enabled() and (REPLICAS or RowOptimizer.instances):
        watchers = [REPLICAS[module] for module in ddp.modules() if module in REPLICAS]
        if not watchers and _needs_watching(ddp):
            watchers = [Replicas(ddp.module)]
        for watcher in watchers:
            watcher.after_forward(ddp, output)


@hidden_from_dynamo
def _on_submodule(parent: nn.Module, name: str, model: Any) -> None:
    if not (isinstance(parent, DistributedDataParallel) and name == "module"):
        return
    for path, module in model.named_modules(prefix="model"):
        if (
            isinstance(module, EmbeddingBagCollection)
            and module.grad_layout == "coo"
            and module.weight.requires_grad
            and f"{path}.weight".removeprefix("model.") not in parent.parameters_to_ignore
        ):
            raise ValueError(
                f"DistributedDataParallel cannot average the COO gradient of {path}. Use "
                'grad_layout="rows", and tlo.distributed.exchange_rows to send only those rows.'
            )
    if not reduces_in_python(parent):
        parent.register_forward_hook(_after_forward)


nn.modules.module.register_module_module_registration_hook(_on_submodule)
