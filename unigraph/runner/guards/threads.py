"""Tells where the process's other threads are, and whether they are running."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from unigraph.location import is_framework, is_library
from unigraph.runner.guards import origin

has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)
"""Whether the GIL is on, without which it is unsafe to read another thread's frames."""

_IMPORTERS = ("importlib", "_frozen_importlib", "_frozen_importlib_external")
_FINALIZERS = ("weakref", "_weakrefset", "torch.utils.weak")
_START = threading.Thread.start.__code__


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


def entry_of(frame: FrameType | None) -> FrameType | None:
    """Return the outermost frame of a stack."""
    return [None, *stack_of(frame)][-1]


def position_of(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti


def is_starting_thread() -> bool:
    """Return whether a thread is being started. It has no frame yet, and so can get no trap."""
    if any(each.f_code is _START for top in other_frames().values() for each in stack_of(top)):
        return True
    return any(each.ident is None for each in threading.enumerate())


def only_synchronizes(frame: FrameType) -> bool:
    """Return whether a frame takes Python's own locks, and touches none of the program's state.

    A thread's `run` does touch it, if its target is written in C.
    """
    is_locking = frame.f_globals.get("__name__") in ("threading", "queue")
    return is_locking and frame.f_code.co_name != "run"


def may_have_lock(innermost: FrameType) -> bool:
    """Return whether a thread may have a lock of unigraph's, of `logging` or of an import.

    A whole program may run inside a graphed function or an import, so those count only until they
    call the user's own code. No capture needs a lock that they keep for that long.
    """
    is_in_library = True
    for frame in stack_of(innermost):
        module = frame.f_globals.get("__name__")
        package = origin.package_of(module)
        if package == "logging":
            return True
        if is_in_library and (origin.is_own(module) or package in _IMPORTERS):
            return True
        is_in_library = is_in_library and origin.is_third_party(module)
    return False


def awaits_backward(frame: FrameType) -> bool:
    """Return whether an innermost frame has called a framework's engine, which has threads."""
    module = frame.f_globals.get("__name__")
    return is_framework(module) and not origin.is_own(module) and "backward" in frame.f_code.co_name


def is_foreign(thread: int) -> bool:
    """Return whether a thread was started without `threading`, as those of C code are."""
    entry = entry_of(sys._getframe(1) if thread == threading.get_ident() else frame_of(thread))
    is_usual = not entry or entry.f_globals.get("__name__") == threading.__name__
    return not (is_usual or thread == threading.main_thread().ident)


def only_finalizes(frame: FrameType) -> bool:
    """Return whether a thread is in a weak reference's callback, and in no code of the user's."""
    modules = [each.f_globals.get("__name__") for each in stack_of(frame)]
    return modules[-1] in _FINALIZERS and all(map(is_library, modules))


def is_running(native_id: int | None) -> bool:
    """Return whether the system has a thread running or ready to, and not blocked."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"S"
    except (OSError, IndexError):
        return False
