"""Constants that a library uploads in compiled code, which refuses to do so in a capture.

For the length of such a call the library works on a stream outside the capture. The array stays
with the graph, whose replays fill it afresh.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from unigraph.backend import Backend
from unigraph.backend.guests import stream_aside
from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.errors import CaptureError
from unigraph.runner.record.observer import CallObserver


def in_warm_up(observer: CallObserver, library: Backend) -> Callable[[Any], None]:
    """Gives what to call with the upload's result."""

    def finish(array: Any) -> None:
        if library.owns(array) and observer.host:
            layout = library.layout(array)
            stream = library.stream_handle(layout.device)
            observer.host.upload(
                library.device(layout.device).download(layout.extent, stream), None
            )

    return finish


def in_capture(capture: Capture, observer: CallObserver, library: Backend) -> Callable[[Any], None]:
    device, aside = capture.device, stream_aside(capture.device)
    with ExitStack() as entered:
        entered.enter_context(observer.unchecked())
        entered.enter_context(device.relaxed())
        entered.enter_context(library.use_stream(aside, device.index))
        outside = entered.pop_all()

    def finish(array: Any) -> None:
        with outside:
            if not (library.owns(array) and observer.host):
                return
            operand = Operand.of(array)
            data = device.download(operand.layout.extent, aside.handle)
        # Python is in the middle of a return. The capture has noted any failure, and ends with it.
        with (
            suppress(CaptureError),
            capture.memory_tracker.work("upload", capture.stream.handle, (), [operand]),
        ):
            observer.host.upload(data, array)

    return finish
