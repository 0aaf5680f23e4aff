"""The capture in progress: its begin, its end, and the one way that it is aborted."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import compress

from unigraph.backend import Backend, CaptureStatus, GpuDevice, Observer, Recording, Stream
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.guests import guests_of, ordered_with
from unigraph.capture import failure
from unigraph.capture.default_stream import DefaultStreamWatch
from unigraph.capture.flow_recorder import FlowRecorder
from unigraph.capture.memory_tracker import MemoryTracker
from unigraph.capture.pool import Pool, resources_of
from unigraph.capture.program import Program, replay_inside_capture
from unigraph.capture.segment import FlowSegment, Segment
from unigraph.capture.visits import Visits
from unigraph.collector import collector_paused
from unigraph.errors import CaptureError, GraphStateError, UnigraphError
from unigraph.location import calling_line

_PATIENCE = 10.0  # seconds: a replay that holds the pool may itself be waiting for this capture

active: Capture | None = None
"""The process's one open capture, on whichever thread."""


def current_capture() -> Capture | None:
    """The capture that the caller's work belongs to.

    It is found by stream as well as by thread, since autograd works from a thread of its own.
    """
    capture = active
    if capture is None or capture.thread is threading.current_thread():
        return capture
    backend = capture.backend
    if backend.capabilities.thread_streams and capture.includes(
        backend.stream_handle(capture.device.index)
    ):
        return capture
    return None


def before_replay(backend: Backend) -> None:
    """What a replay has to do while some thread is capturing."""
    if current_capture():
        raise replay_inside_capture()
    if not backend.capabilities.thread_streams:
        with capture_lock:  # unlike its bare lock, it notices a holder that has died
            pass


class Capture:
    def __init__(
        self,
        pool: Pool,
        mode: str,
        stream: Stream | None = None,
        watches_default_stream: bool = False,
    ) -> None:
        """Begin, on `stream` or on the pool's own, once no other thread is capturing."""
        if current_capture():
            raise GraphStateError(
                "Captures cannot nest, and this thread has one open. End that one first."
            )
        resources = resources_of(pool)
        self.backend, self.device = resources.backend, resources.device
        self.thread = threading.current_thread()
        self.program = Program(pool)
        self.first_error: BaseException | None = None
        self.uses_raw_pointers = False
        self.instantiates = True
        """Whether each segment gets its executable as it ends."""
        self.before_next_segment: Callable[[Stream], None] | None = None
        self.is_open = True
        self._is_running = False
        self._mode, self._memory = mode, resources.memory
        self._recording: Recording | None = None
        self._watches_default_stream = watches_default_stream
        self._default_stream: DefaultStreamWatch | None = None
        index = self.device.index
        with ExitStack() as scope:
            scope.enter_context(capture_lock)
            # Garbage may hold a stream, a generator or a plan. Destroying one would fail the
            # capture, and on Paddle end the process.
            scope.enter_context(collector_paused())
            caller = self.backend.current_stream(index)
            self.stream = stream if stream and stream.handle > 0 else resources.capture_stream()
            if any(self.device.capture_status(each.handle) for each in (caller, self.stream)):
                raise GraphStateError(
                    "The stream is being captured by code outside unigraph. End that capture first."
                )
            self.backend.release_cache(index, only_if_short=True)
            self.guests = guests_of(self.backend, self.device)
            guests = list(self.guests.values())
            # Frameworks queue a little real work as they begin; keep it in the caller's order.
            scope.enter_context(ordered_with(guests, self.device, self.stream, [caller.handle]))
            scope.enter_context(self.backend.use_stream(self.stream, index))
            for guest in guests:
                scope.enter_context(guest.use_stream(self.stream, index))
            self._guest_memory = list(map(resources.memory_of, guests))
            scope.enter_context(self.backend.capturing())
            self.memory_tracker = MemoryTracker(self.program, self.stream.handle)
            self.flow = FlowRecorder(partial(self.device.captured_nodes, self.stream.handle))
            self._begin_segment()
            self._scope = scope.pop_all()

    def _begin_segment(self) -> None:
        global active
        self._visits = Visits(self._guest_memory, self.stream)
        try:
            self._recording = self._memory.begin(self.stream, self._mode)
        except BaseException:
            self._visits.discard()
            raise
        self.memory_tracker.begin_segment(self._recording, self._visits)
        active = self
        if self._watches_default_stream and isinstance(self.device, GpuDevice):
            self._default_stream = DefaultStreamWatch(self.device, self.stream.handle)

    def _check_default_stream(self) -> None:
        watch, self._default_stream = self._default_stream, None
        if watch and (error := watch.close()):
            self.first_error = self.first_error or error
            self.backend.semantics.forget_errors()

    def _end_segment(self, raised: BaseException | None = None) -> Segment:
        global active
        self._check_default_stream()
        if error := self.diagnose(raised):
            raise error
        assert self._recording
        self.refuse_in_body("the capture ends")
        block, recorded = self.flow.end_segment(), self._recording.end()
        self._recording = active = None
        recorded = self._visits.leave(recorded)
        for guest in compress(self.guests.values(), self._visits.used()):
            self.program.add_guest(guest)
        segment = FlowSegment(recorded, self.device, block) if block else Segment(recorded)
        self.memory_tracker.end_segment()
        self.program.steps.append(segment)
        if self.instantiates:
            segment.instantiate()
        return segment

    @contextmanager
    def between_segments(self, name: str, runs: bool) -> Iterator[None]:
        """Close the segment, and after the block begin the next. `runs` launches it meanwhile."""
        self.refuse_in_body(f"{name} needs the host")
        is_on_stream = self.backend.stream_handle(self.device.index) == self.stream.handle
        if self.thread is not threading.current_thread() or not is_on_stream:
            raise self.fail(
                f"{name} is eager, and was called on another thread or stream than the capture's",
                "Join the branches first; for autograd's thread, turn its multithreading off",
            )
        try:
            segment = self._end_segment()
        except Exception as raised:
            error = raised if isinstance(raised, CaptureError) else failure.caused_by(raised)
            self.first_error = self.first_error or error
            if not self._recording:
                self._begin_segment()
            elif not self.device.capture_status(self.stream.handle):
                self.device.begin_capture(self.stream.handle, self._mode)  # or later work would run
            raise error from error.__cause__
        try:
            if runs:
                self._run(segment)
            yield
        except BaseException as raised:
            self.first_error = self.first_error or failure.describe(
                f"the eager call of {name} raised {type(raised).__name__}",
                calling_line(),
                "Catch that inside the function, since a replay cannot",
            )
            raise
        finally:
            self._begin_segment()

    def leave_out_last_segment(self, first_op: int) -> None:
        """Take the segment that has just ended out of the steps. Its ops stay, with no nodes."""
        self.program.aside.append(self.program.steps.pop())
        ops = self.program.ops
        ops[first_op:] = [each._replace(nodes=range(0)) for each in ops[first_op:]]

    def _run(self, segment: Segment) -> None:
        """From its first break on, a capture made by hand is also a replay in its pool."""
        if not self._is_running:
            fence = self.program.fence
            if not fence.lock.acquire(timeout=_PATIENCE):
                raise self.fail("another thread is replaying in its pool", "Capture after that")
            self._scope.callback(fence.lock.release)
            self._scope.enter_context(fence.passed_by(self.stream))
            self._scope.enter_context(fence.reserved())
            self._is_running = True
            for guest in self.guests.values():  # an eager function may use any, unseen
                self.program.add_guest(guest)
        if self.before_next_segment:
            self.before_next_segment(self.stream)
            self.before_next_segment = None
        segment.launch(self.stream)

    @property
    def recording(self) -> Recording | None:
        """Of the open segment."""
        return self._recording

    def watch(self, observer: Observer) -> None:
        """Show the backend's operators to an observer, until the capture closes."""
        self._scope.enter_context(self.backend.semantics.watch_operators(observer))

    def admits(self, backend: Backend) -> bool:
        """Whether the backend's work is recorded: it leads, or is a guest. That counts as a use."""
        if backend is self.backend:
            return True
        guest = next((each for each in self.guests.values() if each.backend is backend), None)
        if guest:
            self.program.add_guest(guest)
        return bool(guest)

    @property
    def libraries(self) -> list[Backend]:
        return [self.backend, *(each.backend for each in self.guests.values() if each.backend)]

    def includes(self, stream: int) -> bool:
        """Whether work on the stream is recorded: it is the captured one, or a branch of it."""
        if stream == self.stream.handle:
            return True
        theirs = self.device.capture_id(stream)
        return theirs is not None and theirs == self.device.capture_id(self.stream.handle)

    def fail(self, cause: str, remedy: str = failure.HOST_READ_REMEDY) -> CaptureError:
        """An error to raise now. The capture fails at its end even if that is caught."""
        error = failure.describe(cause, calling_line(), remedy)
        self.first_error = self.first_error or error
        return error

    def refuse_in_body(self, cause: str, remedy: str = "Move that out of the body") -> None:
        """For what a loop or a branch on the device cannot hold."""
        if construct := self.flow.construct:
            raise self.fail(f"{cause} inside a body of {construct}", remedy)

    def node_count(self) -> int:
        """Of the open segment; 0 if the capture is dead."""
        return self.device.captured_nodes(self.stream.handle)

    def require_stream(self, stream: int) -> None:
        """Refuse work that would run at once, and be missing from every replay."""
        if not self.includes(stream):
            raise self.diagnose(None) or self.fail(
                "work was sent to a stream that is not being captured",
                "Use the current stream, or make the other stream wait for it first",
            )

    def end(self) -> Program:
        try:
            segment = self._end_segment(sys.exception())
            if self._is_running:
                self._run(segment)
        except BaseException as error:
            self.abort()
            if isinstance(error, CaptureError) or not isinstance(error, Exception):
                raise
            raise failure.caused_by(error) from error
        program = self.program
        program.seal()
        self._close()
        return program

    def diagnose(self, raised: BaseException | None) -> CaptureError | None:
        """Why the capture is dead, if it is. `raised` may be the cause."""
        if self.first_error:
            return failure.caused_by(self.first_error)
        status = self.device.capture_status(self.stream.handle)
        if status is CaptureStatus.ACTIVE:
            return None
        if raised and failure.breaks_capture(raised, invalidated=True):
            return failure.caused_by(raised)
        if status is CaptureStatus.NONE:
            return failure.describe("other code ended it", None, "End it with capture_end alone")
        if first := self.device.first_error(self.stream.handle):
            return failure.caused_by(first)
        return failure.describe(
            "a call that a capture forbids was made, and its error caught", None
        )

    def blame(self, raised: BaseException) -> CaptureError | None:
        """The capture's error if `raised` is the capture's failing; None if it is the user's."""
        invalidated = self.device.capture_status(self.stream.handle) is not CaptureStatus.ACTIVE
        if not failure.breaks_capture(raised, invalidated):
            return None
        return failure.caused_by(self.first_error or raised)

    def abort(self) -> None:
        """Discard the capture."""
        if self.is_open:
            try:
                self.stop_recording()
            finally:
                self._close()

    def stop_recording(self) -> None:
        """Discard the open segment. Later work runs, on the capture's stream, until `abort`.

        Frameworks that are asked to end a dead capture lose memory or crash. So the driver ends
        it, and the framework is handed an empty one.
        """
        global active
        self._check_default_stream()
        recording, self._recording, active = self._recording, None, None
        if recording:
            stream = self.stream.handle
            if self.device.capture_status(stream) is not CaptureStatus.NONE:
                with suppress(UnigraphError):
                    # It may own memory, which the rest of the call may use.
                    self._scope.callback(self.device.end_capture(stream).close)
            try:
                self.device.begin_capture(stream, self._mode)
                self.program.steps.append(Segment(recording.end()))
            finally:
                self._visits.discard()

    def _close(self) -> None:
        self.is_open = False
        # Tracebacks hold this object, and must not hold the memory.
        self.first_error = self.before_next_segment = None
        self.memory_tracker.close()
        del self.program, self._visits, self._guest_memory
        self._scope.close()


@atexit.register
def _abort_at_exit() -> None:
    # Paddle crashes if the process ends during a capture.
    if active:
        with suppress(Exception):
            active.abort()


def _forget_in_child() -> None:
    """The capture is the parent's. A forked child must neither wait for it nor end it."""
    global active
    if active and not active.device.is_host:
        active.is_open = False
    if active and not (active.is_open and active.thread is threading.current_thread()):
        active = None


os.register_at_fork(after_in_child=_forget_in_child)
