"""The pieces of a snapshot. Each tells how it has changed, and can put itself back."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from unigraph.backend import Backend, Cell, Storage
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
