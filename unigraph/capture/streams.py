"""The current stream, on any backend."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from unigraph.backend import Backend, CaptureStatus, Stream, get_backend
from unigraph.backend.capture_lock import capture_lock
from unigraph.capture.session import current_capture
from unigraph.errors import UnsupportedError
from unigraph.interrupts import shield

_PATIENCE = 10.0  # seconds: the capturing thread may itself be waiting for this one


def ambient(backend: str | Backend | None = None, device: Any = None) -> tuple[Backend, int]:
    """The backend and device of work that has no arrays to follow."""
    capture = current_capture() if backend is None else None
    chosen = capture.backend if capture else get_backend(backend)
    return chosen, chosen.device_index(device)


def own_stream(backend: Backend) -> AbstractContextManager[object]:
    """Keep the caller's work out of another thread's capture."""
    is_safe = backend.capabilities.thread_streams or capture_lock.is_mine()
    return nullcontext() if is_safe else _between_captures(backend)


@contextmanager
def _between_captures(backend: Backend) -> Iterator[None]:
    with shield:
        if not capture_lock.acquire(_PATIENCE):
            raise UnsupportedError(
                f"All threads share the {backend.name} backend's stream, and another has been "
                f"capturing it for {_PATIENCE:.0f} s. Do this work before or after the capture."
            )
        try:
            yield
        finally:
            capture_lock.release()


def current_stream(device: Any = None, *, backend: str | Backend | None = None) -> Stream:
    """The backend's current stream; inside a capture, the captured one."""
    chosen, index = ambient(backend, device)
    return chosen.current_stream(index)


@contextmanager
def use_stream(
    stream: Any, device: Any = None, *, backend: str | Backend | None = None
) -> Iterator[Stream]:
    """Make any framework's stream, or a raw handle, the backend's current stream."""
    chosen, index = ambient(backend, device)
    stream = Stream.of(stream)
    with chosen.use_stream(stream, index):
        yield stream


def is_current_stream_capturing() -> bool:
    backend, index = ambient()
    status = backend.device(index).capture_status(backend.stream_handle(index))
    return status is not CaptureStatus.NONE


def synchronize(device: Any = None, *, backend: str | Backend | None = None) -> None:
    """Wait for all work on the device."""
    if capture := current_capture():
        raise capture.fail("ug.synchronize waits for the device")
    chosen, index = ambient(backend, device)
    with capture_lock:  # the driver would fail another thread's capture, in any mode
        chosen.device(index).synchronize()
