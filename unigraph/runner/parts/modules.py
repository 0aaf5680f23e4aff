"""Finds the modules that a call can reach, and their paths."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any

from unigraph.backend import StandIn
from unigraph.backend.registry import BUILT_IN

_resolve = functools.cache(pkgutil.resolve_name)


def stand_in_classes() -> list[type[StandIn]]:
    """Return the `StandIn` subclass of each imported framework that has modules."""
    entries = (each for each in BUILT_IN.values() if sys.modules.get(each.framework or ""))
    return [_resolve(each.stand_in) for each in entries if each.stand_in]


def stand_in_class_of(value: object) -> type[StandIn] | None:
    return next((each for each in stand_in_classes() if issubclass(type(value), each.base)), None)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def children_of(module: Any) -> list[tuple[str, Any]]:
    """Return a module's children by name. One that cannot list them yet, or at all, has none."""
    try:
        return list(module.named_children())
    except Exception:  # an eager call would not have asked
        return []


def descendants(path: str, module: Any, closed: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each module below this one, once, with its path.

    One that is compiled, wrapped or has its id in `closed` is left out, with all that is below it.
    """
    kind, seen, level = stand_in_class_of(module), {id(module)}, [(path, module)]
    assert kind
    while level:
        named = [(joined(at, name), e) for at, each in level for name, e in children_of(each)]
        level = []
        for each in named:
            if (key := id(each[1])) not in seen and key not in closed and kind.suits(each[1]):
                seen.add(key)
                level.append(each)
        yield from level


def outermost(found: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return the modules among some named values, other than those below an earlier one."""
    bases = tuple(each.base for each in stand_in_classes())
    modules, below = [], set[int]()
    for path, value in found:
        if issubclass(type(value), bases) and id(value) not in below:
            modules.append((path, value))
            below.update(_ids_from(value, below))
    return modules


def _ids_from(module: Any, known: set[int]) -> Iterator[int]:
    """Yield the ids of a module and of all below it. The caller adds each to `known` at once."""
    yield id(module)
    for _, child in children_of(module):
        inner = getattr(child, "__dict__", {}).get("__wrapped__", child)
        if id(inner) not in known:
            yield from _ids_from(inner, known)
