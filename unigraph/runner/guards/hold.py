"""Makes other threads wait while state that they can reach is not what the program made it.

A capture of `self.total = self.total + x` puts a stand-in in `self.total`. So it first sets a trap
for each other thread. A reporter that wakes meanwhile finds that it can reach `self`, and waits
until the real array is back. To the program, that is as if it had not been scheduled. A thread that
cannot reach the state goes on at full speed, and one that sleeps throughout does nothing.

Only threads that are already inside Python code get a trap. That leaves out autograd's thread,
which a captured backward waits for. That thread makes captures too, as of a module's backward.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from unigraph.runner.guards import origin
from unigraph.runner.guards.reachability import Search, Targets
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.threads import (
    awaits_backward,
    frame_of,
    is_engines_thread,
    is_running,
    other_frames,
    stack_of,
)
from unigraph.runner.guards.traps import is_in_event, set_traps
from unigraph.runner.policy import thresholds

_POLL = 0.01  # seconds
# How many events a thread searches at. A blocking call's result is in no variable at the first.
_LOOKS = 16
_WITH_LOCKS = frozenset(
    ("concurrent", "contextlib", "importlib", "_frozen_importlib", "logging", "queue", "threading")
)
_holds: list[Hold] = []
os.register_at_fork(after_in_child=_holds.clear)


@dataclass
class _Trapped:
    """A thread that has yet to find out whether it must wait, or that is waiting."""

    search: Search
    looks: int = 0
    is_related: bool = False
    is_waiting: bool = False
    stalled_at: object = None
    """Where the holder stood still while this thread waited, perhaps with a lock that it needs."""


class Hold:
    """Holds the threads that reach what was added, until it is closed.

    Add to it only under `capture_lock`, or a thread could be held in a capture of its own.
    """

    def __init__(self) -> None:
        self._holder, self._native_id = threading.get_ident(), threading.get_native_id()
        self._targets = Targets()
        self._trapped: dict[int, _Trapped] = {}
        self._searches: dict[int, Search] = {}  # by thread. Each goes on where it left off
        self._cleanup, self._is_over = ExitStack(), threading.Event()
        self.was_broken = False
        """Whether a thread has gone on early, since the holder seemed to be waiting for it."""

    @property
    def is_in_use(self) -> bool:
        return self in _holds

    def add(self, ids: Iterable[int], names: Iterable[str] = ()) -> bool:
        """Hold the threads that reach some objects, and return whether all of them can be.

        `names` are those of the closures' cells among the objects.
        """
        if not (new := set(ids) - self._targets.ids):
            return True
        self._targets.ids |= new
        self._targets.names.update(names)
        return self._trap() or not self._related(_others())

    def add_carried(self, slots: Sequence[Slot], gradient_owners: Iterable[Any]) -> bool:
        """Hold the threads that reach carried state, and return whether all of them can be."""
        names = (e.path.rpartition(" ")[2] for e in slots if not isinstance(e.holder, dict))
        owners = (each for each in gradient_owners if each is not None)
        return self.add(map(id, (*(each.holder for each in slots), *owners)), names)

    def add_arrays(self, test: Callable[[Any], bool] | None) -> bool:
        """Hold the threads that reach an array which passes the test, or with None, all threads.

        An operator runs on without the GIL, so this waits for those that have begun. It returns
        whether they have ended in time.
        """
        self._targets.tests += filter(None, [test])
        self._targets.is_everything |= test is None
        self._searches = {}  # what they have seen has not had this test
        if not self._trap():
            return not self._related(_others())
        deadline = time.monotonic() + thresholds.SETTLING_SECONDS
        busy = self._related(self._busy_among(_others()))
        while busy := self._busy_among(busy):
            if time.monotonic() > deadline:
                return False
        return True

    def close(self) -> None:
        for each in self._searches.values():
            each.close()
        self._trapped, self._searches = {}, {}
        if self in _holds:
            _holds.remove(self)
        self._is_over.set()
        self._cleanup.close()

    def _trap(self) -> bool:
        """Set a trap for each other thread, and return whether that could be done."""
        deadline, met = time.monotonic() + thresholds.SETTLING_SECONDS, set[int]()
        while True:
            # One that another thread is starting has no frame yet, and so can get no trap.
            is_starting = any(each.ident is None for each in threading.enumerate())
            is_late = is_starting or any(map(self._may_slip, met))
            met |= (new := _others() - met)
            if met and not self._trap_threads(new, met):
                return False
            if not (new or is_late):
                return True
            if is_late and time.monotonic() > deadline:
                return False
            if is_late:
                time.sleep(_POLL / 10)

    def _trap_threads(self, new: set[int], threads: set[int]) -> bool:
        for each in new:
            if not ((old := self._trapped.get(each)) and old.is_related):
                search = self._searches.setdefault(each, Search(self._targets))
                self._trapped[each] = _Trapped(search)
        if self not in _holds:
            _holds.append(self)
        return set_traps(threads, _on_trap, self._cleanup)

    def _may_slip(self, thread: int) -> bool:
        """Return whether a thread is yet to meet its trap, and will first run an instruction."""
        trapped = self._trapped.get(thread)
        return bool(trapped and not trapped.looks and is_in_event(frame_of(thread)))

    def _related(self, threads: Iterable[int]) -> list[int]:
        def reaches(thread: int) -> bool:
            return Search(self._targets).reaches(stack_of(frame_of(thread)), are_own=False)

        return list(filter(reaches, threads))

    def _busy_among(self, threads: Collection[int]) -> list[int]:
        """Return the threads that are busy at one of two looks, as an operator may pause."""
        if not threads:
            return []
        busy = set(filter(self._is_busy, threads))
        time.sleep(_POLL / 10)
        return [each for each in threads if each in busy or self._is_busy(each)]

    def _is_busy(self, thread: int) -> bool:
        """Return whether a thread may be inside an operator, or a backward that can go on."""
        trapped, frame = self._trapped.get(thread), frame_of(thread)
        if not (trapped and frame) or trapped.is_waiting:
            return False
        if awaits_backward(frame):  # the engine runs a device's nodes one at a time
            return not is_engines_thread()
        native_ids = (each.native_id for each in threading.enumerate() if each.ident == thread)
        return any(map(is_running, native_ids))

    # On the other threads

    def _on_trap(self, thread: int, frame: FrameType) -> bool:
        """Wait if need be, and return whether the trap is to stay."""
        if not (trapped := self._trapped.get(thread)):
            return False
        if not trapped.is_related:
            frames = [frame] if trapped.looks else stack_of(frame)
            trapped.is_related = trapped.search.reaches(frames, are_own=True)
            trapped.looks += 1
        if trapped.is_related and self._waits_on(trapped, frame):
            return True
        if (trapped.is_related or trapped.looks >= _LOOKS) and self._trapped.get(thread) is trapped:
            self._trapped.pop(thread, None)
        return thread in self._trapped

    def _waits_on(self, trapped: _Trapped, frame: FrameType) -> bool:
        """Wait, and return whether the thread is to wait again once it has left a library."""
        if not _may_lock(frame):
            self.was_broken |= not self._wait(trapped, thresholds.DEADLOCK_SECONDS)
            return False
        if trapped.stalled_at != self._progress():
            if self._wait(trapped, thresholds.LIBRARY_LOCK_SECONDS):
                return False
            trapped.stalled_at = self._progress()
        return True

    def _wait(self, trapped: _Trapped, patience: float) -> bool:
        """Return True once the hold is over, or False once its holder has stood still that long."""
        trapped.is_waiting, last, since = True, None, 0.0
        deadline = time.monotonic() + thresholds.LONGEST_HOLD_SECONDS  # the holder may be spinning
        try:
            while not self._is_over.wait(_POLL):
                if (now := self._progress()) != last or is_running(self._native_id):
                    last, since = now, time.monotonic()
                if time.monotonic() > min(since + patience, deadline):
                    return False
            return True
        finally:
            trapped.is_waiting = False

    def _progress(self) -> list[tuple[int, int]]:
        """Return where the holder is, and in a backward, the threads that may work for it."""
        frames, trapped = other_frames(), self._trapped
        threads = [self._holder] * (self._holder in frames)
        if threads and awaits_backward(frames[self._holder]):
            threads = [each for each in frames if each not in trapped]
        return [(id(frames[each].f_code), frames[each].f_lasti) for each in threads]


def _on_trap(frame: FrameType) -> bool:
    thread, stays = threading.get_ident(), False
    for each in _holds.copy():
        stays |= each._on_trap(thread, frame)
    return stays


def has_other_threads() -> bool:
    return threading.active_count() > 1 or bool(_others())


def _others() -> set[int]:
    return set(other_frames())


def _may_lock(frame: FrameType) -> bool:
    """Return whether the code is unigraph's or Python's, with locks that the holder may need."""
    module = frame.f_globals.get("__name__")
    return origin.package_of(module) in _WITH_LOCKS or origin.is_own(module)
