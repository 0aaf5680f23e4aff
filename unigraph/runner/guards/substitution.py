"""Puts other arrays, for a while, wherever the guarded state holds some."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import is_
from typing import Any

from unigraph.backend import Cell
from unigraph.location import is_library
from unigraph.runner.guards.guard_set import GuardSet


@contextmanager
def substituted(guards: GuardSet, swaps: dict[int, Any]) -> Iterator[None]:
    """`swaps` goes by the id of the array to replace."""
    with ExitStack() as undo:
        for cell in _cells_of(guards):
            old = cell.get()
            if cell.set and (new := _swapped(old, swaps)) is not old:
                cell.set(new)
                undo.callback(_put_back, cell, old, new)
        yield


def _cells_of(guards: GuardSet) -> Iterator[Cell]:
    yield from (each.cell for each in guards.values)
    places: list[tuple[Any, Any]] = [
        (each.namespace, each.expected) for each in guards.namespaces if not each.owner
    ]
    places += ((each.container, each.keys or range(len(each.items))) for each in guards.containers)
    for container, keys in places:
        base: Any = next(
            (kind for kind in (dict, list, deque) if isinstance(container, kind)), None
        )
        for key in keys if base else ():
            get = partial(dict.get if base is dict else base.__getitem__, container, key)
            yield Cell("", get, partial(base.__setitem__, container, key))


def _swapped(value: Any, swaps: dict[int, Any]) -> Any:
    if type(value) is weakref.ref and id(value()) in swaps:
        return weakref.ref(swaps[id(value())])
    if type(value) is not tuple:
        return swaps.get(id(value), value)
    items = tuple([_swapped(item, swaps) for item in value])
    return value if all(map(is_, items, value)) else items


def _put_back(cell: Cell, old: Any, new: Any) -> None:
    with suppress(IndexError):  # what the function has changed is found later
        if cell.set and cell.get() is new:
            cell.set(old)


@contextmanager
def in_users_globals(guards: GuardSet, swaps: Mapping[int, Any]) -> Iterator[None]:
    found = [
        (each.namespace, key, value)
        for each in guards.namespaces
        if "__builtins__" in each.namespace and not is_library(each.namespace.get("__name__"))
        for key, value in each.expected.items()
        if id(value) in swaps
    ]
    for namespace, key, value in found:
        namespace[key] = swaps[id(value)]
    try:
        yield
    finally:
        for namespace, key, value in found:
            if namespace.get(key) is swaps[id(value)]:
                namespace[key] = value
