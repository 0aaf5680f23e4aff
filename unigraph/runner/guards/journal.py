"""Logs a capture's own writes to Python's state, to tell them from those of other threads.

The guards show what has changed, but not who changed it. So beside other threads the monitor
reports each instruction that may write, and the one after it. What changes between the two is the
capture's. Any other change is another thread's, also if the capture's code could have made it.

Other threads are held from the first write that may go to the state, so that none builds on a value
which is then taken back.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

from unigraph import trees
from unigraph.capture.session import Capture
from unigraph.location import is_library
from unigraph.runner.guards.edits import Rebinding, take_back
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.hold import Hold
from unigraph.runner.guards.monitor import UNREPORTED, Monitor
from unigraph.runner.guards.operands import value_of
from unigraph.runner.guards.readings import Edit, Reach, Reading
from unigraph.runner.guards.sites import ANY, READ_ITEM, Write, sites_of
from unigraph.runner.guards.slot import Slot
from unigraph.runner.policy import thresholds
from unigraph.values import Traced

_ANY_WRITE = Write(None, ANY)
_MOST_READ = 1 << 16  # bytes of host arrays, for a write in a library's code


@dataclass
class _Running:
    """An instruction that has begun and not ended. Its readings pause while an inner one runs."""

    frame: int
    write: Write
    target: Any
    with_arrays: bool
    operators: int = 0
    readings: list[Reading] = field(default_factory=list)


class Journal:
    """The writes of one capture."""

    def __init__(self, guards: GuardSet, capture: Capture, hold: Hold, is_bound: bool) -> None:
        """Start an empty log of the capture's writes.

        If the capture `is_bound` to known ground, what runs an operator writes no state itself.

        So `h += x` does not claim what other threads add to a list while the GIL is released.
        """
        self.reach, self._guards, self._capture = Reach(guards), guards, capture
        self._hold = hold
        self._operators = capture.program.ops if is_bound else []
        self._followed: list[CodeType] = []
        self._running: list[_Running] = []
        self._rebindings: dict[tuple[int, Any], list[Rebinding]] = {}
        self._others: list[Any] = []

    def follow(self, code: CodeType, monitor: Monitor) -> None:
        """Have the writes of some code reported, once the guards cover what it names."""
        had_defaults = self.reach.has_defaults
        self.reach.update()
        self._followed.append(code)
        has_defaults = self.reach.has_defaults
        for each in self._followed if has_defaults > had_defaults else [code]:
            sites = sites_of(each)
            starts = [at for at, e in sites.writes.items() if has_defaults or e.method != READ_ITEM]
            if starts:
                monitor.report_sites(each, {*starts, *map(sites.ends.__getitem__, starts)})

    def at_site(
        self, frame: FrameType, offset: int, writes_back: bool, stop: Callable[[FrameType], None]
    ) -> None:
        """Take note, before an instruction that may write or that follows one.

        `writes_back` is the monitor's. It calls `stop` if other threads would see the write.
        """
        self._pause()
        running = self._running
        if running and running[-1].frame == id(frame):
            running.pop()
        elif running:  # an exception may have ended some
            callers = {id(each) for each, _ in traceback.walk_stack(frame)} - {id(frame)}
            running[:] = [each for each in running if each.frame in callers]
        write = _ANY_WRITE if offset == UNREPORTED else sites_of(frame.f_code).writes.get(offset)
        if write:
            is_small = sum(len(each.contents) for each in self._guards.host_arrays) <= _MOST_READ
            with_arrays = is_small or not is_library(frame.f_globals.get("__name__"))
            target = value_of(write.target, frame, writes_back)
            running.append(_Running(id(frame), write, target, with_arrays))
        if running:
            self.reach.update()
            latest = running[-1]
            latest.operators = len(self._operators)
            read = partial(self.reach.read, latest.write, latest.target, latest.with_arrays)
            if not self._hold.is_in_use:
                if not read():
                    return
                if not self._hold.begin(thresholds.LOCK_SECONDS, is_logged=True):
                    stop(frame)
            latest.readings = read()

    def log_all(self, outermost: FrameType) -> None:
        """Hold other threads, and count every change from now on as one of the capture's."""
        self.reach.update()
        self._hold.begin(thresholds.LOCK_SECONDS, is_logged=True)
        readings = self.reach.read(_ANY_WRITE, MISSING, with_arrays=True)
        self._running.append(_Running(id(outermost), _ANY_WRITE, MISSING, True, 0, readings))

    @property
    def is_writing(self) -> bool:
        """Whether an instruction that may write has begun and not ended."""
        return bool(self._running)

    def _pause(self) -> None:
        if not self._running:
            return
        latest = self._running[-1]
        readings, latest.readings = latest.readings, []
        if latest.operators == len(self._operators) or latest.write.method == "extend":
            self._add([edit for reading in readings for edit in reading()])

    def _add(self, edits: Iterable[Edit]) -> None:
        for each in edits:
            if not self._hold.begin(is_logged=True):  # and the capture could not be stopped
                self._hold.was_broken = True
            if isinstance(each, Rebinding):
                self._rebindings.setdefault(each.place, []).append(each)
            else:
                self._others.append(each)

    def end(self) -> None:
        """Close the log, once the function has ended."""
        self._pause()
        self._running.clear()

    def set_slot(self, slot: Slot, value: Any) -> None:
        """Make a write that no watched code makes."""
        self._add([Rebinding(slot.identity, slot.get, slot.set, slot.get(), value)])
        slot.set(value)

    def undo_slot(self, slot: Slot) -> Any:
        """Take back the writes to a slot, and return what it holds then."""
        self.end()
        if rebindings := self._rebindings.pop(slot.identity, None):
            take_back(rebindings)
        return slot.get()

    def is_of_capture(self, value: Any) -> bool:
        """Return whether a value has a tracer or a captured array in it, and so must not last."""
        flattener = trees.Flattener(self._guards.ids)
        flattener.add(value)
        return any(map(self._is_stand_in, flattener.leaves))

    def _is_stand_in(self, value: Any) -> bool:
        if issubclass(type(value), Traced):
            return True
        backend, tracker = self._capture.backend, self._capture.memory_tracker
        with suppress(TypeError, RuntimeError):  # it has no plain layout
            return backend.owns(value) and tracker.allocated(backend.storage(value).extent.start)
        return False

    def undo(self) -> None:
        self.end()
        while self._rebindings:
            take_back(self._rebindings.popitem()[1])
        while self._others:
            self._others.pop().take_back()
