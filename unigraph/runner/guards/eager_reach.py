"""The guarded state that an eager function could change.

It runs at each replay, so what it alone touches needs no guard. What it was seen to run would not
do for this: each replay may take it down another path.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from unigraph.backend import Backend
from unigraph.location import is_library
from unigraph.runner.guards.cells import closure_cell_of
from unigraph.runner.guards.guard import NamespaceGuard, ValueGuard
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.origin import is_third_party
from unigraph.runner.guards.walk import Roots, Walk
from unigraph.values import same


class EagerReach:
    """For the eager calls of one call. Each reach is a snapshot from before its first use."""

    def __init__(self, guards: GuardSet, backend: Backend, device: int) -> None:
        self._guards, self._backend, self._device = guards, backend, device
        self._known: dict[tuple[int, ...], tuple[list[Any], GuardSet]] = {}
        self._shared: dict[int, GuardSet | None] = {}

    def of(self, function: Any, leaves: Sequence[Any], opens_all: bool = False) -> GuardSet:
        """`opens_all` also counts the attributes that only a library's code names."""
        guards = self._guards
        is_method = type(function) is MethodType
        roots = [function.__func__, function.__self__] if is_method else [function]
        if self._backend.semantics.is_operator(function):  # its definition holds its code
            roots = [e for e in guards.eager_functions.values() if type(e) is not FunctionType]
        roots += (
            each for each in leaves if id(each) in guards.ids and not self._backend.owns(each)
        )
        roots += (each for given in (function, *leaves) for each in _log_callbacks(given))
        if (key := (opens_all, *map(id, roots))) not in self._known:
            named = Roots([("", each) for each in roots], (), (), None)
            usage = Usage(assumes_all=True, opens_all=opens_all)
            walk = Walk(named, self._backend, self._device, usage)
            self._known[key] = roots, walk.finish()
        return self._known[key][1]

    def shared(self, reach: GuardSet) -> GuardSet | None:
        """The call's guards on what lies within a reach. None if there are none."""
        if id(reach) not in self._shared:
            self._shared[id(reach)] = _common(self._guards, reach)
        return self._shared[id(reach)]

    def changed(self) -> GuardSet | None:
        """The call's guards, however late they were added, on what has changed within any reach."""
        moved = GuardSet()
        # A dict that has carried slots is guarded key by key, like a namespace.
        with_slots = {id(each.namespace) for each in self._guards.namespaces}
        with_slots -= {id(each.container) for each in self._guards.containers}
        for _, reach in self._known.values():
            for filled in filter(None, reach.empties):
                moved.add_empty(reach.empty_paths[id(filled)], filled)
            for table in (each for each in reach.containers if each.change()):
                if id(table.container) in with_slots and table.keys == list(table.container):
                    moved.namespaces.append(NamespaceGuard(table.path, table.container))
                    pairs = zip(table.keys, table.items, strict=True)
                    moved.namespaces[-1].expected = {
                        key: old for key, old in pairs if not same(old, table.container[key])
                    }
                else:
                    moved.containers.append(table)
            moved.values += (e for e in reach.values if closure_cell_of(e.cell) and e.change())
            for each in reach.namespaces:
                if keys := each.changed_keys():
                    moved.namespaces.append(NamespaceGuard(each.prefix, each.namespace))
                    moved.namespaces[-1].expected = dict.fromkeys(keys)
        return _common(self._guards, moved) if any(True for _ in moved) else None


def _log_callbacks(value: Any) -> Iterator[Any]:
    """Yield the user's handlers, filters and formatters behind a logger, where a walk stops."""
    while issubclass(type(value), logging.LoggerAdapter):
        value = value.logger
    if type(value) is FunctionType and value.__module__ == "logging":
        value = logging.root
    if not issubclass(type(value), logging.Logger):
        return
    parts = [logging.getLogRecordFactory(), *value.filters]
    while value:
        for handler in value.handlers:
            parts += (handler, handler.formatter, *handler.filters)
        value = value.propagate and value.parent
    for part in filter(_is_users, parts):
        yield part
        for base in filter(_is_users, type(part).__mro__):  # only `logging` names their methods
            yield from (each for each in vars(base).values() if type(each) is FunctionType)


def _is_users(value: Any) -> bool:
    module = getattr(value, "__module__", None)
    return bool(module) and not (is_library(module) or is_third_party(module))


def _common(guards: GuardSet, reach: GuardSet) -> GuardSet | None:
    part = GuardSet()
    containers = {id(each.container) for each in reach.containers}
    containers.update(reach.empty_paths)
    for empty in (each for each in guards.empties if id(each) in containers):
        part.add_empty(guards.empty_paths[id(empty)], empty)
    part.containers = [each for each in guards.containers if id(each.container) in containers]
    theirs: dict[int, list[NamespaceGuard]] = {}
    for each in reach.namespaces:
        if not (each.owner and is_third_party(each.namespace.get("__module__"))):
            theirs.setdefault(id(each.namespace), []).append(each)
    for each in guards.namespaces:
        others = theirs.get(id(each.namespace), ())
        if id(each.namespace) in containers or (each.counts and any(e.counts for e in others)):
            part.namespaces.append(each)  # it may gain an attribute
        elif named := {k: v for o in others for k, v in each.expected.items() if k in o.expected}:
            part.namespaces.append(NamespaceGuard(each.prefix, each.namespace))
            part.namespaces[-1].expected = named
    places = set(map(_place_of, reach.values))
    part.values = [each for each in guards.values if _place_of(each) in places]
    part.arrays = [each for each in guards.arrays if id(each.array) in reach.ids]
    part.host_arrays = list(guards.host_arrays) if reach.host_arrays else []
    part.others = list(guards.others) if reach.others else []
    part.compile()
    return part if part.empties or any(True for _ in part) else None


def _place_of(guard: ValueGuard) -> object:
    """The same for two guards on one thing. Two walks may reach it by different paths."""
    cell = closure_cell_of(guard.cell)
    return guard.cell.name.rpartition(".")[2] if cell is None else id(cell)
