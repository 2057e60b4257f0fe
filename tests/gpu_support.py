"""Lets tests that are written for CPU tensors run on the Triton kernels, wherever those can run."""

import contextlib
import dataclasses
import functools
import importlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from torch_lookup_ops import backends

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
MARKS = [
    pytest.mark.triton,
    # The interpreter computes masked lanes too, in NumPy.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton.runtime.interpreter"),
]
BACKENDS = [pytest.param("triton", marks=MARKS)] if INTERPRETED or HAS_GPU else []


@functools.cache
def _hasten_interpreter():
    """It patches triton.language anew at every call of a jit function, which is slow."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # It also computes every integer result twice, for an overflow check that it never makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def backend():
    """The GPU's primitives, for CPU tensors."""
    if INTERPRETED:
        _hasten_interpreter()
        return importlib.import_module("torch_lookup_ops.backends.triton")
    return Relocated(backends.backend_on(DEVICE), DEVICE)


def tapes():
    return importlib.import_module("torch_lookup_ops.backends.triton.tape")


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


class Relocated:
    """Runs each primitive on copies on `device`, with the same strides, alignment and sharing.

    The result that counts is played from a tape, which a call on other copies has recorded.
    """

    def __init__(self, inner, device):
        self.inner, self.device = inner, device

    def __getattr__(self, name):
        return lambda *args: self.call(getattr(self.inner, name), args)

    def call(self, primitive, args):
        with mock.patch.object(tapes(), "CALLS_BEFORE_RECORDING", 0):
            with contextlib.suppress(IndexError, ValueError):
                self.call_on_copies(primitive, args, rehearsal := {})
            self.spoil(rehearsal)
            try:
                return self.call_on_copies(primitive, args, copies := {})
            finally:
                for raw, copy in copies.values():
                    raw.copy_(copy)

    def spoil(self, copies):
        for _, copy in copies.values():
            copy.fill_(255)

    def call_on_copies(self, primitive, args, copies):
        def there(tensor):
            tensor = tensor.resolve_conj().resolve_neg()
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                copies[storage.data_ptr()] = raw, raw.to(self.device, copy=True)
            return torch.empty(0, dtype=tensor.dtype, device=self.device).set_(
                copies[storage.data_ptr()][1].untyped_storage(),
                tensor.storage_offset(),
                tensor.shape,
                tensor.stride(),
            )

        return map_tensors(torch.Tensor.cpu, primitive(*map_tensors(there, args)))
