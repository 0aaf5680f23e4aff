"""Sends one thread's calls of some modules elsewhere, for the length of a call.

No framework has a public way to do that. So the `__call__` that all of its modules share has other
code meanwhile, which looks up the calling thread's route, and otherwise makes the call as usual.
No module is touched. Nor is any class, since that would void the interpreter's caches.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

Route = Callable[..., Any]
"""Takes a module, and then the arguments of its call."""

_MARK = "the diverter"
_lock = threading.RLock()
_routes: dict[int, Mapping[int, Route]] = {}  # by the ids of a thread, and of a module
_diverters: dict[FunctionType, Diverter] = {}


def _diverted_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    diverter: Any = "the diverter"
    return (diverter.route_of(self) or diverter.plain)(self, *args, **kwargs)


class Diverter:
    """Has the code that routes the calls of one framework's modules, and the code it replaces."""

    def __init__(self, base: type, call: Any, template: Any = _diverted_call) -> None:
        """`call` is the `__call__` of `base`. In `template`, "the diverter" stands for this one."""
        self.base = base
        self._call, self._original = call, call.__code__
        self._code = _filled(template.__code__, self, self._original)
        self.plain = FunctionType(self._original, call.__globals__, call.__name__)
        """A copy of `call` that is never diverted."""
        with _lock:
            _diverters[call] = self

    @staticmethod
    def can_divert(call: Any, package: str) -> bool:
        """Return whether a `__call__` is a plain function of a package's, and nobody's wrapper."""
        is_plain = type(call) is FunctionType and not call.__closure__
        return is_plain and str(call.__globals__.get("__name__")).startswith(f"{package}.")

    def suits(self, module: Any) -> bool:
        """Return whether a value is a module whose calls have not been taken over in other ways."""
        return issubclass(type(module), self.base)

    def suits_method(self, method: MethodType) -> bool:
        """Return whether a method's calls of its own module can be sent to that module's wrapper.

        Not if its class has a `__call__` of its own, which the wrapper would run again.
        """
        return type(method.__self__).__call__ is self._call

    def route_of(self, module: Any) -> Route | None:
        return routes_in_use().get(id(module))

    def _install(self, is_wanted: bool) -> None:
        if self._call.__code__ is not (code := self._code if is_wanted else self._original):
            self._call.__code__ = code


def _filled(template: CodeType, diverter: Diverter, original: CodeType) -> CodeType:
    """Return code that has the diverter, and the original's file, by which a compiler skips it."""
    return template.replace(
        co_consts=tuple(diverter if each == _MARK else each for each in template.co_consts),
        co_filename=original.co_filename,
        co_firstlineno=original.co_firstlineno,
        co_name=original.co_name,
        co_qualname=original.co_qualname,
    )


def undiverted(function: FunctionType) -> FunctionType:
    """Return a function that does the same, and whose code no diversion will change."""
    return _diverters[function].plain if function in _diverters else function


def divert(
    routes: Mapping[int, Route], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Make a call, during which this thread has these routes, by module id, and no others."""
    outer = routes_in_use()
    try:
        try:
            set_routes(routes)
            return function(*args, **kwargs)
        finally:
            set_routes(outer)
    finally:  # an interrupt may have cut the first short
        set_routes(outer)


def routes_in_use() -> Mapping[int, Route]:
    return _routes.get(threading.get_ident(), {})


def set_routes(routes: Mapping[int, Route]) -> None:
    """Replace this thread's routes. The caller has to be within `divert`, which ends them."""
    with _lock:
        if routes:
            _routes[threading.get_ident()] = routes
        else:
            _routes.pop(threading.get_ident(), None)
        for each in _diverters.values():
            each._install(bool(_routes))


def _forget_in_child() -> None:
    """End every diversion in a forked child, which has no device and none of the other threads."""
    global _lock
    _lock = threading.RLock()
    _routes.clear()
    set_routes({})


os.register_at_fork(after_in_child=_forget_in_child)
