"""Makes eager calls of the methods that a backend says cannot be captured, such as a scheduler's.

For the length of a watched call, the object has a wrapper of its own in front of each such method.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from unigraph.backend import Needs
from unigraph.capture.eager_calls import call_eagerly
from unigraph.runner.guards import cells
from unigraph.runner.guards.guard import MISSING, namespace_of
from unigraph.runner.guards.slot import Slot

_METHOD = "unigraph_method"


class EagerMethods:
    def __init__(self, owners: Iterable[tuple[Any, Needs]]) -> None:
        self.moves: dict[int, list[Slot]] = {}
        """What each may change, by the id of the function that its eager call is made of."""
        self._wrappers: dict[int, list[tuple[Slot, Any, Any]]] = {}
        for holder, needs in owners:
            self.add(holder, needs)

    def add(self, holder: Any, needs: Needs) -> None:
        owner = cells.held_by(holder)
        kind = type(owner).__name__
        for name in needs.eager_methods:
            function = functools.partial(_call_method, holder, name)
            vars(function)["__qualname__"] = f"{kind}.{name}"
            self.moves[id(function)] = [Slot(*each, f"{kind}'s {each[1]}") for each in needs.moves]
            slot = Slot(namespace_of(owner) or {}, name, name)
            wrapper = _wrapper(function, getattr(owner, name))
            self._wrappers.setdefault(id(owner), []).append((slot, slot.get(), wrapper))
            slot.set(wrapper)

    def remove(self, owner: int) -> None:
        """By its id. Code that lists an object's attributes must not find a wrapper."""
        for slot, old, wrapper in self._wrappers.get(owner, ()):
            if slot.get() is wrapper:
                slot.set(old)

    def close(self) -> None:
        for owner in self._wrappers:
            self.remove(owner)
        self._wrappers.clear()


def _wrapper(function: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call_eagerly(function, args, kwargs)

    vars(wrapper)[_METHOD] = method
    return wrapper


def _call_method(holder: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(cells.held_by(holder), name)
    while (inner := getattr(method, _METHOD, MISSING)) is not MISSING:
        method = inner
    return method(*args, **kwargs)
