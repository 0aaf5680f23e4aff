"""A snapshot of the state that a function can reach: to guard, to compare, and to put back."""

from __future__ import annotations

import re
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from operator import is_
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from unigraph.backend import Backend, Cell, Needs, Storage
from unigraph.backend.memory import Ranges
from unigraph.runner.report import Blocker
from unigraph.values import is_plain_type, same

MISSING: Any = object()
_REGISTRY = re.compile(r"\._(?:modules|parameters|buffers|sub_layers)\['([^']*)'\]")


def readable(path: str) -> str:
    """The path as people write it, without the dicts in which modules register their parts."""
    return _REGISTRY.sub(r".\1", path)


class Change(NamedTuple):
    path: str
    what: str

    def __str__(self) -> str:
        return f"{readable(self.path)} {self.what}"


def _rebound(path: str, old: Any, new: Any) -> Change:
    kinds: tuple[type, ...] = (type(old), type(new))
    if old is MISSING or new is MISSING:
        return Change(path, "was added" if old is MISSING else "was removed")
    return Change(path, "changed" if all(map(is_plain_type, kinds)) else "was replaced")


class Contents:
    """A dict, list, set or deque. `owner` is the class, where this is a class's namespace."""

    __slots__ = ("container", "items", "keys", "owner", "path", "step", "views")

    def __init__(self, path: str, container: Any, step: str = "[{!r}]", owner: Any = None) -> None:
        self.path, self.container, self.step, self.owner = path, container, step, owner
        if isinstance(container, dict | MappingProxyType):
            base: Any = next(
                each
                for each in (OrderedDict, dict, MappingProxyType)
                if isinstance(container, each)
            )
            self.views: tuple[Any, ...] = (base.values(container), base.keys(container))
        else:
            self.views = (container,)
        self.read()

    def read(self) -> None:
        self.items = list(self.views[0])
        self.keys = list(self.views[1]) if len(self.views) > 1 else None

    def path_to(self, position: int) -> str:
        key = position if self.keys is None else self.keys[position]
        kind: type = type(key)
        if kind is tuple or is_plain_type(kind):
            return self.path + self.step.format(key)
        return f"{self.path}[<{kind.__name__} {position}>]"  # printing an array would read it

    def change(self) -> Change | None:
        items = list(self.views[0])
        keys = None if self.keys is None else list(self.views[1])
        if len(items) != len(self.items):
            if keys is not None and self.step != "[{!r}]":
                odd = min(map(str, set(keys) ^ set(self.keys or ())))
                return Change(self.path + self.step.format(odd), "was added or removed")
            return Change(self.path, "grew" if len(items) > len(self.items) else "shrank")
        if keys is not None and not all(map(same, keys, self.keys or ())):
            return Change(self.path, "has other keys, or another order")
        for position, (old, new) in enumerate(zip(self.items, items, strict=True)):
            if not same(old, new):
                return _rebound(self.path_to(position), old, new)
        return None

    def rebindings(self) -> list[Change]:
        old, now = dict(zip(self.keys or (), self.items, strict=True)), self.container
        pairs = {key: (old.get(key, MISSING), now.get(key, MISSING)) for key in (*old, *now)}
        return [
            _rebound(self.path + self.step.format(key), *pair)
            for key, pair in pairs.items()
            if not same(*pair)
        ]

    def restore(self) -> None:
        container = self.container
        if self.owner is not None:
            saved = dict(zip(self.keys or (), self.items, strict=True))
            for name in set(container) - set(saved):
                delattr(self.owner, name)
            for name in [name for name in saved if container.get(name, MISSING) is not saved[name]]:
                setattr(self.owner, name, saved[name])
        elif self.keys is not None:
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            base.clear(container)
            for key, item in zip(self.keys, self.items, strict=True):
                base.__setitem__(container, key, item)
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(self.items)


class Seen(NamedTuple):
    cell: Cell
    value: Any

    def change(self) -> Change | None:
        now = self.cell.get()
        if self.cell.kind.endswith("random"):
            return None if now == self.value else Change(self.cell.name, "was drawn from or seeded")
        return None if same(self.value, now) else _rebound(self.cell.name, self.value, now)

    def restore(self) -> None:
        if self.cell.set is None:
            raise LookupError(self.cell.name)
        self.cell.set(self.value)


class DeviceArray(NamedTuple):
    path: str
    array: Any
    backend: Backend
    storage: Storage  # held, so that new memory cannot come at the old address
    read: Callable[[Any], object]
    fingerprint: object

    def change(self) -> Change | None:
        moved = self.read(self.array) != self.fingerprint
        return Change(self.path, "was moved, reshaped or retyped") if moved else None

    def restore(self) -> None:
        raise LookupError(self.path)


class HostArray(NamedTuple):
    path: str
    view: Callable[[], np.ndarray[Any, Any]]
    copy: np.ndarray[Any, Any]

    def change(self) -> Change | None:
        now, then = self.view(), self.copy
        alike = (now.shape, now.dtype) == (then.shape, then.dtype)
        return None if alike and now.tobytes() == then.tobytes() else Change(self.path, "changed")

    def restore(self) -> None:
        self.view()[...] = self.copy


class Instance(NamedTuple):
    """An object's class and namespace, either of which can be swapped."""

    path: str
    value: Any
    kind: type
    namespace: dict[str, Any]

    def change(self) -> Change | None:
        intact = type(self.value) is self.kind and vars(self.value) is self.namespace
        return None if intact else Change(self.path, "has another class or __dict__")

    def restore(self) -> None:
        object.__setattr__(self.value, "__class__", self.kind)
        object.__setattr__(self.value, "__dict__", self.namespace)


Record = Contents | Seen | DeviceArray | HostArray | Instance


class Snapshot:
    """Filled by `reach.walk`, which then calls `compile`."""

    def __init__(self) -> None:
        self.contents: list[Contents] = []
        self.instances: list[Instance] = []
        self.cells: list[Seen] = []
        self.arrays: list[DeviceArray] = []
        self.host_arrays: list[HostArray] = []
        self.unguarded: list[Seen] = []
        """Random states and exempt gradients: they move between calls, and that is no change."""
        self.ids: dict[int, Any] = {}
        """All that was reached. Each is held, or a new result could come to have its id."""
        self.names: set[str] = set()
        """What the user's reached code names."""
        self.reads_gradients = False
        self.gradient_owners: list[Any] = []
        self.eager_functions: dict[int, Any] = {}
        self.eager_names: set[str] = set()
        self.needs: list[Needs] = []
        self.blockers: list[Blocker] = []
        """What the walk met that cannot be guarded."""
        self.memory = Ranges()
        self.native_guards: Callable[[], bool] | None = None

    def compile(self) -> None:
        """Lay the containers out flat, so that checking them runs no Python code."""
        filled = [each for each in self.contents if each.items]
        self._flat = (
            [each.views[0] for each in self.contents],
            [len(each.items) for each in self.contents],
            [view for each in filled for view in each.views],
            [item for each in filled for item in chain(each.items, each.keys or ())],
        )
        self.memory = Ranges(each.storage.extent for each in self.arrays)
        self._objects = [each.value for each in self.instances]
        self._kinds = [each.kind for each in self.instances]
        self._namespaces = [each.namespace for each in self.instances]

    def holds(self) -> bool:
        if self.native_guards and self.native_guards():
            return True
        sized, lengths, views, items = self._flat
        if not (
            list(map(len, sized)) == lengths
            and all(map(is_, chain.from_iterable(views), items))
            and all(map(is_, map(type, self._objects), self._kinds))
            and all(map(is_, map(vars, self._objects), self._namespaces))
        ):
            if _first_change(chain(self.contents, self.instances)):
                return False
            for each in self.contents:  # only rebound to equal values
                each.read()
            self.compile()
        return not _first_change(chain(self.cells, self.arrays, self.host_arrays))

    def change(self) -> Change | None:
        return _first_change(self._guarded())

    def _guarded(self) -> Iterable[Record]:
        return chain(self.contents, self.instances, self.cells, self.arrays, self.host_arrays)

    def mark(self) -> list[Seen]:
        """The unguarded state as it is now, before a call."""
        return [Seen(each.cell, each.cell.get()) for each in self.unguarded]

    def change_since(self, mark: list[Seen]) -> Change | None:
        """What a call did to the host's state."""
        return self.change() or self.drawn_since(mark)

    def changes_since(self, mark: list[Seen]) -> list[Change]:
        """Every one, and each attribute apart."""
        drawn = (each for each in mark if each.cell.kind == "host_random")
        changes: list[Change] = []
        for each in chain(self._guarded(), drawn):
            if change := each.change():
                is_object = isinstance(each, Contents) and each.step == ".{}"
                changes += (each.rebindings() if is_object else []) or [change]  # type: ignore[union-attr]
        return changes

    def drawn_since(self, mark: list[Seen]) -> Change | None:
        return _first_change(each for each in mark if each.cell.kind == "host_random")

    def within_eager_reach(self, given: Container[int]) -> Snapshot | None:
        """The guarded state that eager functions name, or are `given`, if there is any."""
        names, part = self.eager_names, Snapshot()

        def is_named(path: str) -> bool:
            return not names.isdisjoint(re.findall(r"\w+", path))

        part.contents = [
            each
            for each in self.contents
            if id(each.container) in given
            or is_named(each.path)
            or (each.step == ".{}" and not each.owner and not names.isdisjoint(each.keys or ()))
        ]
        part.cells = [each for each in self.cells if is_named(each.cell.name)]
        part.host_arrays = list(self.host_arrays) if names else []
        part.compile()
        return part if part.contents or part.cells or part.host_arrays else None

    @contextmanager
    def substituted(self, swaps: dict[int, Any]) -> Iterator[None]:
        """Put other arrays, by id, wherever the state holds them."""
        with ExitStack() as undo:
            for cell in self._cells_holding_arrays() if swaps else ():
                old = cell.get()
                if cell.set and (new := _swapped(old, swaps)) is not old:
                    cell.set(new)
                    undo.callback(_put_back, cell, old, new)
            yield

    def _cells_holding_arrays(self) -> Iterator[Cell]:
        yield from (each.cell for each in self.cells)
        for each in self.contents:
            container = each.container
            kinds = (kind for kind in (dict, list, deque) if isinstance(container, kind))
            base: Any = next(kinds, None)
            for key in (each.keys or range(len(each.items))) if base else ():
                get = partial(container.get if base is dict else container.__getitem__, key)
                yield Cell(each.path, get, partial(base.__setitem__, container, key))

    @contextmanager
    def scrambled(self) -> Iterator[list[Seen]]:
        """For a capture, which draws nothing. Gives the random states that must not move."""
        saved = [each for each in self.mark() if each.cell.scramble]
        try:
            for each in saved:
                each.cell.scramble()  # type: ignore[misc]
            yield [Seen(each.cell, each.cell.get()) for each in saved]
        finally:
            for each in saved:
                each.restore()

    def guard_gradients(self, mark: list[Seen], is_used: Callable[[Any], bool]) -> bool:
        """Whether a capture has left the gradients alone. If not, they count from now on."""
        gradients = [each for each in mark if each.cell.kind == "gradient"]
        if not any(each.change() or is_used(each.value) for each in gradients):
            return True
        self.reads_gradients = True
        self.cells += (each for each in gradients if not each.cell.set)
        return False

    def restore(self, mark: list[Seen]) -> Change | None:
        """Put everything back. Gives what could not be, if anything."""
        lost = None
        for record in chain(self._guarded(), mark):
            if change := record.change():
                try:
                    record.restore()
                except (LookupError, AttributeError, TypeError, ValueError):
                    lost = lost or change
        return lost


def _first_change(records: Iterable[Record]) -> Change | None:
    for record in records:
        if change := record.change():
            return change
    return None


def _swapped(value: Any, swaps: dict[int, Any]) -> Any:
    if type(value) is weakref.ref and id(value()) in swaps:
        return weakref.ref(swaps[id(value())])
    if type(value) is not tuple:
        return swaps.get(id(value), value)
    items = tuple([_swapped(item, swaps) for item in value])
    return value if all(map(is_, items, value)) else items


def _put_back(cell: Cell, old: Any, new: Any) -> None:
    with suppress(IndexError):  # what the function has changed is found later
        if cell.set and cell.get() is new:
            cell.set(old)
