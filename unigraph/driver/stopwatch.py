"""Times a stretch of work on a stream, without ever waiting for it."""

from __future__ import annotations

import weakref
from contextlib import suppress

from unigraph.driver.api import DriverError
from unigraph.driver.context import Context, Relaxed


class Stopwatch:
    """It starts when it is made."""

    def __init__(self, context: Context, stream: int) -> None:
        self._context, self._stream = context, stream
        self._events = [context.call("cuEventCreate", 0) for _ in range(2)]
        weakref.finalize(self, _destroy, context, self._events).atexit = False
        context.call("cuEventRecord", self._events[0], stream)

    def stop(self) -> None:
        self._context.call("cuEventRecord", self._events[1], self._stream)

    def seconds(self) -> float | None:
        """Return the time from start to stop on the device, or None if it has not got there."""
        with suppress(DriverError), Relaxed():
            return float(self._context.call("cuEventElapsedTime", *self._events)) / 1000
        return None


def _destroy(context: Context, events: list[object]) -> None:
    with suppress(DriverError), Relaxed():  # the context may have gone, or this be a forked child
        for event in events:
            context.call("cuEventDestroy", event)
