"""Repeats a function's allocations and launches without running its Python again.

Describing tensors to a kernel, and Triton's search for the compiled variant, take longer than most
kernels do. Both depend only on a call's signature: its constants, and all about its tensors but
their contents and addresses. So a signature that keeps coming gets a tape of the steps it led to.

A taped function touches the device only through `launch` and `on_tape`. If it makes a tensor in
another way, that signature gets no tape. It must not write to one in another way.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..._compat import is_zero_tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Step = Callable[[list[Any]], Any]

# Ragged batches seldom repeat a size, and should not pay for recording.
CALLS_BEFORE_RECORDING = 2
_MOST_SIGNATURES = 4096
_ALIGNMENT = 16
_CONSTANTS = frozenset({int, bool, str, type(None), torch.Size, torch.dtype})


class Varying(tuple[float, ...]):
    """A kernel's first arguments, which it does not specialise on and the function never reads."""


class _Tape:
    """Steps that each fill one place in a list, which starts with the inputs and constants."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.blank: list[Any] = []
        self.steps: list[tuple[int, _Step]] = []
        self.is_whole = True
        # While recording, what each place holds. That keeps ids and addresses from being reused.
        self.held = list(inputs)

    def play(self, inputs: list[Any]) -> Any:
        values = inputs + self.blank
        for place, step in self.steps:
            values[place] = step(values)
        return values[-1]

    def add_call(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        fetch = _fetcher(map(self._place_of, args))
        place = self._add(lambda values: function(*fetch(values)), result)
        if isinstance(result, tuple):
            for at, part in enumerate(result):
                self._add(functools.partial(_part_of, place, at), part)

    def add_launch(self, start: Callable[..., None], varying: Any, args: Sequence[Any]) -> None:
        first, fetch = self._place_of(varying), _fetcher(map(self._place_for_kernel, args))
        self._add(lambda values: start(*values[first], *fetch(values)), None)

    def finish(self, result: Any) -> None:
        self._add(itemgetter(self._place_of(result)), None)
        self.held = []

    def _add(self, step: _Step | None, value: Any) -> int:
        """Without a step, `value` is a constant."""
        self.blank.append(None if step else value)
        self.held.append(value)
        if step:
            self.steps.append((len(self.held) - 1, step))
        return len(self.held) - 1

    def _find(self, matches: Callable[[Any], bool]) -> int:
        for place, value in enumerate(self.held):
            if matches(value):
                return place
        self.is_whole = False
        return 0

    def _place_of(self, value: Any) -> int:
        if isinstance(value, Tensor) or type(value) is Varying:
            return self._find(lambda held: held is value)
        if not _has_tensors(value):
            return self._add(None, value)
        make, fetch = getattr(value, "_make", tuple), _fetcher(map(self._place_of, value))
        return self._add(lambda values: make(fetch(values)), None)

    def _place_for_kernel(self, value: Any) -> int:
        """A compiled kernel takes any tuple for a named one, and only the address of a tensor."""
        if isinstance(value, Tensor):
            address = value.data_ptr()
            return self._find(lambda held: isinstance(held, Tensor) and held.data_ptr() == address)
        if not _has_tensors(value):
            return self._add(None, value)
        return self._add(_fetcher(map(self._place_for_kernel, value)), None)


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_has_tensors, value)))


def _part_of(place: int, at: int, values: list[Any]) -> Any:
    return values[place][at]


def _fetcher(places: Iterable[int]) -> _Step:
    """Gives a tuple, which itemgetter does only for two places or more."""
    listed = list(places)
    return itemgetter(*listed) if listed[1:] else lambda values: tuple([values[x] for x in listed])


class _Recording(threading.local):
    tape: _Tape | None = None


recording = _Recording()
# A tape, the number of calls so far, or None where recording failed.
TAPES: dict[tuple[Any, ...], _Tape | int | None] = {}


def on_tape(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` now, and whenever the tape that is being recorded is played."""
    result = function(*args)
    if recording.tape is not None:
        recording.tape.add_call(function, args, result)
    return result


def _describe(values: Iterable[Any], key: list[Any], inputs: list[Any], seen: list[int]) -> None:
    for value in values:
        if type(value) in _CONSTANTS:
            key.append(value)
        elif isinstance(value, Tensor):
            inputs.append(value)
            seen.append(address := value.data_ptr())
            key += value.dtype, value.shape, value.stride(), value.get_device()
            key += address % _ALIGNMENT, seen.index(address)
            key += value.is_conj(), value.is_neg(), is_zero_tensor(value)
        elif type(value) is Varying:
            inputs.append(value)
        elif isinstance(value, (tuple, list)):
            key.append(len(value))
            _describe(value, key, inputs, seen)
        else:
            key.append(value)


def _record(function: Callable[..., Any], args: Any, inputs: list[Any]) -> tuple[Any, _Tape | None]:
    tape = recording.tape = _Tape(inputs)
    try:
        result = function(*args)
    finally:
        recording.tape = None
    tape.finish(result)
    return result, tape if tape.is_whole else None


def taped(function: _Function) -> _Function:
    """Runs `function` on the device of its first tensor, from a tape once there is one."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if recording.tape is not None:
            return function(*args)
        key: list[Any] = [function]
        inputs: list[Any] = []
        _describe(args, key, inputs, [])
        device = inputs[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return call(*args)
        known = TAPES.get(signature := tuple(key), 0)
        if type(known) is _Tape:
            return known.play(inputs)
        if not isinstance(known, int):
            return function(*args)
        if len(TAPES) >= _MOST_SIGNATURES:
            TAPES.clear()
        if known < CALLS_BEFORE_RECORDING:
            TAPES[signature] = known + 1
            return function(*args)
        result, TAPES[signature] = _record(function, args, inputs)
        return result

    return cast(_Function, call)
