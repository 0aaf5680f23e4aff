"""A call that has an effect and no device work, such as `print`. Each replay makes it once.

To a capture it is an eager function. Its arguments are made again for each replay: tracers from
the frame, containers anew, and device arrays as copies. What it returns goes into a register.
"""

from __future__ import annotations

import enum
import sys
import threading
import time
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.runner.guards.instructions import is_guarded
from unigraph.runner.guards.origin import package_of
from unigraph.runner.hooks.relay import relay_of
from unigraph.runner.hooks.site import Site, Syntax
from unigraph.runner.host.script import Frame
from unigraph.runner.host.value_tracers import Method
from unigraph.runner.replay.kept_containers import Contents
from unigraph.runner.replay.stalls import waiting_since
from unigraph.values import BOUND_TYPES

LOCKS = (type(threading.Lock()), type(threading.RLock()))
# Their calls are how threads tell each other that state is ready.
_SIGNALLING = frozenset(
    ("thread", "threading", "queue", "multiprocessing", "concurrent", "asyncio")
)
_TELLING = frozenset(("put", "put_nowait", "task_done", "set", "notify", "notify_all", "submit"))
_MOST_FRAMES = 8  # that a callee can tell apart, as by `stacklevel`


class Bracket(enum.Enum):
    """What a call does to its object, if that has to be undone when the function fails."""

    ENTERS = enum.auto()
    LEAVES = enum.auto()


class InReplay(NamedTuple):
    """The first argument of a `HostCall` that a replay makes, with that replay's registers."""

    frame: Frame


class MadeArguments(NamedTuple):
    """What one replay has made for a host call: its object and arguments, and their leaves."""

    arguments: Any
    leaves: list[Any]


class Edited(Exception):
    """Raised if a host call has changed a container that it was given. `args` has them all."""


class HostCall:
    """One call at a site, flattened so that each replay can make it with its own arguments."""

    def __init__(
        self,
        site: Site,
        callee: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        state: Container[int],
        frames: Sequence[FrameType],
    ) -> None:
        """`state` has the ids of the objects that outlive the call. `frames` lead to it."""
        self.site, self._relay = site, relay_of(frames[:_MOST_FRAMES])
        owner, self.method = _parts_of(callee)
        kind = owner.__class__
        self.function = getattr(kind, self.method, None) if self.method else callee
        self.__qualname__ = f"{kind.__name__}.{self.method}" if self.method else _name_of(callee)
        self.lock = owner if type(owner) in LOCKS else None
        is_paired = self.lock or site.syntax is Syntax.WITH
        self.bracket = _BRACKETS.get(self.method) if is_paired else None
        homes = kind.__mro__ if self.method else [callee]
        packages = {package_of(getattr(each, "__module__", None)).lstrip("_") for each in homes}
        self.is_signal = not _SIGNALLING.isdisjoint(packages)
        """Whether other threads may go on after it, or it may wait for them."""
        only_tells = self.bracket is Bracket.LEAVES or self.method in _TELLING
        self.listens = self.is_signal and not only_tells
        """Whether the function may rely, after it, on what other threads have done."""
        self.has_handler = any(map(is_guarded, frames))
        """Whether the function has a handler or a cleanup for an error from it."""
        self.is_discarded = site.is_discarded or self.bracket is Bracket.LEAVES
        self.sees_gradients = True
        """Whether the gradients so far have to be put in place for it."""
        flattener = trees.Flattener(state)
        self._build = trees.builder(flattener.add((owner, args, kwargs)))
        self.leaves, self.containers = flattener.leaves, flattener.containers
        """The leaves and containers of its receiver or callee, and then of its arguments."""
        self._real: tuple[Any, ...] = callee, args, kwargs
        self.register: int | None = None
        """The register that takes its result."""
        self.gives: type | None = None
        """The class of its result, if a capture has only a `Handle` for that."""
        self.fed: list[tuple[int, Callable[[Frame], Any]]] = []
        """The leaves that each replay makes from its frame, by position."""
        self.copied: list[tuple[int, Callable[[Any], Any]]] = []
        """The leaves that each replay copies from the step's device arrays, in their order."""
        self.dropped: list[int] = []
        """The registers to clear before the call, so that a dropped file closes as in eager."""
        self.given_register: int | None = None
        """The register that takes each replay's `MadeArguments`, if the callee may keep them."""
        self.entered: int | None = None
        """The register of the open locks and `with` blocks, if the call enters or leaves one."""
        self._state, self._may_be_edited = state, False

    def forget_arguments(self) -> None:
        """Keep only what replays need, once a capture has said how to make the leaves."""
        for at, _ in (*self.fed, *self.copied):
            self.leaves[at] = None
        self._may_be_edited = bool(self.site.arguments and self.containers[1:])
        self._real, self.containers = (), []

    def __call__(self, replay: InReplay | None = None, *arrays: Any) -> Any:
        """Make the call as it was written; or a replay's, which returns nothing."""
        if replay is None:
            return self._relay(*self._real)
        frame, leaves = replay.frame, self.leaves.copy()
        for register in self.dropped:
            frame[register] = None
        for at, make in self.fed:
            leaves[at] = make(frame)
        for (at, copy), array in zip(self.copied, arrays, strict=True):
            leaves[at] = copy(array)
        owner, args, kwargs = made = self._build(leaves)
        if self.given_register is not None:
            frame[self.given_register] = MadeArguments(made, leaves)
        given = _contents_of(made, self._state) if self._may_be_edited else ()
        if self.bracket is Bracket.LEAVES and self.entered is not None:
            frame[self.entered] = _without(frame[self.entered], owner)
        result = self._timed(getattr(owner, self.method) if self.method else owner, args, kwargs)
        has_entered = self.bracket is Bracket.ENTERS and not (self.lock and result is False)
        if has_entered and self.entered is not None:
            frame[self.entered] += (owner,)
        if self.register is not None:
            frame[self.register] = result
        if given and not all(contents.are_in(each) for each, contents in given):
            raise Edited(*(each for each, _ in given))
        return None

    def _timed(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        waiting_since[thread := threading.get_ident()] = time.perf_counter()
        try:
            return self._relay(callee, args, kwargs)
        finally:
            waiting_since.pop(thread, None)


_BRACKETS: dict[str | None, Bracket] = {
    **dict.fromkeys(("__enter__", "acquire"), Bracket.ENTERS),
    **dict.fromkeys(("__exit__", "release"), Bracket.LEAVES),
}


def leave_all(frame: Frame, register: int | None) -> None:
    """Leave the locks and files that a replay has entered, as the exception in flight would."""
    if register is not None and frame:
        entered, frame[register] = frame[register], ()
        with ExitStack() as stack:
            for each in entered:
                stack.callback(type(each).__exit__, each, *sys.exc_info())


def _parts_of(callee: Any) -> tuple[Any, str | None]:
    """Return a method's object and its name, or any other callable and None."""
    if type(callee) is Method:
        return callee
    owner = callee.__self__ if type(callee) in BOUND_TYPES else None
    if owner is None or issubclass(type(owner), ModuleType):
        return callee, None
    name = getattr(callee, "__name__", "")
    return (owner, name) if getattr(owner, name, None) == callee else (callee, None)


def _name_of(callee: Any) -> str:
    return str(getattr(callee, "__name__", None) or type(callee).__name__)


def _contents_of(value: Any, state: Container[int]) -> list[tuple[Any, Contents]]:
    flattener = trees.Flattener(state)
    flattener.add(value)
    return [(each, Contents.of(each)) for each in flattener.containers]


def _without(entered: tuple[Any, ...], left: Any) -> tuple[Any, ...]:
    found = [at for at, each in enumerate(entered) if each is left]
    return entered[: found[-1]] + entered[found[-1] + 1 :] if found else entered
