"""The CUDA events of any library, and what a capture does to one.

An event that is recorded on a capturing stream only marks a point in that capture. The graph gets
no node for it, and afterwards the driver refuses to wait for the event or to time it, until it is
recorded again.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from unigraph.class_cache import per_class
from unigraph.driver.api import bindings, call

UNKNOWN = -1
"""The handle of an event whose library hides it."""
# By package and class. The core imports no framework, and events have no common protocol.
_HANDLES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("torch", "_CudaEventBase"): attrgetter("cuda_event"),
    ("torch", "Event"): lambda event: event.event_id,
    ("cupy", "Event"): attrgetter("ptr"),
    ("numba", "Event"): lambda event: getattr(event.handle, "value", event.handle),
    ("cuda", "Event"): attrgetter("handle"),
    ("cuda", "CUevent"): int,
    ("cuda", "cudaEvent_t"): int,
    **dict.fromkeys((("paddle", "Event"), ("paddle", "CUDAEvent")), lambda event: UNKNOWN),
}


@per_class
def _handle_getter(kind: type) -> Callable[[Any], Any] | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next(filter(None, map(_HANDLES.get, names)), None)


def is_event(value: object) -> bool:
    return _handle_getter(type(value)) is not None


def handle_of(event: Any) -> int:
    """Return an event's `CUevent`, or 0 if its library has not made that yet."""
    getter = _handle_getter(type(event))
    return int(getter(event) or 0) if getter else 0


def was_captured(handle: int) -> bool:
    """Return whether the event was last recorded in a capture, which must have ended."""
    (status,) = bindings().cuEventQuery(handle)
    return bool(status) and status != bindings().CUresult.CUDA_ERROR_NOT_READY


def record(handle: int, stream: int) -> None:
    call("cuEventRecord", handle, stream)


def is_timed(handle: int) -> bool:
    """Return whether an event, which must have been recorded, takes timestamps."""
    status, _ = bindings().cuEventElapsedTime(handle, handle)
    return bool(status != bindings().CUresult.CUDA_ERROR_INVALID_HANDLE)
