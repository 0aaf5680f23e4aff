"""Places that each call rebinds to new arrays, as `self.h = cell(x, self.h)` does.

Such a place is not guarded. What it holds is one more argument of the call, and one more result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple

from unigraph.backend import Backend
from unigraph.runner.guards import cells
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.values import same


class Place(NamedTuple):
    holder: dict[Any, Any] | CellType
    key: Any = None

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        return cells.closure("", self.holder).get()

    def set(self, value: Any) -> None:
        if not isinstance(self.holder, dict):
            cells.closure("", self.holder).set(value)  # type: ignore[misc]
        elif value is MISSING:
            del self.holder[self.key]
        else:
            dict.__setitem__(self.holder, self.key, value)


def read(places: Sequence[Place]) -> list[Any]:
    return [each.get() for each in places]


def write(places: Sequence[Place], values: Sequence[Any]) -> None:
    for place, value in zip(places, values, strict=True):
        if place.get() is not value:
            place.set(value)


@contextmanager
def swapped(places: Sequence[Place], values: Sequence[Any]) -> Iterator[None]:
    real = read(places)
    write(places, values)
    try:
        yield
    finally:
        write(places, real)


def rebound_places(guards: GuardSet, backend: Backend) -> dict[str, Place]:
    """After a call: where arrays have been replaced by others like them, by path."""
    before = [
        (each.path_to(key), Place(each.namespace, key), old)
        for each in guards.namespaces
        for key, old in (() if each.owner else each.expected.items())
    ]
    for each in guards.containers:
        if type(each.container) is dict and each.keys == list(each.container):
            pairs = enumerate(zip(each.keys, each.items, strict=True))
            before += ((each.path_to(at), Place(each.container, k), old) for at, (k, old) in pairs)
    for cell, old in guards.values:
        if (closure := cells.closure_cell_of(cell)) is not None:
            before.append((cell.name, Place(closure), old))
    return {
        path: place
        for path, place, old in before
        if not same(old, new := place.get()) and _are_alike(backend, old, new)
    }


def _are_alike(backend: Backend, old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return all(same(a, b) or _are_alike(backend, a, b) for a, b in zip(old, new, strict=True))
    semantics = backend.semantics
    if not all(backend.owns(each) and semantics.can_copy(each) for each in (old, new)):
        return False
    try:
        then, now = backend.layout(old), backend.layout(new)
    except (TypeError, RuntimeError):
        return False
    is_same_kind = (then.shape, then.dtype, then.device) == (now.shape, now.dtype, now.device)
    return is_same_kind and not semantics.requires_gradient(new)
