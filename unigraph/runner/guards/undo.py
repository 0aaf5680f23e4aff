"""Undoes what a discarded capture wrote to Python's state, and keeps what other threads wrote.

The guards show what has changed, but not who changed it. With no other thread, the capture did.
Otherwise a change counts as the capture's if the code that it ran has a write that fits. So after
`x / s.temperature`, a new `temperature` is another thread's, and after `s.cache[step] = y`, a new
item of `cache` is the capture's own.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from types import BuiltinFunctionType, CellType, CodeType, MethodWrapperType
from typing import Any

import numpy as np

from unigraph import trees
from unigraph.runner.guards.bytecode import reads_of
from unigraph.runner.guards.cells import attribute_of
from unigraph.runner.guards.guard import (
    MISSING,
    ArrayGuard,
    Change,
    ContainerGuard,
    EmptyGuard,
    FunctionGuard,
    Guard,
    HostArrayGuard,
    InstanceGuard,
    NamespaceGuard,
    ValueGuard,
)
from unigraph.runner.guards.guard_set import put_back
from unigraph.runner.guards.sites import ANY, Held, Instance, Write, sites_of
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.walk import GRADIENT_NAMES, Walk, has_other_threads
from unigraph.values import Traced, same

_CONTAINERS = (dict, list, set, deque, tuple)
_ARRAY_ATTRIBUTES = ("data", "requires_grad", "stop_gradient", "shape", "strides", "dtype")
_BOUND = (BuiltinFunctionType, MethodWrapperType)


def undo(walk: Walk, mark: Iterable[Guard]) -> Change | None:
    """Put back the capture's own changes. Return one that could not be put back, if any."""
    own, lost = OwnWrites(walk), None
    if own.are_all:
        return walk.guards.restore(mark)
    for guard in reversed([*walk.guards, *mark]):  # of two for one thing, the first is older
        if change := guard.change():
            if type(guard) is NamespaceGuard:
                _undo_attributes(guard, own)
            elif isinstance(guard, ContainerGuard | EmptyGuard):
                _undo_items(guard, own)
            elif own.may_explain(guard) and not put_back(guard):
                lost = lost or change
    return lost


def _undo_attributes(guard: NamespaceGuard, own: OwnWrites) -> None:
    is_open = bool(guard.counts and guard.counts(MISSING, None))
    keys = guard.changed_keys()
    guard.restore([key for key in keys if own.may_set(guard.namespace, key, is_open)])


def _undo_items(guard: ContainerGuard | EmptyGuard, own: OwnWrites) -> None:
    """Undo a dict key by key, and any other container as a whole."""
    table = guard.container
    if isinstance(table, dict):
        base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
        keys, items = (guard.keys, guard.items) if type(guard) is ContainerGuard else ((), ())
        old, new = dict(zip(keys or (), items, strict=True)), dict(dict.items(table))
        moved = [k for k in old | new if not same(old.get(k, MISSING), new.get(k, MISSING))]
        ours = [key for key in moved if own.may_change(table, key)]
        for key in ours:
            if key in old:
                base.__setitem__(table, key, old[key])
            else:
                base.pop(table, key, None)
        if len(ours) < len(moved) or not any(key in old for key in ours or old):
            return  # otherwise its order may be left to undo
    if guard.change() and own.may_change(table, ANY):
        guard.restore()


class OwnWrites:
    """Tells whether the code that a walk has seen could have made a change. In doubt, it could."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._guards = walk, walk.guards

    @cached_property
    def are_all(self) -> bool:
        """Whether every change counts as its own: it was alone, or ran unknown native code."""
        is_alone = not (self._walk.had_other_threads or has_other_threads())
        return is_alone or not self._guards.foreign <= self._guards.usage.guests

    def may_rebind(self, slot: Slot) -> bool:
        if _has_tracer(slot.get()) or self.are_all:
            return True
        if isinstance(slot.holder, CellType):
            return slot.path.rpartition(" ")[2] in self._stored
        return self.may_set(slot.holder, slot.key, is_open=True)

    def may_set(self, namespace: dict[Any, Any], key: Any, is_open: bool) -> bool:
        """For an attribute or a global. `is_open` is whether code uses its dict as a whole."""
        if key in self._stored or _has_tracer(dict.get(namespace, key)):
            return True
        if id(namespace) in self._held_by_callables:
            return True
        kind = self._classes.get(id(namespace))
        for write, targets in self._writes:
            if write.method == "__setattr__":
                fits = type(write.target) is not Instance or not kind or _is_a(kind, write.target)
            else:
                may_reach = is_open or targets is not None or write.key is not ANY
                fits = may_reach and _fits(write, targets, namespace, key)
            if fits:
                return True
        return False

    def may_change(self, container: Any, key: Any) -> bool:
        """For a container's item, or with `ANY`, for any part of it."""
        if key is not ANY and (key in self._stored or _has_tracer(dict.get(container, key))):
            return True  # a dict may also serve as its own attributes
        if isinstance(container, defaultdict) or id(container) in self._held_by_callables:
            return True
        return any(_fits(write, targets, container, key) for write, targets in self._writes)

    def may_explain(self, guard: Guard) -> bool:
        """For a guard that is put back as a whole."""
        stored, names = self._stored, self._guards.usage.names
        if isinstance(guard, ValueGuard):
            if guard.cell.kind == "gradient":
                return not GRADIENT_NAMES.isdisjoint(names)
            name = attribute_of(guard.cell)
            is_set = any(write.method == "__setattr__" for write, _ in self._writes)
            return not name or name in stored or (is_set and name != guard.cell.name)
        if isinstance(guard, FunctionGuard):
            return not stored.isdisjoint(("__code__", "__defaults__", "__kwdefaults__"))
        if isinstance(guard, InstanceGuard):
            return not stored.isdisjoint(("__class__", "__dict__"))
        if isinstance(guard, ArrayGuard):
            methods = (each for each in self._array_methods() if each is ANY or each[:2] != "__")
            return any(methods) or not stored.isdisjoint(_ARRAY_ATTRIBUTES)
        if isinstance(guard, HostArrayGuard):
            is_given = any("out" in reads_of(each).names for each in self._code)
            is_given |= np.ufunc in map(type, self._guards.ids.values())  # `out` may go by position
            is_set = not stored.isdisjoint((*_ARRAY_ATTRIBUTES, "flat", "real", "imag", "value"))
            return is_given or is_set or any(self._array_methods())
        return True

    def _array_methods(self) -> Iterator[Any]:
        """Yield the methods by which the code may write to some array, or to a view of one."""
        for write, targets in self._writes:
            if targets is None:
                is_containers = any(hasattr(each, str(write.method)) for each in (dict, set, deque))
                if not is_containers or write.method[:2] == "__":
                    yield write.method
            elif any(_may_be_array(each, write.method) for each in targets):
                yield write.method

    @cached_property
    def _code(self) -> list[CodeType]:
        return list(self._guards.usage.code.values())

    @cached_property
    def _stored(self) -> set[str]:
        return {name for each in self._code for name in sites_of(each).stored}

    @cached_property
    def _classes(self) -> dict[int, type]:
        """The class of each object, by the id of its attributes."""
        return {id(each.namespace): each.kind for each in self._guards.instances}

    @cached_property
    def _held_by_callables(self) -> set[int]:
        """The ids of objects that a call may write unnamed, as after `push = log.append`."""
        reached = self._guards.ids.values()
        owners = (each.__self__ for each in reached if type(each) in _BOUND)
        partials = (each for each in reached if type(each) is partial)
        return {*map(id, owners), *(id(given) for each in partials for given in each.args)}

    @cached_property
    def _writes(self) -> list[tuple[Write, list[Any] | None]]:
        """Each write, with the objects that it may go to, where those are known."""
        named = self._by_name()
        writes = {write for each in self._code for write in sites_of(each).writes}
        return [(each, _targets_of(each.target, named)) for each in writes]

    def _by_name(self) -> dict[Any, list[Any]]:
        """Return the state's objects by their names, but for names that the code itself binds."""
        guards, named = self._guards, defaultdict(list)
        pairs = [pair for each in guards.namespaces for pair in each.expected.items()]
        for each in guards.containers:
            pairs += zip(each.keys or (), each.items, strict=False)
        pairs += ((attribute_of(cell), value) for cell, value in guards.values)
        bound = self._stored.union(*map(_bound_in, self._code), ["__dict__"])
        for name, value in pairs:
            if type(name) is str and name not in bound and value is not MISSING:
                named[name].append(value)
        return named


def _bound_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the code's own cells, and its keywords, which may become attributes."""
    yield from code.co_cellvars
    for constant in code.co_consts:
        if type(constant) is tuple:
            yield from (each for each in constant if type(each) is str)


def _targets_of(target: Held | Instance | None, named: dict[Any, list[Any]]) -> list[Any] | None:
    if type(target) is not Held or not (found := named.get(target.name)):
        return None
    for _ in range(target.depth):
        if not all(type(each) in (*_CONTAINERS, OrderedDict) for each in found):
            return None
        found = [item for e in found for item in list(e.values() if isinstance(e, dict) else e)]
    return None if any(map(_stands_for_others, found)) else found


def _stands_for_others(value: Any) -> bool:
    """Whether a write through it goes elsewhere, as through a property or with `list.append`."""
    kind: type = type(value)
    return issubclass(kind, (type, *weakref.ProxyTypes)) or hasattr(kind, "__get__")


def _fits(write: Write, targets: list[Any] | None, container: Any, key: Any) -> bool:
    kind: type = type(container)
    if write.method == "__setattr__":
        return kind is not dict and issubclass(kind, dict)  # its items may be its attributes
    if not (write.method is ANY or hasattr(kind, write.method)):
        return False
    if type(write.target) is Instance:
        return _is_a(kind, write.target)
    if targets is not None:
        return any(each is container for each in targets) and _is_key(write, key)
    return write.method != "__init__" and _is_key(write, key)


def _may_be_array(target: Any, method: Any) -> bool:
    kind: type = type(target)
    return not issubclass(kind, _CONTAINERS) and (method is ANY or hasattr(kind, method))


def _is_key(write: Write, key: Any) -> bool:
    return write.key is ANY or key is ANY or bool(write.key == key)


def _is_a(kind: type, instance: Instance) -> bool:
    return any(base.__qualname__ == instance.kind for base in kind.__mro__)


def _has_tracer(value: Any) -> bool:
    flattener = trees.Flattener()
    flattener.add(value)
    return any(issubclass(type(each), Traced) for each in flattener.leaves)
