"""Sends a module's calls of itself to its wrapper, while one of its methods runs.

`generate` calls `self(...)`, which would pass the wrapper by. So for that time the module gets a
stand-in in the place where `Module.compile` puts its function. It forwards for other threads, and
is absent during the calls that it diverts, so that no guard comes to depend on it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from unigraph_torch import private

_lock = threading.RLock()
_stand_ins: dict[int, _StandIn] = {}  # by the module's id, while one of its methods runs


def diverting(method: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None] | None:
    """Return what surrounds a call of a module's method. PyTorch's own, as `to`, need nothing.

    A class with a `__call__` of its own is left alone, since the wrapper would run that again.
    """
    module, is_pytorchs = method.__self__, str(method.__module__).startswith("torch.")
    is_plain = getattr(type(module), "__call__", None) is torch.nn.Module.__call__  # noqa: B004
    return _diverted(module, wrapper) if is_plain and not is_pytorchs else None


@contextmanager
def _diverted(module: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        stand_in = _stand_ins.get(id(module)) or _StandIn(module)
        _stand_ins[id(module)], outer = stand_in, stand_in.wrappers.get(thread)
        stand_in.wrappers[thread] = wrapper
        stand_in.update()
    try:
        yield
    finally:
        with _lock:
            del stand_in.wrappers[thread]
            if outer:
                stand_in.wrappers[thread] = outer
            stand_in.update()
            if not stand_in.wrappers:
                del _stand_ins[id(module)]


class _StandIn:
    """Takes a module's calls, and sends each to its thread's wrapper or on to the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.wrappers: dict[int, Callable[..., Any]] = {}
        """By the thread that is running a method."""
        self._module, self._calls = module, 0

    def update(self) -> None:
        """Put it in its place, or take it away. A compiled function there is left alone."""
        namespace = vars(self._module)
        if self.wrappers and not self._calls:
            namespace.setdefault(private.COMPILED_CALL, self)
        elif namespace.get(private.COMPILED_CALL) is self:
            del namespace[private.COMPILED_CALL]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return getattr(self._module, private.PLAIN_CALL)(*args, **kwargs)
        module = private.called_module(sys._getframe(1))  # a copy of the module may have it too
        wrapper = self.wrappers.get(threading.get_ident())
        if wrapper is None or module is not self._module:
            return getattr(module, private.PLAIN_CALL)(*args, **kwargs)
        self._count(1)
        try:
            return wrapper(*args, **kwargs)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with _lock:
            self._calls += change
            self.update()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
