"""Sends one thread's calls of some modules elsewhere, for the length of a call.

No framework has a public way to do that. So each such module gets a stand-in in its own namespace,
which looks up the calling thread's route for it, and otherwise makes the call as usual.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, ClassVar, Self

Route = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes a module and the arguments of its call."""


class _Thread(threading.local):
    routes: Mapping[StandIn, Route] = {}


_thread, _lock = _Thread(), threading.RLock()
# A module keeps one stand-in while anything holds that, since a graph's guards may have seen it.
_stand_ins: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()


class StandIn:
    """Takes one module's calls while it has users. Each framework has a subclass."""

    base: ClassVar[type]
    """The class of the framework's modules."""
    slot: ClassVar[str]
    """The attribute that a module's `__call__` hands each call to, if the module itself has it."""
    plain: ClassVar[str]
    """The method that makes the call otherwise."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self._users = self._absences = 0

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
        _thread.routes = {}
        try:
            return route(module, args, kwargs)
        finally:
            _thread.routes = routes

    def call_plainly(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.plain_function(module)(module, *args, **kwargs)

    def count(self, users: int = 0, absences: int = 0) -> None:
        """Change the counts. It is in place while it has users, and no call wants it absent."""
        with _lock:
            self._users += users
            self._absences += absences
            if (module := self.module()) is None:
                return
            namespace = vars(module)
            for name, value in self.entries().items():
                if self._users and not self._absences:
                    namespace.setdefault(name, value)
                elif namespace.get(name) == value:
                    del namespace[name]


class Diversion:
    """Surrounds a call, and gives it some routes in place of any that its caller has."""

    def __init__(self, routes: Mapping[StandIn, Route]) -> None:
        self._routes, self._counted = routes, list[StandIn]()

    def __enter__(self) -> Self:
        self._outer, _thread.routes = _thread.routes, self._routes
        try:
            self.put(self._routes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _thread.routes = self._outer
        while self._counted:
            self._counted.pop().count(users=-1)

    def put(self, stand_ins: Iterable[StandIn]) -> None:
        for each in stand_ins:
            self._counted.append(each)
            each.count(users=1)

    def take_away(self, stand_ins: Iterable[StandIn]) -> list[StandIn]:
        """Stop using some stand-ins, and return those of them that were in use."""
        wanted = set(stand_ins)
        taken = [each for each in self._counted if each in wanted]
        self._counted = [each for each in self._counted if each not in wanted]
        for each in taken:
            each.count(users=-1)
        return taken
