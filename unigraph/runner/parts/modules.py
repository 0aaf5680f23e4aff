"""Finds the modules that a call can reach, and their paths."""

from __future__ import annotations

import pkgutil
import sys
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from unigraph.backend import Diverter
from unigraph.backend.registry import BUILT_IN
from unigraph.runner.guards.guard import readable

_lock = threading.RLock()
_diverters: dict[str, Diverter | None] = {}  # by the function that has made each


class Root(NamedTuple):
    """A module that a function reaches, and that lies within no other such module."""

    module: weakref.ref[Any]
    path: str
    may_be_part: bool
    """Not if the function is the module's own call."""


def diverter_of(value: object) -> Diverter | None:
    """Return what diverts a value's calls, if it is a module."""
    return next((each for each in _loaded() if issubclass(type(value), each.base)), None)


def _loaded() -> Iterator[Diverter]:
    """Yield the diverter of each imported framework that has modules."""
    for entry in BUILT_IN.values():
        if (maker := entry.diverter) and sys.modules.get(entry.framework or ""):
            with _lock:
                if maker not in _diverters:
                    _diverters[maker] = pkgutil.resolve_name(maker)()
            yield from filter(None, [_diverters[maker]])


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def children_of(module: Any) -> list[tuple[str, Any]]:
    """Return a module's children by name. One that cannot list them yet, or at all, has none."""
    try:
        return list(module.named_children())
    except Exception:  # an eager call would not have asked
        return []


def descendants(
    path: str, module: Any, closed: Container[int] = (), is_thorough: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield each module below this one, once, with its path.

    One whose id is in `closed` is left out, with all that is below it. So is one that is compiled
    or wrapped, unless `is_thorough`.
    """
    diverter, seen, level = diverter_of(module), {id(module)}, [(path, module)]
    assert diverter
    while level:
        named = [(joined(at, name), e) for at, each in level for name, e in children_of(each)]
        level = []
        for at, each in named:
            if is_thorough:
                each = getattr(each, "__dict__", {}).get("__wrapped__", each)
            if id(each) not in seen and id(each) not in closed:
                seen.add(id(each))
                level += [(at, each)] * (is_thorough or diverter.suits(each))
        yield from level


def roots_among(found: Iterable[tuple[str, Any]], own: Any) -> dict[int, Root]:
    """Return, by id, the modules among some named values, other than those below an earlier one.

    `own` is the module whose call the function is, if there is one.
    """
    bases, roots, below = tuple(each.base for each in _loaded()), {}, set[int]()
    for path, value in found:
        if issubclass(type(value), bases) and id(value) not in below:
            below |= {id(value), *(id(each) for _, each in descendants("", value, below, True))}
            if value is own or ((diverter := diverter_of(value)) and diverter.suits(value)):
                roots[id(value)] = Root(weakref.ref(value), readable(path), value is not own)
    return roots
