"""Holds Ctrl-C back while unigraph's own code runs, where it would leave a capture half made.

In the user's code it is raised at once, as always. So is a second one, after a second.
"""

from __future__ import annotations

import threading
import time

# The public pair wraps these in conversions to enums, which cost four times as much.
from _signal import getsignal, signal  # type: ignore[import-not-found]
from signal import SIGINT
from types import FrameType
from typing import Any

from unigraph.location import is_inside_unigraph

_PATIENCE = 1.0  # seconds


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

    def deliver(self) -> None:
        """Raise one that was held back. Call it only where an exception is safe."""
        if self._since is not None and threading.current_thread() is threading.main_thread():
            self._since = None
            self._usual(SIGINT, None)


shield = _Shield()
