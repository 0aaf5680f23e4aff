"""The kinds of guard. Each tells how its piece of state has changed, and can put that back."""

from __future__ import annotations

import enum
import gc
import re
import threading
from _abc import _get_dump  # type: ignore[import-not-found]  # nothing public lists a registry
from abc import get_cache_token
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from types import CodeType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple, Protocol

import numpy as np

from unigraph.backend import Backend, Cell, Storage
from unigraph.class_cache import per_class
from unigraph.runner.hooks.rewrite import original_of
from unigraph.values import is_plain_type, same


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING: Any = _Missing.MISSING
MOVING_REMEDY = "Update device arrays in place, and change other state outside the function"
_REGISTRY = re.compile(r"\._(?:modules|parameters|buffers|sub_layers)\['([^']*)'\]")


def readable(path: str) -> str:
    """The path as people write it, without the dicts in which modules register their parts."""
    return _REGISTRY.sub(r".\1", path)


def namespace_of(value: Any) -> dict[str, Any] | None:
    """An object's `__dict__`, read without running any of its code."""
    kind: type = type(value)
    getter = _dict_getter(kind)
    return getter(value) if getter else None


@per_class
def _dict_getter(kind: type) -> Callable[[Any], dict[str, Any]] | None:
    members = (type.__getattribute__(base, "__dict__").get("__dict__") for base in kind.__mro__)
    slots = (each for each in members if type(each) in (GetSetDescriptorType, MemberDescriptorType))
    return next((each.__get__ for each in slots), None)


class Change(NamedTuple):
    path: str
    what: str
    frees: bool = False
    """Whether the state has let go of an object, or of memory."""
    remedy: str = MOVING_REMEDY

    def __str__(self) -> str:
        return f"{readable(self.path)} {self.what}"


def _rebound(path: str, old: Any, new: Any) -> Change:
    kinds: tuple[type, ...] = (type(old), type(new))
    if old is MISSING:
        return Change(path, "was added")
    how = "changed" if all(map(is_plain_type, kinds)) else "was replaced"
    return Change(path, "was removed" if new is MISSING else how, not is_plain_type(kinds[0]))


class ContainerGuard:
    """A dict, list, set or deque: its length, its order and each item."""

    __slots__ = ("container", "items", "keys", "path", "views")

    def __init__(self, path: str, container: Any) -> None:
        self.path, self.container = path, container
        if issubclass(type(container), dict):
            base: Any = OrderedDict if issubclass(type(container), OrderedDict) else dict
            self.views: tuple[Any, ...] = (base.values(container), base.keys(container))
        else:
            self.views = (container,)
        self.refresh()

    def refresh(self) -> None:
        self.items = list(self.views[0])
        self.keys = list(self.views[1]) if len(self.views) > 1 else None

    def path_to(self, position: int) -> str:
        return item_path(self.path, position if self.keys is None else self.keys[position])

    def change(self) -> Change | None:
        return next(self.changes(), None)

    def changes(self) -> Iterator[Change]:
        items = list(self.views[0])
        if len(items) != len(self.items):
            has_shrunk = len(items) < len(self.items)
            yield Change(self.path, "shrank" if has_shrunk else "grew", has_shrunk)
        elif self.keys is not None and not all(map(same, list(self.views[1]), self.keys)):
            yield Change(self.path, "has other keys, or another order", True)
        else:
            for position, (old, new) in enumerate(zip(self.items, items, strict=True)):
                if not same(old, new):
                    yield _rebound(self.path_to(position), old, new)

    def restore(self) -> None:
        container = self.container
        if self.keys is not None:
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            base.clear(container)
            for key, item in zip(self.keys, self.items, strict=True):
                base.__setitem__(container, key, item)
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(self.items)


class EmptyGuard(NamedTuple):
    """A dict or set that should be empty."""

    path: str
    container: Any

    def change(self) -> Change | None:
        return Change(self.path, "grew") if self.container else None

    def restore(self) -> None:
        self.container.clear()


def item_path(path: str, key: Any) -> str:
    kind: type = type(key)
    return f"{path}[{key!r}]" if is_plain_type(kind) else f"{path}[<{kind.__name__}>]"


class NamespaceGuard:
    """Some entries of a dict: an object's attributes, a class's members, or a module's globals.

    `expected` has those that count. With `counts`, so does any other for which that is true, and
    `keys` are all that the dict had. `owner` is the class, which alone can change its members.
    """

    __slots__ = ("counts", "expected", "keys", "namespace", "owner", "prefix")

    def __init__(
        self,
        prefix: str,
        namespace: dict[Any, Any],
        counts: Callable[[Any, Any], bool] | None = None,
        owner: type | None = None,
    ) -> None:
        self.prefix, self.namespace, self.counts, self.owner = prefix, namespace, counts, owner
        self.expected: dict[Any, Any] = {}
        self.keys = tuple(dict.keys(namespace)) if counts else None

    def refresh(self) -> None:
        self.expected = {key: dict.get(self.namespace, key, MISSING) for key in self.expected}
        self.keys = None if self.keys is None else tuple(dict.keys(self.namespace))

    def path_to(self, key: Any) -> str:
        return self.prefix + key if type(key) is str else item_path(self.prefix[:-1], key)

    def _moved(self) -> Iterator[tuple[Any, Any, Any]]:
        for key, old in self.expected.items():
            if not same(old, new := dict.get(self.namespace, key, MISSING)):
                yield key, old, new
        if self.counts and tuple(dict.keys(self.namespace)) != self.keys:
            known = set(self.keys or ())
            for key, new in list(dict.items(self.namespace)):
                if key not in known and self.counts(key, new):
                    yield key, MISSING, new

    def changed_keys(self) -> list[Any]:
        return [key for key, _, _ in self._moved()]

    def changes(self) -> Iterator[Change]:
        return (_rebound(self.path_to(key), old, new) for key, old, new in self._moved())

    def change(self) -> Change | None:
        return next(self.changes(), None)

    def restore(self, keys: Container[Any] | None = None) -> None:
        """Put back these keys, or all."""
        base: Any = type if self.owner else dict
        target = self.owner or self.namespace
        for key, old, _ in [each for each in self._moved() if keys is None or each[0] in keys]:
            if old is MISSING:
                (base.__delattr__ if self.owner else base.__delitem__)(target, key)
            else:
                (base.__setattr__ if self.owner else base.__setitem__)(target, key, old)


def table_of(cache: Any) -> dict[Any, Any]:
    """Return an `lru_cache`'s table. A bounded one refers to its keys and results before that."""
    held = (each for each in reversed(gc.get_referents(cache)) if each is not vars(cache))
    return next(each for each in held if type(each) is dict)


class CacheGuard(NamespaceGuard):
    """The table of an `lru_cache`, whose results may be state, such as a session's buffer."""

    __slots__ = ("_cache",)

    def __init__(self, prefix: str, table: dict[Any, Any], cache: Any) -> None:
        super().__init__(prefix, table)
        self.expected, self._cache = dict(table), cache

    def restore(self, keys: Container[Any] | None = None) -> None:
        """Take out what a discarded capture has added, and keep the rest if that can be done.

        A bounded cache also has its links in a C list, and can only be emptied. So a capture stops
        as the cached function starts, before there is anything to add.
        """
        table, expected = self.namespace, self.expected
        if len(table) == len(expected) and not self.change():
            return
        if self._cache.cache_info().maxsize:
            self._cache.cache_clear()
        else:
            table.clear()
            table.update(expected)


class FunctionGuard(NamedTuple):
    function: Any
    code: CodeType
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None

    def change(self) -> Change | None:
        function = self.function
        now = original_of(function.__code__), function.__defaults__, function.__kwdefaults__
        intact = all(map(same, now, self[1:]))
        return None if intact else Change(function.__name__, "has other code or defaults")

    def restore(self) -> None:
        function = self.function
        function.__code__, function.__defaults__, function.__kwdefaults__ = self[1:]


class ValueGuard(NamedTuple):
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


class ArrayGuard(NamedTuple):
    path: str
    array: Any
    backend: Backend
    storage: Storage  # held, so that new memory cannot come at the old address
    read: Callable[[Any], object]
    fingerprint: object

    def change(self) -> Change | None:
        moved = self.read(self.array) != self.fingerprint
        return Change(self.path, "was moved, reshaped or retyped", True) if moved else None

    def restore(self) -> None:
        self.backend.semantics.restore_flags(self.array, self.fingerprint)
        if not self.storage.extent.start:
            self.backend.semantics.vacate(self.storage)
        if self.change():
            raise LookupError(self.path)


class HostArrayGuard(NamedTuple):
    path: str
    view: Callable[[], np.ndarray[Any, Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    contents: bytes

    @classmethod
    def of(cls, path: str, view: Callable[[], np.ndarray[Any, Any]]) -> HostArrayGuard:
        now = view()
        return cls(path, view, now.shape, now.dtype, now.tobytes())

    def change(self) -> Change | None:
        now: Any = self.view()
        is_alike = now.shape == self.shape and now.dtype == self.dtype
        # Unlike `==`, `startswith` takes the array's memory as it is, and so spares a copy.
        is_intact = is_alike and self.contents.startswith(np.ascontiguousarray(now))  # type: ignore[arg-type]
        return None if is_intact else Change(self.path, "changed")

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.ndarray(self.shape, self.dtype, self.contents)

    def restore(self) -> None:
        self.view()[...] = self.array


class InstanceGuard(NamedTuple):
    """An object's class and namespace, either of which can be swapped."""

    path: str
    value: Any
    kind: type
    namespace: dict[str, Any]

    def change(self) -> Change | None:
        intact = type(self.value) is self.kind and namespace_of(self.value) is self.namespace
        return None if intact else Change(self.path, "has another class or __dict__")

    def restore(self) -> None:
        object.__setattr__(self.value, "__class__", self.kind)
        object.__setattr__(self.value, "__dict__", self.namespace)


class Guard(Protocol):
    def change(self) -> Change | None: ...

    def restore(self) -> None: ...


class IteratorGuard:
    """A call may not advance it. Where `position` cannot tell, any call is taken to."""

    def __init__(self, path: str, position: Callable[[], object] | None) -> None:
        self.path, self.position = path, position
        self.was_resumed = False
        self.refresh()

    def refresh(self) -> None:
        self._start = self.position() if self.position else None

    def change(self) -> Change | None:
        is_still = self.position and self.position() == self._start and not self.was_resumed
        how = "was advanced" if self.position else "may have been advanced"
        remedy = "Take the next item outside the function, and pass it in"
        return None if is_still else Change(f"the iterator {self.path}", how, remedy=remedy)

    def restore(self) -> None:
        raise LookupError(self.path)


class ThreadLocalGuard:
    """The attributes that count, as the calling thread has them."""

    def __init__(
        self, path: str, local: threading.local, counts: Callable[[Any, Any], bool]
    ) -> None:
        self._path, self._local, self._counts = path, local, counts
        self.before = dict(self._namespace())

    def _namespace(self) -> dict[str, Any]:
        return threading.local.__getattribute__(self._local, "__dict__")  # type: ignore[no-any-return]

    def _moved(self) -> Iterator[tuple[str, Any, Any]]:
        now = self._namespace()
        for name, value in (self.before | now).items():
            old, new = self.before.get(name, MISSING), now.get(name, MISSING)
            if not same(old, new) and self._counts(name, value):
                yield name, old, new

    def change(self) -> Change | None:
        changes = (_rebound(f"{self._path}.{name}", *pair) for name, *pair in self._moved())
        return next(changes, None)

    def restore(self) -> None:
        for name, old, _ in list(self._moved()):
            self._namespace()[name] = old
            if old is MISSING:
                del self._namespace()[name]


class EvictionGuard:
    """The results of a bounded `lru_cache`. It reuses its links, so its table does not tell."""

    def __init__(self, path: str, cache: Any, is_order_seen: bool) -> None:
        self._path, self.cache, self.table = path, cache, table_of(cache)
        self.is_order_seen = is_order_seen
        """Whether the program could tell which result goes next, so that hits have to replay."""
        self._held, self._misses = gc.get_referents(cache), cache.cache_info().misses

    def change(self) -> Change | None:
        if (misses := self.cache.cache_info().misses) != self._misses:
            if not set(map(id, gc.get_referents(self.cache))).issuperset(map(id, self._held)):
                return Change(f"a result in {self._path}'s cache", "was dropped", True)
            self._misses = misses
        return None

    def restore(self) -> None:
        """It is computed again when it is needed."""


class RegistryGuard:
    """The classes that `register` has made subclasses of an abstract one, or of its subclasses."""

    def __init__(self, kind: type) -> None:
        self._kind, self._token, self._registered = kind, get_cache_token(), _registered(kind)

    def change(self) -> Change | None:
        if (token := get_cache_token()) != self._token:  # it counts every class's registrations
            if _registered(self._kind) != self._registered:
                return Change(self._kind.__name__, "has another class registered")
            self._token = token
        return None

    def restore(self) -> None:
        """It stays, since registering a class again does nothing."""


def _registered(kind: type) -> set[object]:
    own: set[object] = _get_dump(kind)[0]
    return own.union(*map(_registered, type.__subclasses__(kind)))
