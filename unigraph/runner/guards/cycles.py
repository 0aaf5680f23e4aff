"""Lets an object die that only its own guards keep alive.

Guards hold `self` weakly, but its attributes strongly, and those may lead back to it: a bound
method does, and a child's `parent`. Python has no ephemerons, so before each full collection this
works out, as the collector would, whether anything but guards can still reach the object.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from unigraph.class_cache import OLDEST_GENERATION
from unigraph.runner.guards.guard_set import GuardSet

_Watched = tuple[list[weakref.ref[Any]], Callable[[], object]]
_watched: weakref.WeakKeyDictionary[GuardSet, list[_Watched]] = weakref.WeakKeyDictionary()


def when_only_guarded(guards: GuardSet, objects: list[Any], drop: Callable[[], object]) -> None:
    """Call `drop` once one of the objects is kept alive by guards alone."""
    references = [each for each in objects if type(each) is weakref.ref]
    if references:
        _watched.setdefault(guards, []).append((references, drop))
        if _before_collection not in gc.callbacks:
            gc.callbacks.append(_before_collection)


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if phase != "start" or info["generation"] != OLDEST_GENERATION or not _watched:
        return
    sets = list(_watched)
    held, abandoned = _held_and_abandoned(sets)
    for guards in sets:
        for references, drop in _watched.pop(guards, ()):
            ids = {id(each()) for each in references}
            if ids & abandoned:
                drop()
            elif ids & held:  # otherwise it dies by itself, and need not be looked at again
                _watched.setdefault(guards, []).append((references, drop))


def _held_and_abandoned(sets: list[GuardSet]) -> tuple[set[int], set[int]]:
    """The ids of all that the guards hold, and of the part which nothing else can reach."""
    nodes: dict[int, Any] = {
        id(each): each for each in (*sets, *(e.native for e in sets if e.native))
    }
    roots = set(nodes)
    edges: dict[int, list[int]] = {}
    waiting = list(nodes)
    while waiting:
        key = waiting.pop()
        edges[key] = _add_referents(nodes[key], nodes, waiting)
    inner = Counter(target for targets in edges.values() for target in targets)
    nodes[0] = []  # only `nodes` holds this, which shows what the counting itself adds
    counts = dict(zip(nodes, map(sys.getrefcount, nodes.values()), strict=True))
    waiting = [key for key in edges if key not in roots and counts[key] - counts[0] > inner[key]]
    alive = set(waiting)
    while waiting:
        found = set(edges[waiting.pop()]) - alive - roots
        alive |= found
        waiting += found
    return set(edges), edges.keys() - alive


def _add_referents(value: Any, nodes: dict[int, Any], waiting: list[int]) -> list[int]:
    """Modules and classes are left out, since they lead to the whole process."""
    beyond = value.__globals__ if type(value) is FunctionType else None
    targets = []
    for each in gc.get_referents(value):
        is_shared = issubclass(type(each), type | ModuleType | CodeType) or _is_namespace(each)
        if gc.is_tracked(each) and not is_shared and each is not beyond:
            targets.append(id(each))
            if id(each) not in nodes:
                nodes[id(each)] = each
                waiting.append(id(each))
    return targets


def _is_namespace(value: Any) -> bool:
    return type(value) is dict and ("__spec__" in value or "__module__" in value)
