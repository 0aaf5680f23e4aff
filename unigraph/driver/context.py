"""CUDA contexts: which one a device's work belongs to, and making it current."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unigraph.config import MODES
from unigraph.driver.api import bindings, call, driver_info


class Context:
    def __init__(self, handle: int, device: int) -> None:
        self.handle = handle
        self.device = device
        self._current = bindings().cuCtxGetCurrent

    def is_current(self) -> bool:
        status, handle = self._current()
        return not status and int(handle) == self.handle

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver with this context current."""
        if self.is_current():
            return call(function, *arguments)
        with self.entered():
            return call(function, *arguments)

    def ask(self, function: str, *arguments: Any) -> Any:
        """`call`, for a query whose answer does not depend on the context. It saves the check."""
        result = getattr(bindings(), function)(*arguments)
        if result[0]:
            return self.call(function, *arguments)
        return result[1] if len(result) == 2 else result[1:]

    @contextmanager
    def entered(self) -> Iterator[None]:
        # A thread with no context keeps this one, as it would under the CUDA runtime.
        previous = int(call("cuCtxGetCurrent"))
        if previous == self.handle:
            yield
            return
        call("cuCtxSetCurrent", self.handle)
        try:
            yield
        finally:
            call("cuCtxSetCurrent", previous or self.handle)


# By id, since the driver reuses the handle of a destroyed context.
_contexts: dict[int, Context] = {}


def _current_context() -> Context | None:
    handle = call("cuCtxGetCurrent")
    if not int(handle):
        return None
    key = int(call("cuCtxGetId", handle))
    if key not in _contexts:
        _contexts.setdefault(key, Context(int(handle), int(call("cuCtxGetDevice"))))
    return _contexts[key]


def current_device() -> int:
    """The device of this thread's context, or 0 if it has none."""
    context = _current_context()
    return context.device if context else 0


def callers_context(device: int) -> Context:
    """This thread's context if it is on the device; else the device's primary context."""
    context = _current_context()
    return context if context and context.device == device else primary_context(device)


@functools.cache
def primary_context(device: int) -> Context:
    count = driver_info().device_count
    if not 0 <= device < count:
        raise ValueError(f"There is no GPU {device}. Use an index from 0 to {count - 1}.")
    handle = call("cuDevicePrimaryCtxRetain", device)
    return _contexts.setdefault(int(call("cuCtxGetId", handle)), Context(int(handle), device))


@functools.cache
def capture_mode(name: str) -> Any:
    return bindings().CUstreamCaptureMode(MODES.index(name))


class Relaxed:
    """Lets this thread allocate and free, whatever any capture's mode."""

    def __enter__(self) -> None:
        self._previous = call("cuThreadExchangeStreamCaptureMode", capture_mode("relaxed"))

    def __exit__(self, *_: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", self._previous)
