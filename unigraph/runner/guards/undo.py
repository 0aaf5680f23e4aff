"""Undoes what a discarded capture wrote to Python's state, and keeps what other threads wrote.

With no other thread, every change that the guards show is the capture's. Otherwise its journal has
the writes to attributes, containers and host arrays. For the rest, such as a function's defaults, a
change counts as the capture's if the code that it ran could have made it. Other threads
wait if the code names gradients, or may write a container unnamed.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, partial
from itertools import islice
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, ModuleType
from typing import Any

from unigraph.runner.guards.cells import attribute_of
from unigraph.runner.guards.guard import (
    ArrayGuard,
    CacheGuard,
    Change,
    ContainerGuard,
    EmptyGuard,
    FunctionGuard,
    Guard,
    HostArrayGuard,
    InstanceGuard,
    NamespaceGuard,
    ValueGuard,
    namespace_of,
)
from unigraph.runner.guards.guard_set import GuardSet, put_back
from unigraph.runner.guards.sites import FUNCTIONS, METHODS, is_in_place_name, sites_of
from unigraph.runner.guards.walk import GRADIENT_NAMES, Walk

_ARRAY_ATTRIBUTES = ("data", "requires_grad", "stop_gradient", "shape", "strides", "dtype")
_ARRAY_FUNCTIONS = ("resize", "set_value", "swap_tensors")
_IN_C = (BuiltinFunctionType, MethodWrapperType, MethodDescriptorType)
_WRITERS = frozenset((*METHODS, *FUNCTIONS, "setattr"))


def undo(walk: Walk, mark: Iterable[Guard]) -> Change | None:
    """Put back the capture's own changes. Return one that could not be put back, if any."""
    if not walk.had_other_threads:
        return walk.guards.restore(mark)
    if walk.journal:
        walk.journal.undo()
    unlogged, lost = _UnloggedWrites(walk.guards), None
    for guard in reversed([*walk.guards, *mark]):  # of two for one thing, the first is older
        if (change := guard.change()) and unlogged.may_explain(guard) and not put_back(guard):
            lost = lost or change
    return lost


def hold_for_unlogged(walk: Walk, start: int = 0) -> bool:
    """Hold other threads if their writes could pass for the capture's. Return False if it cannot.

    `start` is how many of the guarded objects earlier calls have covered.
    """
    guards = walk.guards
    owners = () if GRADIENT_NAMES.isdisjoint(guards.usage.names) else guards.gradient_owners
    new = islice(reversed(guards.ids.values()), len(guards.ids) - start)
    return not (owners or _held_by_writers(new)) or walk.hold.begin()


def _held_by_writers(values: Iterable[Any]) -> set[int]:
    """Return the ids of objects that a call may write unnamed, as after `push = log.append`."""
    held: list[Any] = []
    for each in values:
        function, given = (each.func, each.args) if type(each) is partial else (each, ())
        if type(function) in _IN_C and function.__name__ in _WRITERS:
            owner = getattr(function, "__self__", None)  # a function's is its module
            held += None if type(owner) is ModuleType else owner, *given[:1]
    return {id(e) for each in held for e in (each, namespace_of(each)) if e is not None}


class _UnloggedWrites:
    """Tells whether a call's code could have made a change that no journal would have."""

    def __init__(self, guards: GuardSet) -> None:
        self._guards = guards

    def may_explain(self, guard: Guard) -> bool:
        stored, names = self._stored, self._guards.usage.names
        if isinstance(guard, ContainerGuard | EmptyGuard):
            return id(guard.container) in self._held_by_writers
        if isinstance(guard, NamespaceGuard):
            return type(guard) is CacheGuard or id(guard.namespace) in self._held_by_writers
        if isinstance(guard, HostArrayGuard):
            return id(getattr(guard.view, "args", [None])[-1]) in self._held_by_writers
        if isinstance(guard, ValueGuard):
            cell = guard.cell
            if cell.kind == "gradient":
                return not GRADIENT_NAMES.isdisjoint(names)
            if name := attribute_of(cell):
                return name in ("__class__", "__dict__") and name in stored
            return not any(cell is each for each in self._guards.usage.settings.values())
        if isinstance(guard, FunctionGuard):
            return not stored.isdisjoint(("__code__", "__defaults__", "__kwdefaults__"))
        if isinstance(guard, InstanceGuard):
            return not stored.isdisjoint(("__class__", "__dict__"))
        if isinstance(guard, ArrayGuard):
            is_in_place = any(map(is_in_place_name, names))
            is_named = not names.isdisjoint(_ARRAY_FUNCTIONS)
            return is_in_place or is_named or not stored.isdisjoint(_ARRAY_ATTRIBUTES)
        return True

    @cached_property
    def _stored(self) -> set[str]:
        return {name for each in self._guards.usage.code.values() for name in sites_of(each).stored}

    @cached_property
    def _held_by_writers(self) -> set[int]:
        return _held_by_writers(self._guards.ids.values())
