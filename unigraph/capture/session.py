"""The capture in progress: its begin, its end, and the one way that it is aborted."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from unigraph.backend import Backend, CaptureStatus, Recording, Stream
from unigraph.backend.operand import Operand
from unigraph.backend.turn import turn
from unigraph.capture import failure
from unigraph.capture.pool import Pool, resources_of
from unigraph.capture.program import Access, Program, Segment, replay_inside_capture
from unigraph.errors import CaptureError, GraphStateError, UnigraphError
from unigraph.location import calling_line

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
        with turn:  # unlike its bare lock, it notices a holder that has died
            pass


class Capture:
    def __init__(self, pool: Pool, mode: str, stream: Stream | None = None) -> None:
        """Begin, on `stream` or on the pool's own, once no other thread is capturing."""
        global active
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
        self.seen_nodes: int | None = None
        """Set to 0 to count the nodes whose reads and writes are known."""
        self._counting = False
        self._mode = mode
        self._allocated: set[int] = set()
        self._outside: set[tuple[int, int]] = set()  # arrays already kept, by id and address
        self._on_branches: list[object] = []
        self._recording: Recording | None = None
        index = self.device.index
        with ExitStack() as scope:
            scope.enter_context(turn)
            caller = self.backend.current_stream(index)
            self.stream = stream if stream and stream.handle > 0 else resources.capture_stream()
            if any(self.device.capture_status(each.handle) for each in (caller, self.stream)):
                raise GraphStateError(
                    "The stream is being captured by code outside unigraph. End that capture first."
                )
            # Frameworks queue a little real work as they begin; keep it in the caller's order.
            self.device.order(caller.handle, self.stream.handle)
            scope.callback(self.device.order, self.stream.handle, caller.handle)
            scope.enter_context(self.backend.use_stream(self.stream, index))
            self._recording = resources.memory.begin(self.stream, mode)
            self._scope = scope.pop_all()
            active = self

    @property
    def is_open(self) -> bool:
        return active is self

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

    def note_allocation(self, address: int) -> None:
        self._allocated.add(address)

    @contextmanager
    def work(
        self, stream: int, reads: Sequence[Operand], writes: Sequence[Operand]
    ) -> Iterator[None]:
        """Surrounds work on known arrays, and keeps alive those from outside the capture."""
        with self._counted():
            yield
        for operand in (*reads, *writes):
            if (key := (id(operand.array), operand.layout.address)) in self._outside:
                continue
            extent, owner = operand.storage
            if extent in self.program.kept or not self.allocated(extent.start):
                self.program.keep(extent, owner)
                self._outside.add(key)
            elif stream != self.stream.handle:
                self._on_branches.append(owner)  # not to be reused while the branch may run
        extents = (tuple(each.layout.extent for each in side) for side in (reads, writes))
        self.program.accesses.append(Access(*extents))

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self.seen_nodes is None or self._counting:
            yield
            return
        before, self._counting = self.node_count(), True
        try:
            yield
        finally:
            self._counting = False
        self.seen_nodes += self.node_count() - before

    def node_count(self) -> int:
        stream = self.stream.handle
        is_healthy = self.device.capture_status(stream) is CaptureStatus.ACTIVE
        return len(self.device.graph_so_far(stream)) if is_healthy else 0

    def require_stream(self, stream: int) -> None:
        """Refuse work that would run at once, and be missing from every replay."""
        if not self.includes(stream):
            raise self.diagnose(None) or self.fail(
                "work was sent to a stream that is not being captured",
                "Use the current stream, or make the other stream wait for it first",
            )

    def allocated(self, storage: int) -> bool:
        """Whether the live block at an address is known to come from this capture."""
        assert self._recording
        return storage in self._allocated or self._recording.allocated(storage)

    def end(self) -> Program:
        try:
            if error := self.diagnose(sys.exception()):
                raise error
            assert self._recording
            segment = Segment(self._recording.end())
            self._recording = None
            self.program.steps.append(segment)
            segment.instantiate()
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
        """Discard the capture.

        Frameworks that are asked to end a dead capture lose memory or crash. So the driver ends
        it, and the framework is handed an empty one.
        """
        if not self.is_open:
            return
        try:
            if self._recording:
                stream = self.stream.handle
                if self.device.capture_status(stream) is not CaptureStatus.NONE:
                    with suppress(UnigraphError):
                        self.device.end_capture(stream).close()
                self.device.begin_capture(stream, self._mode)
                self.program.steps.append(Segment(self._recording.end()))
        finally:
            self._close()

    def _close(self) -> None:
        global active
        active = None
        # Tracebacks hold this object, and must not hold the memory.
        self._recording = self.first_error = None
        self._on_branches.clear()
        del self.program
        self._scope.close()


@atexit.register
def _abort_at_exit() -> None:
    # Paddle crashes if the process ends during a capture.
    if active:
        with suppress(Exception):
            active.abort()
