"""Tracers for strings, bytes and dates, and for the opaque objects that host calls return."""

from __future__ import annotations

import datetime
import operator
from functools import partial
from typing import Any, NamedTuple

from unigraph.class_cache import per_class
from unigraph.runner.host.tracers import Tracer
from unigraph.values import is_plain_type

VALUE_TYPES = frozenset((str, bytes, datetime.datetime, datetime.date, datetime.timedelta))
_DEEPEST = 16  # a container may hold itself
# Python looks these up in an object's class, so `__getattr__` never hears of them.
_SPECIAL_METHODS = [
    f"__{name}__"
    for names in (
        "len getitem setitem delitem contains iter next reversed",
        "call enter exit fspath",
    )
    for name in names.split()
]


class ValueTracer(Tracer):
    """A tracer for a string, bytes or a date. They are immutable, so methods can be recorded."""

    def combines_with(self, other: Any) -> bool:
        return is_plain_type(type(other))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.example, name):
            raise AttributeError(name)
        if callable(getattr(self.example, name)):
            return partial(self._call_method, name)
        return self.tracing.compute(operator.attrgetter(name), self)

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not all(map(is_computable, (*args, *kwargs.values()))):
            return getattr(self.tracing.specialize(self), name)(*args, **kwargs)
        return self.tracing.compute(_call, self, name, args, kwargs, may_fail=True)

    def __len__(self) -> int:
        return int(self.tracing.check(len, self))

    def __bool__(self) -> bool:
        return bool(self.tracing.check(bool, self))

    def __getitem__(self, index: Any) -> Any:
        index = self.tracing.specialized(index)
        return self.tracing.compute(operator.itemgetter(index), self, may_fail=True)

    def __contains__(self, part: Any) -> bool:
        return bool(self.tracing.compute(operator.contains, self, part))

    def __iter__(self) -> Any:
        return iter(self.tracing.specialize(self))


def _call(value: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(value, name)(*args, **kwargs)


def is_computable(value: Any, depth: int = 0) -> bool:
    """Return whether a script could make a value: it is plain, traced, or a container of those."""
    kind: type = type(value)
    if kind is dict and not all(map(is_plain_type, map(type, value))):
        return False
    if kind in (dict, list, tuple):
        items = value.values() if kind is dict else value
        return depth < _DEEPEST and all(is_computable(each, depth + 1) for each in items)
    return not issubclass(kind, Handle) if issubclass(kind, Tracer) else is_plain_type(kind)


class Unknown:
    """A `Handle`'s example value: only a class, since a capture never has the real object."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


class Method(NamedTuple):
    """A bound method of a `Handle`."""

    handle: Handle
    name: str

    def __call__(self, *_: Any, **__: Any) -> Any:
        """Refuse the capture. At a hooked site this is not reached, and a host call is recorded."""
        return self.handle.tracing.specialize(self.handle)


class Handle(Tracer):
    """A tracer for an opaque object that a host call returns, such as an open file.

    It can only be returned, or passed to other host calls.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.example.kind

    def __getattr__(self, name: str) -> Any:
        is_special = name.startswith("__")
        if is_special and not hasattr(self.example.kind, name):
            raise AttributeError(name)
        if is_special or not callable(getattr(self.example.kind, name, None)):
            self.tracing.specialize(self)
        return Method(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "example" in vars(self):
            self.tracing.specialize(self)
        vars(self)[name] = value

    def __bool__(self) -> bool:
        return bool(self.tracing.specialize(self))

    def __eq__(self, other: object) -> bool:
        return bool(self)

    def __ne__(self, other: object) -> bool:
        return bool(self)

    __hash__ = Tracer.__hash__


class Sealed(Handle):
    """A handle for an object among the arguments. Not even its methods can be looked up."""

    def __init__(self, tracing: Any, register: int, value: Unknown) -> None:
        for name, each in ("tracing", tracing), ("register", register), ("example", value):
            object.__setattr__(self, name, each)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self.tracing.specialize(self)

    def __setattr__(self, name: str, value: Any) -> None:
        self.tracing.specialize(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not hasattr(self.example.kind, name):
            raise AttributeError(name)
        return self.tracing.specialize(self)


@per_class
def sealed_type(kind: Any) -> type[Sealed]:
    return type(Sealed.__name__, (Sealed, handle_type(kind)), {})


@per_class
def handle_type(kind: Any) -> type[Handle]:
    """Return a class of handles with the special methods of `kind`, each of which refuses."""

    def refuse(self: Handle, *_: Any, **__: Any) -> Any:
        return self.tracing.specialize(self)

    names = (name for name in _SPECIAL_METHODS if hasattr(kind, name))
    return type(Handle.__name__, (Handle,), dict.fromkeys(names, refuse))
