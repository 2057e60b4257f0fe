"""Lets a test stand between the package and its compiled kernels."""

import contextlib
import functools
import sys

import torch

import torch_lookup_ops  # noqa: F401

CALL = torch._C._dispatch_call_boxed


@contextlib.contextmanager
def intercepted(hook):
    """Sends every kernel call to hook(handle, *args). CALL takes the same, and runs the kernel."""
    kernels = {
        value
        for name, module in list(sys.modules.items())
        if name.startswith("torch_lookup_ops.backends.cpu")
        for held in vars(module).values()
        for value in (held if isinstance(held, (list, tuple)) else [held])
        if isinstance(value, functools.partial) and value.func is CALL
    }
    # Changing the objects themselves reaches the copies of them that cached plans hold.
    for kernel in kernels:
        kernel.__setstate__((hook, kernel.args, {}, None))
    try:
        yield
    finally:
        for kernel in kernels:
            kernel.__setstate__((CALL, kernel.args, {}, None))
