"""Holds signals back where their handlers would do harm.

`shield` holds Ctrl-C back while unigraph's own code runs, where it would leave a capture half made.
In the user's code it is raised at once, as always. So is a second one, after a second.

`signals_held` makes the program's own handlers wait for the end of a capture.
"""

from __future__ import annotations

import sys
import threading
import time

# The public pair wraps these in conversions to enums, which cost four times as much.
from _signal import getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from signal import SIGINT, default_int_handler, valid_signals
from types import FrameType
from typing import Any

from unigraph.location import is_inside_unigraph

_PATIENCE = 1.0  # seconds
_SIGNALS = tuple(map(int, valid_signals()))


class _Shield:
    """A reentrant context manager. Python gives signals to the main thread alone."""

    def __init__(self) -> None:
        self._depth = 0
        self._usual: Any = None
        self._since: float | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            if not self._depth and callable(usual := getsignal(SIGINT)):
                self._usual = self._usual if usual is self else usual
                signal(SIGINT, self)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth -= 1
            if not self._depth:
                handler: object = getsignal(SIGINT)
                if handler is self:
                    signal(SIGINT, self._usual)
                self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_insisting = self._since is not None and time.monotonic() > self._since + _PATIENCE
        if self._depth and is_inside_unigraph(frame) and not is_insisting:
            self._since = self._since or time.monotonic()
        else:
            self._since = None
            self._usual(number, frame)

    def only_interrupts(self, handler: object) -> bool:
        """Return whether a handler is Python's own for Ctrl-C, with or without the shield."""
        return (self._usual if handler is self else handler) is default_int_handler

    def deliver(self) -> None:
        """Raise one that was held back. Call it only where an exception is safe."""
        if self._since is not None and threading.current_thread() is threading.main_thread():
            self._since = None
            self._usual(SIGINT, None)


shield = _Shield()


@contextmanager
def signals_held() -> Iterator[None]:
    """Run the program's signal handlers after the block, as Python does after a long call into C.

    Inside a capture a handler would find stand-ins in the state, its operators would be recorded,
    and its writes would be undone. A second Ctrl-C, after a second, does not wait.
    """
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: getsignal(number) for number in _SIGNALS * is_main}
    handlers = {n: e for n, e in found.items() if callable(e) and not shield.only_interrupts(e)}
    waiting: list[tuple[int, float]] = []

    def hold(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if any(each == number == SIGINT and now > since + _PATIENCE for each, since in waiting):
            handlers[number](number, frame)
        else:
            waiting.append((number, now))

    def put_back(number: int) -> None:
        if getsignal(number) is hold:
            signal(number, handlers[number])

    def deliver() -> None:
        with ExitStack() as calls:  # which goes on after a handler that raises
            for number, _ in reversed(waiting):
                calls.callback(handlers[number], number, sys._getframe())

    with ExitStack() as stack:
        stack.callback(deliver)
        for number in handlers:
            stack.callback(put_back, number)
            signal(number, hold)
        yield
