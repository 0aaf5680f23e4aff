"""Stands in for a framework's shape, while some of its sizes are tracers."""

from __future__ import annotations

from functools import cache
from typing import Any, NoReturn


class Shape(tuple[Any, ...]):
    """A shape with tracers in it. The framework's own class would take their plain values."""

    __slots__ = ()
    original: type

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.original

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return type(self)(item) if type(index) is slice else item

    def __add__(self, other: Any) -> Any:
        return type(self)((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return type(self)((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Any:
        return type(self)(tuple.__mul__(self, count))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return repr(self.original(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original(self), name) if hasattr(self.original, name) else _lack(name)


def _lack(name: str) -> NoReturn:
    raise AttributeError(name)


@cache
def shape_like(kind: type) -> type:
    """Return the class that stands in for a framework's class of shapes."""
    members = {"original": kind, "__slots__": ()}
    return tuple if kind is tuple else type(kind.__name__, (Shape,), members)
