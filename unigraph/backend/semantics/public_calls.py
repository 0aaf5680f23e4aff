"""What the core needs to list a framework's public calls, and replay them at other sizes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol


class CallKind(enum.Enum):
    """What a public call is for, as far as its name tells."""

    WORK = enum.auto()
    VIEW = enum.auto()
    """If it gives a view at one size then it does so at all, and reads no element."""
    STORE = enum.auto()
    """It writes elements of its first argument, and reads none of them."""
    LAYOUT = enum.auto()
    """It asks about an array's shape or type, which a copy would share."""
    NUMBER = enum.auto()
    """It reads one element, and may return a tracer for it."""
    READ = enum.auto()
    """It reads values, and has to return them plain."""
    UNLISTABLE = enum.auto()


class Audit(NamedTuple):
    """What an operator is about to do, below a public call."""

    writes: Collection[int]
    """The `memory_of` each array that it writes."""
    relabels: bool
    """Whether it changes those arrays' layouts, and not their elements."""
    needs_host: bool
    obstacle: str | None
    """Why it must not run in a dry run, if so."""


class PublicCall(Protocol):
    """The core's side of watching public calls."""

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any], kind: CallKind) -> Any:
        """Make the call, and return what its caller is to get."""


class PublicCalls:
    """The part of `Semantics` for sizes that change. Without it, each size is a signature."""

    lists_calls: ClassVar[bool] = False

    def watch_calls(self, call: PublicCall) -> AbstractContextManager[object]:
        """Hand each public call to `call`, but not those that it makes in turn."""
        return nullcontext()

    def size_tracer_members(self) -> Mapping[str, object]:
        """Return the methods that a tracer needs, for a public call to accept it as a size."""
        return {}

    def capturing_calls(self) -> AbstractContextManager[object]:
        """Surround listed calls that are captured with no watcher."""
        return nullcontext()

    def sparing_caches(self) -> AbstractContextManager[object]:
        """Surround that whole capture, so that the caller's cached casts outlast it."""
        return nullcontext()

    def traits_of(self, value: Any) -> Hashable:
        """Return all but the sizes of an array that a listing can take; or else None."""
        return None

    def form_of(self, value: Any) -> Hashable:
        """Return an array's shape, strides and type; or None for any other value."""
        return None

    def form_test(self, form: Any) -> Callable[[Any], bool]:
        """Return a test of whether an array has a form. Each replay makes it for every step."""
        return lambda array: bool(self.form_of(array) == form)

    def is_graphable(self, array: Any) -> bool:
        """Return whether an array has memory on the device, which a graph can be given."""
        return False

    def memory_of(self, array: Any) -> int:
        """Return a number that an array shares with its views, and with no other live array."""
        raise NotImplementedError

    def have_same_bits(self, one: Any, other: Any) -> bool:
        """Return whether two values are arrays with one layout and the same elements."""
        return False

    def blank_of(self, array: Any) -> Callable[[], Any] | None:
        """Return what allocates an array with the same layout, if this one is packed."""
        return None

    def fill(self, blank: Any, array: Any) -> object:
        """Copy an array into one that `blank_of` has made."""
        raise NotImplementedError

    def conformer(self, array: Any) -> Callable[[Any], Any]:
        """Return what views an array of the same form with this one's strides."""
        raise NotImplementedError
