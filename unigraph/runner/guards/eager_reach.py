"""The guarded state that eager functions could change, which a replay checks after each."""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from types import FunctionType, MethodType, ModuleType
from typing import Any

from unigraph.location import is_library
from unigraph.runner.guards import cells
from unigraph.runner.guards.bytecode import with_nested
from unigraph.runner.guards.guard import NamespaceGuard, namespace_of
from unigraph.runner.guards.guard_set import GuardSet


def within_eager_reach(guards: GuardSet, given: Container[int]) -> GuardSet | None:
    """What they name, or are `given`. None if there is nothing."""
    names, part = eager_names(guards), GuardSet()

    def is_named(path: str) -> bool:
        return not names.isdisjoint(re.findall(r"\w+", path))

    part.containers = [
        each for each in guards.containers if id(each.container) in given or is_named(each.path)
    ]
    part.empties = [
        each for each in guards.empties if id(each.container) in given or is_named(each.path)
    ]
    for each in guards.namespaces:
        if named := {key: item for key, item in each.expected.items() if key in names}:
            part.namespaces.append(NamespaceGuard(each.prefix, each.namespace))
            part.namespaces[-1].expected = named
        if each.counts and not each.owner and is_named(each.prefix):
            part.namespaces.append(each)
    part.values = [each for each in guards.values if is_named(each.cell.name)]
    part.arrays = [each for each in guards.arrays if is_named(each.path)]
    part.host_arrays = list(guards.host_arrays) if names else []
    part.compile()
    return part if any(True for _ in part) else None


def eager_names(guards: GuardSet) -> set[str]:
    """The names in their code, and in the user's functions and methods that those lead to.

    What they were seen to run would not do: each replay may take them down another path.
    """
    names: set[str] = set()
    waiting, seen = list(guards.eager_functions.values()), {}
    classes = [
        each.namespace
        for each in guards.namespaces
        if each.owner and waiting and not is_library(each.namespace.get("__module__"))
    ]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if type(value) is FunctionType and not is_library(value.__globals__.get("__name__")):
                codes = list(with_nested(value.__code__))
                new = {name for each in codes for name in (*each.co_names, *each.co_freevars)}
                waiting += map(value.__globals__.get, new)
                waiting += (each[name] for each in classes for name in new - names if name in each)
                names |= new
            waiting += _parts_of(value, names)
    return names


def _parts_of(value: Any, names: set[str]) -> list[Any]:
    kind: type = type(value)
    if kind is FunctionType:
        return [cells.closure("", cell).get() for cell in value.__closure__ or ()]
    if issubclass(kind, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if issubclass(kind, functools.partial):
        return [value.func, *value.args]
    if issubclass(kind, ModuleType):
        return [] if is_library(value.__name__) else list(map(vars(value).get, names))
    members = (namespace_of(value) or {}).values() if callable(value) else ()
    return [each for each in members if type(each) is FunctionType]
