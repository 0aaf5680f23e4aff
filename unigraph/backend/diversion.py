"""Sends one thread's calls of some modules elsewhere, for the length of a call.

No framework has a public way to do that. So each such module gets a stand-in in its own namespace,
which looks up the calling thread's route for it, and otherwise makes the call as usual.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, ClassVar

Route = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes a module and the arguments of its call."""


class _Thread(threading.local):
    routes: Mapping[StandIn, Route] = {}


_thread, _lock = _Thread(), threading.RLock()
# A module keeps one stand-in while anything holds that, since a graph's guards may have seen it.
_stand_ins: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()


class StandIn:
    """Takes one module's calls while a `Diversion` routes them. Each framework has a subclass."""

    base: ClassVar[type]
    """The class of the framework's modules."""
    slot: ClassVar[str]
    """The attribute that a module's `__call__` hands each call to, if the module itself has it."""
    plain: ClassVar[str]
    """The method that makes the call otherwise."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self._users: set[Diversion] = set()
        self._objectors: set[Diversion] = set()  # which want it absent

    @classmethod
    def of(cls, module: Any) -> StandIn:
        with _lock:
            known = _stand_ins.get(id(module))
            if known is None or known.module() is not module:
                known = _stand_ins[id(module)] = cls(module)
            return known

    @classmethod
    def suits(cls, module: Any) -> bool:
        """Return whether a value is a module whose calls have not been taken over in other ways."""
        if not issubclass(type(module), cls.base):
            return False
        is_own = all(type(vars(module)[e]) is cls for e in {cls.slot, cls.plain} & {*vars(module)})
        return is_own and type(cls.plain_function(module)) is FunctionType

    @classmethod
    def suits_method(cls, method: MethodType) -> bool:
        """Return whether a method's calls of its own module can be sent to that module's wrapper.

        Not if its class has a `__call__` of its own, which the wrapper would run again.
        """
        return type(method.__self__).__call__ is cls.base.__call__

    @classmethod
    def plain_function(cls, module: Any) -> Callable[..., Any]:
        """Return what makes a call past the stand-in. It takes the module first."""
        function: Callable[..., Any] = getattr(type(module), cls.plain)
        return function

    def entries(self) -> dict[str, Any]:
        """Return what a module's namespace has while the stand-in is in place."""
        return {self.slot: self}

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Send a call down this thread's route. The calls within it have no routes."""
        routes = _thread.routes
        if not (route := routes.get(self)):
            return self.call_plainly(module, args, kwargs)
        try:
            _thread.routes = {}
            return route(module, args, kwargs)
        finally:
            _thread.routes = routes

    def call_plainly(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if own := self.override(module):
            return own(*args, **kwargs)
        return self.plain_function(module)(module, *args, **kwargs)

    def override(self, module: Any) -> Callable[..., Any] | None:
        """Return the module's own attribute that replaces its class's `plain`, if it has one."""
        return None if self.plain == self.slot else vars(module).get(self.plain)

    def enrol(self, diversion: Diversion, is_wanted: bool | None) -> None:
        """Note whether a diversion wants the stand-in in place, absent, or neither any more.

        Doing it twice does no harm, so it can be done again after an interrupt.
        """
        with _lock:
            (self._users.add if is_wanted else self._users.discard)(diversion)
            (self._objectors.add if is_wanted is False else self._objectors.discard)(diversion)
            if (module := self.module()) is None:
                return
            namespace = vars(module)
            for name, value in self.entries().items():
                if self._users and not self._objectors:
                    namespace.setdefault(name, value)
                elif namespace.get(name) == value:
                    del namespace[name]


class Diversion:
    """Makes one call, during which this thread's calls of some modules take given routes."""

    def __init__(self, routes: dict[StandIn, Route], absent: Iterable[StandIn] = ()) -> None:
        """Prepare a call. The stand-ins in `absent` are taken away for it, whoever uses them."""
        self.routes, self._absent = routes, list(absent)

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        outer = _thread.routes
        try:
            try:
                _thread.routes = self.routes
                for each in self.routes:
                    each.enrol(self, True)
                for each in self._absent:
                    each.enrol(self, False)
                return function(*args, **kwargs)
            finally:
                self._end(outer)
        finally:  # an interrupt may have cut the first short
            self._end(outer)

    def _end(self, outer: Mapping[StandIn, Route]) -> None:
        _thread.routes = outer
        for each in (*self.routes, *self._absent):
            each.enrol(self, None)
        self.routes, self._absent = {}, []

    def drop(self, stand_in: StandIn) -> None:
        """End one route ahead of the call's end."""
        stand_in.enrol(self, None)
        self.routes.pop(stand_in, None)
