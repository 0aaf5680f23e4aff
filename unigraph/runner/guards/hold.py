"""Makes all other threads wait while the state is not what the program made it.

A capture of `self.total = self.total + x` puts a stand-in in `self.total`. So it first sets a trap
for each other thread. One that wakes meanwhile waits until the real array is back. To the program,
that is as if it had not been scheduled. A thread that sleeps throughout does nothing.

A thread that waits must have no lock that the holder needs. So a hold first lets threads leave
unigraph, `logging` and imports, while the state is still real. Should the holder wait for one all
the same, that thread takes the holder's writes back, and all go on. If the writes cannot be taken
back, all go on too, and the holder's call raises.

A framework's own thread may work for the holder, as autograd's does in a captured backward. Such a
helper waits only until the holder is in a backward, or in any other long call. Any other thread
that C code has made waits like the rest, but takes the writes back sooner, as C may well await it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from unigraph.backend import Semantics
from unigraph.backend.capture_lock import capture_lock
from unigraph.errors import CaptureError
from unigraph.location import is_library
from unigraph.runner.guards.threads import (
    awaits_backward,
    entry_of,
    frame_of,
    has_gil,
    is_foreign,
    is_running,
    is_starting_thread,
    may_have_lock,
    only_finalizes,
    only_synchronizes,
    other_frames,
    position_of,
    stack_of,
)
from unigraph.runner.guards.traps import is_in_event, set_traps
from unigraph.runner.policy import thresholds

_POLL = 0.01  # seconds
_holds: list[Hold] = []
os.register_at_fork(after_in_child=_holds.clear)


class BrokenHoldError(CaptureError):
    """Other threads had to go on while the state was not what the program made it."""


class Hold:
    """Holds the other threads, from `begin` until it is closed. It has `capture_lock` meanwhile."""

    def __init__(self) -> None:
        self._holder, self._native_id = threading.get_ident(), threading.get_native_id()
        self._cleanup, self._is_over = ExitStack(), threading.Event()
        self._trapped: dict[int, FrameType | None] = {}  # with each thread's outermost frame
        self._caught: set[int] = set()  # that have met their trap since the hold began
        self._waiting: set[int] = set()
        self._helpers: set[int] = set()
        self._is_settling = self._is_awaiting = self._has_failed = False
        self._giving_way = threading.Lock()
        self._on_return: Callable[[], None] | None = None
        self.is_in_use = False
        self.is_logged = True
        """Whether `take_back` covers all that the holder may write."""
        self.take_back: Callable[[], bool] | None = None
        """Undoes the logged writes, on a waiting thread; or does nothing, and returns False."""
        self.has_given_way = False
        """Whether the holder's writes were taken back, since it seemed to wait for a thread."""
        self.was_broken = False
        """Whether threads have run while the holder's writes stood."""

    def begin(self, patience: float | None = None, is_logged: bool = False) -> bool:
        """Hold the threads unless it does already, and return whether all of them could be.

        They get `patience` seconds to come to a place where they can wait. What the caller is about
        to write `is_logged` if `take_back` will undo it.
        """
        self.is_logged &= is_logged
        if self.is_in_use or self._has_failed:
            return self.is_in_use
        self.close()  # in case it has given way
        deadline = time.monotonic() + (patience or thresholds.SETTLING_SECONDS)
        self._cleanup.enter_context(capture_lock)  # or a thread could be held in its own capture
        self._is_over, self._caught, self._is_settling = threading.Event(), set(), True
        _holds.append(self)
        if self._settle(deadline):
            self._is_settling = False
            self.is_in_use = self._trap(deadline)
        if not self.is_in_use:
            self._has_failed = True
            self.close()
        return self.is_in_use

    def await_operators(self, matters: Callable[[FrameType], bool] = bool) -> bool:
        """Wait for the threads' long calls, which need no GIL, and return whether they end.

        `matters` picks among them, by a thread's innermost frame.
        """
        deadline = time.monotonic() + thresholds.SETTLING_SECONDS
        self._is_awaiting = True
        parked = {each for each, frame in other_frames().items() if only_synchronizes(frame)}
        busy = [each for each in self._trapped if each not in parked]
        while (busy := self._busy_among(busy, matters)) and time.monotonic() < deadline:
            pass
        self._is_awaiting = False
        return not busy

    def trap_holder(self, callback: Callable[[], None]) -> bool:
        """Have the holder make a call before its next instruction, and return whether it will."""
        if is_in_event(frame_of(self._holder)):
            return False
        self._on_return = callback
        return set_traps([self._holder], _on_trap, self._cleanup)

    def close(self) -> None:
        self.is_in_use = False
        if self in _holds:
            _holds.remove(self)
        self._is_over.set()
        self._trapped, self._on_return = {}, None
        self._cleanup.close()

    @contextmanager
    def closed_after(self, work: str) -> Iterator[Hold]:
        """Close it after the block, and raise if it was broken. `work` names the block."""
        try:
            yield self
        finally:
            self.close()
            if self.was_broken:
                raise BrokenHoldError(
                    f"{work} could not keep other threads waiting, so they may have read values "
                    "that were not to last, or lost writes. If the function waits for another "
                    "thread, do that outside it, or in a ug.eager function."
                )

    def _settle(self, deadline: float) -> bool:
        """Let the threads that may have a lock run until they are rid of it, or fall asleep."""
        last = None
        while True:
            if (new := self._add_threads()) and not set_traps(new, _on_trap, self._cleanup):
                return False
            if not (places := self._places_with_locks()):
                return True
            # One that waits for the GIL sleeps too, but then some other thread is running.
            if places == last and not any(map(_is_running, self._trapped.keys() - self._waiting)):
                return True
            if time.monotonic() > deadline:
                return False
            last = places
            time.sleep(_POLL / 10)

    def _add_threads(self) -> set[int]:
        """Take note of the threads that are new, and return them."""
        new = _others() - self._trapped.keys()
        frames = other_frames() if has_gil() else {}
        self._trapped = self._trapped | {each: entry_of(frames.get(each)) for each in new}
        return new

    def _places_with_locks(self) -> dict[int, object]:
        awake, frames = self._trapped.keys() - self._waiting, other_frames().items()
        return {e: position_of(frame) for e, frame in frames if e in awake and may_have_lock(frame)}

    def _trap(self, deadline: float) -> bool:
        """Trap each thread where it is now, and return whether that could be done."""
        while True:
            is_late = is_starting_thread() or any(map(self._may_slip, self._trapped))
            new = self._add_threads()
            if not set_traps(self._trapped, _on_trap, self._cleanup) and self._trapped:
                return False
            if not (new or is_late):
                return True
            if is_late and time.monotonic() > deadline:
                return False
            if is_late:
                time.sleep(_POLL / 10)

    def _may_slip(self, thread: int) -> bool:
        """Return whether a thread is yet to meet its trap, and will first run an instruction."""
        is_caught = thread in self._caught or thread in self._waiting
        return not is_caught and is_in_event(frame_of(thread))

    def _busy_among(self, threads: list[int], matters: Callable[[FrameType], bool]) -> list[int]:
        """Return the threads that are busy at one of two looks, as an operator may pause."""
        if not threads:
            return []
        busy = {each for each in threads if self._is_busy(each, matters)}
        time.sleep(_POLL / 10)
        return [each for each in threads if each in busy or self._is_busy(each, matters)]

    def _is_busy(self, thread: int, matters: Callable[[FrameType], bool]) -> bool:
        """Return whether a thread may be inside an operator, or a backward that can go on."""
        if not (frame := frame_of(thread)) or thread in self._waiting:
            return False
        if awaits_backward(frame):  # the engine runs a device's nodes one at a time
            return not is_foreign(self._holder)
        return _is_running(thread) and matters(frame)

    # On the other threads

    def _on_trap(self, thread: int, frame: FrameType) -> bool:
        """Wait if need be, and return whether the trap is to stay."""
        is_over = self._is_over
        if thread == self._holder and (callback := self._on_return):
            with self._giving_way:  # which the other thread has until the writes are back
                self._on_return = None
            callback()
        if thread == self._holder or thread in self._helpers or is_over.is_set():
            return False
        if self._is_settling:
            if thread not in self._trapped or may_have_lock(frame):
                return True
        else:
            self._caught.add(thread)
        if only_synchronizes(frame):
            return True
        is_from_c = is_foreign(thread)
        if not (is_from_c or thread in self._trapped):
            return False
        is_helper = is_from_c and self._may_help(thread, frame)
        if is_from_c and not is_helper and only_finalizes(frame):
            return True
        if not self._wait(thread, is_over, is_helper):
            self._give_way(is_over)
        elif is_helper:
            if self._shares_engine() and not self._is_awaiting:  # so it may run the other's hooks
                self._give_way(is_over, only_if_undone=True)
            self._helpers.add(thread)
        return False

    def _give_way(self, is_over: threading.Event, only_if_undone: bool = False) -> None:
        """Let all threads go on, after taking the holder's writes back if that can be done."""
        with self._giving_way:
            if is_over.is_set():
                return
            place, is_undone, is_kept = self._progress(), False, False
            try:
                is_undone = bool(self.is_logged and self.take_back and self.take_back())
                is_kept = only_if_undone and not is_undone
            finally:
                if not is_kept:
                    self.is_in_use, self.has_given_way = False, True
                    self.was_broken |= not is_undone or self._progress() != place
                    is_over.set()

    def _may_help(self, thread: int, frame: FrameType) -> bool:
        """Return whether a thread of C's is a framework's, on which the holder's call may depend.

        It is not if it has been in one call of the program's since before the hold, unless that
        may be a hook in another thread's backward.
        """
        entry = entry_of(frame)
        if not (entry and any(test(entry, self._native_id) for test in Semantics.worker_tests)):
            return False
        is_new = entry is not self._trapped.get(thread)
        return is_new or is_library(entry.f_globals.get("__name__")) or self._has_other_backward()

    def _has_other_backward(self) -> bool:
        return any(awaits_backward(f) for each, f in other_frames().items() if each != self._holder)

    def _needs_helpers(self, stalled: float) -> bool:
        """Return whether the holder, in one call for `stalled` seconds, may be waiting for them."""
        if self._is_awaiting or any(map(awaits_backward, stack_of(frame_of(self._holder)))):
            return True
        return stalled > thresholds.HELPER_SECONDS and not self._shares_engine()

    def _shares_engine(self) -> bool:
        """Return whether another thread is in a backward, and not one that the holder serves."""
        return self._has_other_backward() and not is_foreign(self._holder)

    def _wait(self, thread: int, is_over: threading.Event, is_helper: bool) -> bool:
        """Return True once the thread may go on, or False once all have to, whatever they see."""
        moved = awake = time.monotonic()
        deadline = moved + thresholds.LONGEST_HOLD_SECONDS  # the holder may be spinning
        last, stalled, is_from_c = None, 0.0, is_foreign(thread)
        self._waiting.add(thread)
        try:
            while not ((is_helper and self._needs_helpers(stalled)) or is_over.wait(_POLL)):
                place, now = self._progress(), time.monotonic()
                if place != last:
                    last, moved, awake = place, now, now
                elif is_running(self._native_id):
                    awake = now
                stalled = now - moved
                is_asleep = now - awake > thresholds.CALLBACK_SECONDS  # and not compiling
                if is_from_c and (is_asleep or stalled > thresholds.DEADLOCK_SECONDS):
                    self._give_way(is_over, only_if_undone=True)
                if now > min(awake + thresholds.DEADLOCK_SECONDS, deadline):
                    return is_over.is_set()
            return True
        finally:
            self._waiting.discard(thread)

    def _progress(self) -> list[object]:
        """Return where the holder and its helpers are."""
        frames = other_frames()
        return [position_of(frames[e]) for e in (self._holder, *self._helpers) if e in frames]


def _on_trap(frame: FrameType) -> bool:
    thread, stays = threading.get_ident(), False
    for each in _holds.copy():
        stays |= each._on_trap(thread, frame)
    return stays


def has_other_threads() -> bool:
    return threading.active_count() > 1 or bool(_others())


def _others() -> set[int]:
    return set(other_frames())


def _is_running(thread: int) -> bool:
    return any(is_running(each.native_id) for each in threading.enumerate() if each.ident == thread)
