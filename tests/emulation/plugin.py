"""A pytest plugin that runs every kernel call in another process, such as an emulator.

TLO_TEST_SERVER is the command that starts server.cpp. Messages are int64 numbers, and sequences
that follow their length.
"""

import os
import shlex
import struct
import subprocess

import numpy as np
import pytest
import torch
from native_calls import intercepted


def number(value):
    return struct.pack("<q", value)


def text(value):
    return number(len(value)) + value.encode()


def numbers(values):
    return b"".join(map(number, (len(values), *values)))


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


class Server:
    def __init__(self, process):
        self.process, self.calls = process, 0

    def read_number(self):
        return struct.unpack("<q", self.process.stdout.read(8))[0]

    def read_sequence(self, dtype=np.uint8):
        size = self.read_number() * np.dtype(dtype).itemsize
        return np.frombuffer(self.process.stdout.read(size), dtype)

    def read_text(self):
        return self.read_sequence().tobytes().decode()

    def read_tensor(self):
        dtype = getattr(torch, self.read_text())
        sizes, strides = (self.read_sequence(np.int64).tolist() for _ in range(2))
        tensor, data = torch.empty_strided(sizes, strides, dtype=dtype), self.read_sequence()
        bytes_of(tensor.untyped_storage())[:] = data
        return tensor

    def encode(self, value, kind, storages):
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, kind, storages) for item in value]
            return number(ord("L")) + number(len(items)) + b"".join(items)
        if "Tensor" not in kind:
            return number(0) + struct.pack("<d" if "float" in kind else "<q", value)
        if not value.is_cpu or value.layout != torch.strided:
            raise ValueError("tensors must be dense and on the CPU")
        value = value.resolve_conj().resolve_neg()
        if not any(known is value.untyped_storage() for known in storages):
            storages.append(value.untyped_storage())
        place = [known is value.untyped_storage() for known in storages].index(True)
        head = number(ord("T")) + number(place) + text(str(value.dtype).removeprefix("torch."))
        return (
            head + number(value.storage_offset()) + numbers(value.shape) + numbers(value.stride())
        )

    def request(self, schema, args):
        """The message, and the storages that the call may write to."""
        storages, pairs = [], list(zip(schema.arguments, args, strict=True))
        try:
            values = [self.encode(value, str(formal.type), storages) for formal, value in pairs]
        except struct.error as error:
            raise TypeError(error) from None
        outputs = [value.untyped_storage() for formal, value in pairs if formal.alias_info]
        written = [at for at, known in enumerate(storages) if any(known is out for out in outputs)]
        parts = [
            text(schema.name.partition("::")[2]),
            text("".join(str(result.type)[0] for result in schema.returns)),
            number(len(storages)),
            *(number(storage.nbytes()) + bytes_of(storage).tobytes() for storage in storages),
            numbers(written),
            number(len(values)),
            *values,
        ]
        return b"".join(parts), [storages[at] for at in written]

    def __call__(self, handle, *args):
        schema = handle.schema()
        message, written = self.request(schema, args)
        self.process.stdin.write(message)
        self.process.stdin.flush()
        self.calls += 1
        if error := self.read_text():
            raise RuntimeError(error)
        for storage in written:
            bytes_of(storage)[:] = self.read_sequence()
        results = tuple(
            self.read_tensor() if str(result.type) == "Tensor" else bool(self.read_number())
            for result in schema.returns
        )
        return results[0] if len(results) == 1 else results or None


@pytest.fixture(scope="session", autouse=True)
def kernels_in_the_server():
    command = shlex.split(os.environ["TLO_TEST_SERVER"])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        server = Server(process)
        with intercepted(server):
            yield
    assert server.calls > 0
