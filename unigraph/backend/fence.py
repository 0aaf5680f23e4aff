"""Keeps work that shares memory from overlapping, whichever streams it is launched on."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from unigraph.backend.stream import Stream
from unigraph.backend.turn import turn
from unigraph.driver.protocol import CaptureStatus, Device, Event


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

    @contextmanager
    def passed_by(self, stream: Stream) -> Iterator[None]:
        if stream.handle == self.resident:
            yield
            return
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

    def _last_launch(self) -> Event | None:
        resident = self.resident
        if resident is not None:
            if self._is_capturing(resident):
                with turn:  # another thread's capture: an event would become part of it
                    pass
            if not self._is_capturing(resident):
                self._record(resident)
        return self._done

    def wait(self) -> None:
        """Block until the launches so far are done. It takes no lock: releases call it."""
        resident = self.resident
        if resident is not None and not self._is_capturing(resident):
            self._device.synchronize(resident)
        elif self._done:
            self._done.synchronize()

    def _is_capturing(self, stream: int) -> bool:
        return self._device.capture_status(stream) is not CaptureStatus.NONE

    def _record(self, stream: int) -> None:
        self._done = self._done or self._device.create_event()
        self._done.record(stream)
