"""Reads the state that one write could change, and then tells what it has changed.

Each reading is a few flat lists, so taking it and finding it unchanged run no Python loop.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from unigraph.backend import Cell
from unigraph.runner.guards import cells
from unigraph.runner.guards.edits import (
    Overwrite,
    Rebinding,
    Refill,
    Reordering,
    are_same,
    set_item,
)
from unigraph.runner.guards.guard import MISSING, CacheGuard, HostArrayGuard, namespace_of
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.sites import ANY, SET_ATTRIBUTE, Write
from unigraph.runner.guards.slot import Slot

Edit = Rebinding | Reordering | Refill | Overwrite
Reading = Callable[[], Iterator[Edit]]
"""Yields what has changed since it was taken."""


class _Group:
    """Containers of one class."""

    def __init__(self) -> None:
        self.filled: list[Any] = []
        self.empty: list[Any] = []
        """The containers that the guards found empty, as most of a model's are."""


class Reach:
    """A call's guarded state and carried slots, sorted by the writes that can change them."""

    def __init__(self, guards: GuardSet) -> None:
        self._guards, self._counts = guards, (0, 0, 0, 0)
        self._groups: defaultdict[type, _Group] = defaultdict(_Group)
        self._met: set[int] = set()
        self._owners: dict[int, type | None] = {}
        self._cells: defaultdict[Any, list[tuple[tuple[int, Any], Cell]]] = defaultdict(list)
        self.has_defaults = False
        """Whether there is a dict that a subscript may fill."""

    def add_slots(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot.grows and type(items := slot.get()) is list:
                self._add(items)  # for a capture that goes on after its stand-ins were taken back
            if isinstance(slot.holder, dict):
                self._add(slot.holder)
            else:
                name = slot.path.rpartition(" ")[2]
                self._cells[name].append((slot.identity, cells.closure(name, slot.holder)))

    def update(self) -> None:
        """Take in what the guards have gained."""
        guards = self._guards
        lists: Any = guards.containers, guards.empties, guards.namespaces, guards.values
        counts: Any = tuple(map(len, lists))
        if counts == self._counts:
            return
        containers, empties, namespaces, values = (
            each[count:] for each, count in zip(lists, self._counts, strict=True)
        )
        self._counts = counts
        for each in containers:
            self._add(each.container)
        for each in empties:
            self._add(each, is_empty=True)
        for each in namespaces:
            if type(each) is not CacheGuard:
                self._add(each.namespace)
                self._owners[id(each.namespace)] = each.owner
        for cell, _ in values:
            if name := cells.attribute_of(cell):
                self._cells[name].append(((id(cell), None), cell))

    def _add(self, container: Any, is_empty: bool = False) -> None:
        if id(container) not in self._met:
            self._met.add(id(container))
            group = self._groups[kind := type(container)]
            (group.empty if is_empty else group.filled).append(container)
            self.has_defaults |= issubclass(kind, defaultdict)

    def _groups_of(self, target: Any) -> dict[type, _Group]:
        """Return the containers that a write to an object could change without running its code."""
        if _is_vague(target):
            return self._groups
        groups: defaultdict[type, _Group] = defaultdict(_Group)
        for key, each in {id(each): each for each in (target, namespace_of(target))}.items():
            if key in self._met:
                groups[type(each)].filled.append(each)
        return groups

    def _cells_for(self, write: Write, target: Any) -> Iterable[tuple[tuple[int, Any], Cell]]:
        """Return the cells that a write could change. A computed name means only its target's."""
        if write.method not in (SET_ATTRIBUTE, ANY):
            return ()
        if write.key is not ANY:
            return self._cells.get(write.key, ())
        every = chain(*self._cells.values())
        if write.method is ANY or _is_vague(target):
            return every
        return [each for each in every if cells.holder_of(each[1]) is target]

    def read(self, write: Write, target: Any, with_arrays: bool) -> list[Reading]:
        """Take readings of all that a write could change. Its `target` may be MISSING."""
        _, method, key, _ = write
        readings = []
        for kind, group in self._groups_of(target).items():
            if not _takes(kind, method):
                continue
            if (
                issubclass(kind, dict)
                and key is not ANY
                and method in (SET_ATTRIBUTE, "__setitem__")
            ):
                readings.append(self._read_key(group.filled.copy(), write))
            else:
                readings.append(self._read_whole(kind, group.filled.copy(), write))
            if group.empty:
                readings.append(self._read_empty(kind, group.empty.copy(), write))
        named = self._cells_for(write, target)
        readings += (partial(_cell_edits, *each, each[1].get(), write) for each in named)
        is_part = method == SET_ATTRIBUTE and key in ("flat", "real", "imag", "value")
        may_fill = method is ANY or (method != SET_ATTRIBUTE and hasattr(np.ndarray, method))
        for each in self._guards.host_arrays if with_arrays and (is_part or may_fill) else ():
            readings.append(partial(_array_edits, HostArrayGuard.of(each.path, each.view)))
        return readings

    def _read_key(self, tables: list[Any], write: Write) -> Reading:
        def values() -> list[Any]:
            return list(map(dict.get, tables, repeat(write.key), repeat(MISSING)))

        def edits() -> Iterator[Edit]:
            if not are_same(before, after := values()):
                for table, old, new in zip(tables, before, after, strict=True):
                    if old is not new:
                        yield self._rebinding(table, write.key, old, new, write)

        before = values()
        return edits

    def _read_whole(self, kind: type, containers: list[Any], write: Write) -> Reading:
        # A subclass's own methods are left alone, since they may be anyone's code.
        base: Any = next(e for e in kind.__mro__ if e.__module__ in ("builtins", "collections"))
        base = dict if issubclass(kind, dict) and not issubclass(kind, OrderedDict) else base
        views = (base.values, base.keys) if issubclass(kind, dict) else (base.__iter__,)

        def contents() -> tuple[list[int], list[list[Any]]]:
            flat = [chain.from_iterable(map(view, containers)) for view in views]
            lengths, *parts = map(list, (map(base.__len__, containers), *flat))  # in one step
            return lengths, parts

        def edits() -> Iterator[Edit]:
            lengths, parts = after = contents()
            if lengths != before[0] or not all(map(are_same, parts, before[1])):
                for each, old, new in zip(containers, _split(*before), _split(*after), strict=True):
                    yield from self._edits(each, old, new, write)

        before = contents()
        return edits

    def _read_empty(self, kind: type, containers: list[Any], write: Write) -> Reading:
        if any(containers):
            return self._read_whole(kind, containers, write)

        def edits() -> Iterator[Edit]:
            for each in filter(None, containers):
                new = [list(each.values()), list(each)] if kind is not set else [list(each)]
                yield from self._edits(each, [[]] * len(new), new, write)

        return edits

    def _edits(
        self, container: Any, before: list[list[Any]], after: list[list[Any]], write: Write
    ) -> Iterator[Edit]:
        if all(map(are_same, before, after)):
            return
        if len(before) == 1:
            yield Refill(container, before[0], after[0])
            return
        old, new = (dict(zip(keys, values, strict=True)) for values, keys in (before, after))
        if not are_same(before[1], after[1][: len(old)]) and not self._owners.get(id(container)):
            yield Reordering(container, before[1])
        for key in old | new:
            if (then := old.get(key, MISSING)) is not (now := new.get(key, MISSING)):
                yield self._rebinding(container, key, then, now, write)

    def _rebinding(self, table: Any, key: Any, old: Any, new: Any, write: Write) -> Rebinding:
        get = partial(dict.get, table, key, MISSING)
        put = partial(set_item, table, self._owners.get(id(table)), key)
        return Rebinding((id(table), key), get, put, old, new, write.sign)


def _is_vague(target: Any) -> bool:
    """Return whether a write to this target could change any object."""
    return target is MISSING or issubclass(type(target), (type, *weakref.ProxyTypes))


def _takes(kind: type, method: Any) -> bool:
    return (
        issubclass(kind, dict)
        if method == SET_ATTRIBUTE
        else method is ANY or hasattr(kind, method)
    )


def _split(lengths: list[int], parts: list[list[Any]]) -> Iterator[list[list[Any]]]:
    start = 0
    for length in lengths:
        yield [each[start : start + length] for each in parts]
        start += length


def _cell_edits(place: tuple[int, Any], cell: Cell, before: Any, write: Write) -> Iterator[Edit]:
    if cell.set and (after := cell.get()) is not before:
        yield Rebinding(place, cell.get, cell.set, before, after, write.sign)


def _array_edits(before: HostArrayGuard) -> Iterator[Edit]:
    if before.change():
        yield Overwrite(before.view, before.array, before.view().copy())
