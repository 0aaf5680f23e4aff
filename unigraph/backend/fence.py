"""Keeps work that shares memory from overlapping, whichever streams it is launched on."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.stream import Stream
from unigraph.driver.protocol import CaptureStatus, Device, Event
from unigraph.errors import GraphStateError

_NOTHING = nullcontext()


class Fence:
    """Orders each launch after the one before. Hold `lock` around a launch.

    An event for each launch would cost a third of a small replay. So launches on the `resident`
    stream need nothing more, and the event is recorded only when another stream takes over.
    A stream that may be destroyed in between is never resident.
    """

    def __init__(self, device: Device, lock: threading.RLock | None = None) -> None:
        self.lock = lock or threading.RLock()
        self.resident: int | None = None
        self._device = device
        self._stream: Stream | None = None  # keeps the resident alive
        self._done: Event | None = None
        self._is_reserved = False
        _fences.add(self)

    def passed_by(self, stream: Stream) -> AbstractContextManager[None]:
        return _NOTHING if stream.handle == self.resident else self._taken_over_by(stream)

    @contextmanager
    def _taken_over_by(self, stream: Stream) -> Iterator[None]:
        if self._is_reserved:
            raise GraphStateError(
                "An eager call cannot replay a graph in its own graph's pool, whose memory is in "
                "use. Give that graph another pool."
            )
        if done := self._last_launch():
            done.hold_back(stream.handle)
        if stream.lasting:
            self.resident, self._stream = stream.handle, stream
            yield
            return
        self.resident = self._stream = None
        try:
            yield
        finally:
            self._record(stream.handle)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Inside `passed_by`: refuse other launches, which the reentrant lock would let in."""
        resident, self.resident, self._is_reserved = self.resident, None, True
        try:
            yield
        finally:
            self.resident, self._is_reserved = resident, False

    def _last_launch(self) -> Event | None:
        resident = self.resident
        if resident is not None:
            if self._is_capturing(resident):
                with capture_lock:  # another thread's capture: an event would become part of it
                    pass
            if not self._is_capturing(resident):
                self._record(resident)
        return self._done

    def wait(self) -> None:
        """Block until the launches so far are done. It takes no lock: releases call it."""
        resident = self._stream
        if resident is not None and not self._is_capturing(resident.handle):
            self._device.synchronize(resident.handle)
        elif self._done:
            self._done.synchronize()

    def _is_capturing(self, stream: int) -> bool:
        return self._device.capture_status(stream) is not CaptureStatus.NONE

    def _record(self, stream: int) -> None:
        self._done = self._done or self._device.create_event()
        self._done.record(stream)


class _ClosedLock:
    def acquire(self, *_: object, **__: object) -> NoReturn:
        raise GraphStateError("A forked child cannot use CUDA. Start processes with spawn.")

    __enter__ = __exit__ = release = acquire


def _after_fork() -> None:
    """Every launch takes its fence's lock first, which a thread of the parent's may have held."""
    for fence in _fences:
        lock: Any = threading.RLock() if fence._device.is_host else _ClosedLock()
        fence.lock, fence.resident = lock, None


_fences: weakref.WeakSet[Fence] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
