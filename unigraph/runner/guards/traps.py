"""Makes other threads call a function before their next instruction.

From Python 3.12, `sys.monitoring` reports the code on their stacks, and any that they start. On
3.11 each is given a trace function, by `trap.c`, which passes its events on to the thread's own.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import cache, partial
from types import FrameType
from typing import Any

from unigraph.runner.guards import monitor
from unigraph.runner.guards.event_tool import tool
from unigraph.runner.guards.threads import has_gil, other_frames, stack_of

Callback = Callable[[FrameType], bool]
"""What a trapped thread calls with its innermost frame. It returns whether the trap stays."""


def set_traps(threads: Collection[int], callback: Callback, cleanup: ExitStack) -> bool:
    """Trap the threads with these ids until `cleanup` closes. Return whether that could be done.

    All traps share one callback, and one thread sets them. Threads that come into Python later call
    it too. On 3.11 a thread may still call it once afterwards.
    """
    if not has_gil():
        return False
    if tool.claim():
        cleanup.enter_context(tool.trapping(callback))
        # A thread may have called another function since its stack was read.
        while new := [each.f_code for each in _frames_of(threads) if not tool.traps(each.f_code)]:
            tool.trap(new)
        return True
    if not (extension := _extension()):
        return False
    extension.set_traps(set(threads), partial(_on_trace, callback))
    extension.watch_new_threads(True)
    cleanup.callback(extension.watch_new_threads, False)
    for frame in _frames_of(threads):
        _report_opcodes(frame, True)
    return True


def is_in_event(frame: FrameType | None) -> bool:
    """Return whether a thread is handling an event, after which one instruction runs untrapped."""
    return any(
        each.f_globals.get("__name__") in (__name__, monitor.__name__) for each in stack_of(frame)
    )


def _frames_of(threads: Collection[int]) -> Iterator[FrameType]:
    innermost = other_frames()
    return (frame for each in threads for frame in stack_of(innermost.get(each)))


@cache
def _extension() -> Any:
    try:
        return importlib.import_module("unigraph.runner.guards._trap")
    except ImportError:  # there was no compiler
        return None


def _on_trace(callback: Callback, frame: FrameType) -> bool:
    if callback(frame):
        return True
    for each in stack_of(frame):
        _report_opcodes(each, False)
    return False


def _report_opcodes(frame: FrameType, is_on: bool) -> None:
    if frame.f_trace is None:  # a debugger's frames report lines, and it expects no more
        frame.f_trace_opcodes = is_on
