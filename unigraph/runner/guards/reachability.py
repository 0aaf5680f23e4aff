"""Tells whether a thread could get at some objects, from what its frames refer to.

A reporter that runs `print(self.total)` has `self` among its variables, and so reaches the dict
that holds `total`. The search follows every reference, but of a module's globals only those that
the code names. It leaves out the globals of Python's library and of the frameworks.
"""

from __future__ import annotations

import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from unigraph.class_cache import per_class
from unigraph.location import is_framework, is_library
from unigraph.runner.guards import origin
from unigraph.runner.guards.guard import namespace_of
from unigraph.runner.guards.opaque import referent_of
from unigraph.runner.guards.threads import has_gil
from unigraph.runner.policy import thresholds

_LOOKUPS = frozenset(("globals", "vars", "getattr", "setattr", "eval", "exec", "__dict__"))
_ATOMS = frozenset((str, bytes, int, float, bool, type(None), CodeType))


@dataclass
class Targets:
    """What a search looks for."""

    ids: set[int] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """The names of enclosed variables, whose cells a running frame does not show."""
    tests: list[Callable[[Any], bool]] = field(default_factory=list)
    """Predicates that pick targets among the frameworks' objects. Others might run user code."""
    is_everything: bool = False


class Search:
    """One thread's search. It remembers what it has seen, so that more frames cost little."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._seen: dict[int, Any] = {}
        # Python's library calls the program's handlers, filters and streams through these.
        self._left: list[Any] = [logging.root, logging.root.manager, sys.stdout, sys.stderr]

    def reaches(self, frames: Iterable[FrameType], are_own: bool) -> bool:
        """Return whether frames may reach a target, which they do if the search is too long.

        They `are_own` if they are the calling thread's.
        """
        if self._targets.is_everything or not (are_own or has_gil()):
            return True
        if not self._seen.keys().isdisjoint(self._targets.ids):  # which may have grown since
            return True
        try:
            for frame in frames:
                code = frame.f_code
                if not self._targets.names.isdisjoint(code.co_freevars + code.co_cellvars):
                    return True
                self._left += _variables_of(frame, are_own)
                self._left += self._named_by(code, frame.f_globals)
            return self._search()
        except Exception:  # another thread may change what is being read
            return True

    def close(self) -> None:
        """Let go of the objects at once, since the search's thread may not run for a while."""
        self._seen.clear()
        self._left.clear()

    def _search(self) -> bool:
        ids, tests, seen, left = self._targets.ids, self._targets.tests, self._seen, self._left
        while left:
            value = left.pop()
            if type(value) in _ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            is_long = len(seen) + len(left) > thresholds.MOST_SEARCHED
            if is_long or id(value) in ids:
                return True
            if tests and _is_of_framework(type(value)) and any(test(value) for test in tests):
                return True
            left += self._referents_of(value)
        return False

    def _referents_of(self, value: Any) -> Iterable[Any]:
        kind: type = type(value)
        if kind is FunctionType:
            own = value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__
            return *own, *self._named_by(value.__code__, value.__globals__)
        if issubclass(kind, ModuleType):
            return [namespace_of(value)]
        if issubclass(kind, type) and is_library(origin.module_of(value)):
            return ()
        if kind is dict and (value is sys.modules or _is_of_library(value)):
            return ()
        if kind in weakref.ProxyTypes:
            return [referent_of(value)]
        if issubclass(kind, weakref.ref):
            return weakref.ref.__call__(value), *gc.get_referents(value)
        return gc.get_referents(value)

    def _named_by(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
        """Yield the globals that code names, and likewise the attributes of the modules there."""
        if is_library(namespace.get("__name__")):
            return
        names = set(_names_in(code))
        imported = (namespace_of(sys.modules.get(name)) for name in names)
        namespaces, met = [namespace, *filter(None, imported)], set()
        while namespaces:
            if id(namespace := namespaces.pop()) in met or _is_of_library(namespace):
                continue
            met.add(id(namespace))
            is_open = not (_LOOKUPS.isdisjoint(names) or origin.is_installed(namespace))
            if is_open or id(namespace) in self._targets.ids:
                yield namespace
            for value in map(namespace.get, names):
                if issubclass(type(value), ModuleType):
                    namespaces.append(namespace_of(value) or {})
                else:
                    yield value


@per_class
def _is_of_framework(kind: type) -> bool:
    return any(is_framework(origin.module_of(each)) for each in kind.__mro__)


def _is_of_library(namespace: dict[Any, Any]) -> bool:
    return "__spec__" in namespace and is_library(namespace.get("__name__"))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _names_in(each)


def _variables_of(frame: FrameType, is_own: bool) -> list[Any]:
    if (variables := frame.f_locals) is frame.f_globals:
        return []
    values = list(variables.values())
    # Before 3.13 that is a copy which stays with the frame, and would keep arrays alive.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & CO_OPTIMIZED
    is_shared = sys.getrefcount(variables) > 3  # the program has it too, as from `locals()`
    if is_copy and is_own and not is_shared and frame.f_trace is None:
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars:
            variables.pop(name, None)
    return values
