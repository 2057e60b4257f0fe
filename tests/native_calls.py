"""Lets a test stand between the package and its compiled kernels."""

import contextlib
import functools
import gc

import torch

import torch_lookup_ops  # noqa: F401

CALL = torch._C._dispatch_call_boxed


def _redirect(old, new):
    # Changing the objects themselves reaches the copies of them that cached plans hold.
    for kernel in gc.get_objects():
        if type(kernel) is functools.partial and kernel.func is old:
            kernel.__setstate__((new, kernel.args, {}, None))


@contextlib.contextmanager
def intercepted(hook):
    """Sends every kernel call to hook(handle, *args). CALL takes the same, and runs the kernel."""
    _redirect(CALL, hook)
    try:
        yield
    finally:
        _redirect(hook, CALL)
