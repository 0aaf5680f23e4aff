"""A place in hooked code, which asks this thread's handler what to call there."""

from __future__ import annotations

import enum
import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from unigraph.capture.eager_calls import is_listening

Point = tuple[int, int]
"""A line and a column."""


class Span(NamedTuple):
    start: Point
    end: Point

    def covers(self, other: Span) -> bool:
        return self.start <= other.start and other.end <= self.end


class Handler(Protocol):
    def callee(self, site: Site, function: Any) -> Any:
        """Return what to call in place of a function."""

    def context(self, site: Site, manager: Any) -> Any:
        """Return what a `with` is to enter in place of a context manager."""


class _Thread(threading.local):
    handler: Handler | None = None


_thread = _Thread()


@contextmanager
def handling(handler: Handler | None) -> Iterator[None]:
    previous, _thread.handler = _thread.handler, handler
    try:
        yield
    finally:
        _thread.handler = previous


def _standing_for(function: Callable[..., Any]) -> Any:
    return property(lambda site: site[function])


def join(parts: tuple[str, ...]) -> str:
    return "".join(parts)


class Syntax(enum.Enum):
    CALL = enum.auto()
    TEXT = enum.auto()
    """An f-string, or a `%`."""
    SUBSCRIPT = enum.auto()
    WITH = enum.auto()


class Site:
    """A call, f-string, `%`, subscript or `with` in the source. It is a constant of hooked code."""

    def __init__(self, file: str, span: Span, syntax: Syntax, is_discarded: bool) -> None:
        self.file, self.span, self.syntax, self.is_discarded = file, span, syntax, is_discarded
        self.key: Hashable = file, span, syntax
        """Identifies the site across recompilations of its function."""
        self.callee: Span | None = None
        self.arguments: list[Point] = []
        """The start of each of a call's arguments that is a variable or an attribute."""
        self.is_optional = False
        """Whether it is left unhooked unless `rewrite.hook` is given its span."""
        self.takes_tracers = syntax is not Syntax.CALL
        """Whether it looks like a pure computation on its operands, as `float(x)` does."""

    def __getitem__(self, function: Any) -> Any:
        handler = _thread.handler
        # An eager function runs for real, and so do the hooked functions that it calls.
        return handler.callee(self, function) if handler and is_listening() else function

    def context(self, manager: Any) -> Any:
        handler = _thread.handler
        return handler.context(self, manager) if handler and is_listening() else manager

    format, join = _standing_for(format), _standing_for(join)
    str, repr, ascii = _standing_for(str), _standing_for(repr), _standing_for(ascii)
    mod, getitem = _standing_for(operator.mod), _standing_for(operator.getitem)
