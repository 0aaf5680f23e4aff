"""Tells where the process's other threads are, and whether they are running."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from unigraph.location import is_framework
from unigraph.runner.guards import origin

has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)
"""Whether the GIL is on, without which it is unsafe to read another thread's frames."""


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def other_frames() -> dict[int, FrameType]:
    """Return each other thread's innermost frame.

    The caller's own would be in a cycle with the result, and so keep all their variables alive.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def frame_of(thread: int) -> FrameType | None:
    return other_frames().get(thread)


def awaits_backward(frame: FrameType) -> bool:
    """Return whether an innermost frame has called a framework's engine, which has threads."""
    module = frame.f_globals.get("__name__")
    return is_framework(module) and not origin.is_own(module) and "backward" in frame.f_code.co_name


def is_engines_thread() -> bool:
    """Return whether the calling thread was started without `threading`, as autograd's are."""
    *_, outermost = stack_of(sys._getframe(1))
    is_main = threading.get_ident() == threading.main_thread().ident
    return not is_main and outermost.f_globals.get("__name__") != threading.__name__


def is_running(native_id: int | None) -> bool:
    """Return whether the system has a thread running or ready to, and not blocked."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"S"
    except (OSError, IndexError):
        return False
