"""Fails a capture by hand that sends work to the default stream.

The driver would run that work at once and leave it out of the graph, without a word.
"""

from __future__ import annotations

from contextlib import ExitStack

from unigraph.backend import GpuDevice
from unigraph.backend.capture_lock import capture_lock
from unigraph.capture import failure
from unigraph.driver import cupti, strays
from unigraph.errors import CaptureError
from unigraph.interrupts import shield


class DefaultStreamWatch:
    """Watches one segment, on the capturing thread, from its construction until `close`."""

    def __init__(self, device: GpuDevice, stream: int) -> None:
        with ExitStack() as scope:
            self._detector = scope.enter_context(strays.default_stream_detector(device))
            if self._detector:
                scope.enter_context(self._detector.armed(stream, ()))
            self._scope = scope.pop_all()

    def close(self) -> CaptureError | None:
        """Stop watching, and return the capture's error if any work went astray."""
        self._scope.close()
        if not (self._detector and (stray := self._detector.found())):
            return None
        return failure.describe(
            f"{stray.what} was sent to the default stream, and would be left out of the graph",
            None,
            failure.STRAY_REMEDY,
        )


def count_replay() -> None:
    """Count a replay towards detaching CUPTI, unless another thread is capturing."""
    with shield:
        if capture_lock.lock.acquire(blocking=False):
            try:
                if cupti.lingering:
                    cupti.lingering.count_replay()
            finally:
                capture_lock.lock.release()
