"""`CUDAGraph`: the states that a graph goes through, and what each allows."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from unigraph import config
from unigraph.backend import Backend, GpuGraph, Stream
from unigraph.capture import inspecting, session
from unigraph.capture.default_stream import count_replay
from unigraph.capture.operator_log import OperatorLog
from unigraph.capture.pool import Pool, require_match
from unigraph.capture.program import Program
from unigraph.capture.relocation import replace_pointers
from unigraph.capture.segment import Segment
from unigraph.capture.session import Capture
from unigraph.capture.streams import ambient
from unigraph.driver import cupti
from unigraph.errors import CaptureError, GraphStateError, UnsupportedError
from unigraph.inspection import Description
from unigraph.inspection.formats import dump_dot
from unigraph.location import warn

T = TypeVar("T")


class CUDAGraph:
    """GPU work, recorded once and launched again at each `replay`."""

    def __init__(
        self,
        *,
        backend: str | Backend | None = None,
        device: Any = None,
        mode: str | None = None,
        pool: Pool | None = None,
    ) -> None:
        self._mode = config.capture_mode(mode)
        self._backend, index = ambient(backend, device)
        self._device = self._backend.device(index)
        self._given_pool = None if pool is None else self._checked(pool)
        self._pool = self._given_pool
        self._last_pool: weakref.ref[Pool] | None = None
        self._capture: Capture | None = None
        self._if_dropped: weakref.finalize[Any, Any] | None = None
        self._program: Program | None = None
        self._retained: list[object] = []
        self._names_operators = self._device.is_host
        self._dump_folder: Path | None = None

    def __repr__(self) -> str:
        state = "capturing" if self._capture else "captured" if self._program else "empty"
        return f"<CUDAGraph of {self._backend.name} on {self._device!r}, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("A CUDAGraph cannot be copied or pickled. Capture another.")

    def capture_begin(
        self, pool: Pool | None = None, capture_error_mode: str | None = None
    ) -> None:
        """Start recording this thread's work. The arguments win over the constructor's."""
        self._begin(pool, capture_error_mode, None)

    def _begin(self, pool: Pool | None, mode: str | None, stream: Stream | None) -> Capture:
        mode = self._mode if mode is None else config.capture_mode(mode)
        pool = self.pool() if pool is None else self._checked(pool)
        self._require_blank()
        capture = Capture(pool, mode, stream, watches_default_stream=True)
        try:
            self._require_blank()  # another thread may have captured while this one waited
        except GraphStateError:
            capture.abort()
            raise
        self._dump_folder = inspecting.dump_folder()
        if self._names_operators or self._dump_folder:
            capture.watch(OperatorLog(capture))
        self._capture, self._pool = capture, pool
        capture.program.retained += self._retained
        self._retained.clear()
        self._if_dropped = weakref.finalize(self, _abort_if_own, capture)
        self._if_dropped.atexit = False  # the session aborts it, clear of libraries' finalizers
        return capture

    def capture_end(self) -> None:
        """Stop recording. After a `CaptureError` the graph is blank, and can capture again."""
        capture = self._take_capture("capture_end")
        try:
            self._program = program = capture.end()
            if caveat := program.caveat:
                raise CaptureError(caveat)
        except BaseException:
            self.reset()
            raise
        if not program.has_breaks and program.segments[0].is_empty:
            warn(
                "The CUDA Graph is empty, so replay does nothing. Check that the work ran on this "
                f"thread's current stream, on {self._device!r}, with {self._backend.name} arrays."
            )
        if self._dump_folder:
            inspecting.dump_into(self._dump_folder, program)

    def replay(self, stream: Any = None) -> None:
        """Launch the work on the current stream, or on `stream`, without waiting for it."""
        program = self._program or self._captured("replay")
        if session.active:
            session.before_replay(self._backend)
        program.launch(None if stream is None else Stream.of(stream))
        if cupti.lingering:
            count_replay()

    def reset(self) -> None:
        """Discard what was captured, or is being captured, and let go of its memory."""
        if self._capture:
            self._take_capture("reset").abort()
        self._program = None
        self._retained.clear()
        self._pool = self._given_pool

    def pool(self) -> Pool:
        """The pool that this graph captured into, or will."""
        if self._pool is None and self._last_pool:
            self._pool = self._last_pool()  # after a reset it lives on only if the user holds it
        if self._pool is None:
            self._pool = self._checked(Pool(backend=self._backend, device=self._device.index))
            self._last_pool = weakref.ref(self._pool)
        return self._pool

    def retain(self, value: T) -> T:
        """Keep an object alive until the graph is reset or dropped."""
        program = self._capture.program if self._capture else self._program
        (program.retained if program else self._retained).append(value)
        return value

    def instantiate(self) -> None:
        """Rebuild the executable graph. Needed only after editing `raw_cuda_graph()`."""
        program = self._captured("instantiate")
        with program.fence.lock, self._device.relaxed():
            program.fence.wait()
            for step in program.segments:
                step.instantiate()

    def enable_debug_mode(self) -> None:
        """Have later captures note each node's operator, line and memory. No dump needs it."""
        self._names_operators = True

    def describe(self) -> Description:
        """The graph as data."""
        return inspecting.describe(self._captured("describe"))

    def profile(self, replays: int = 5) -> Description:
        """The same, with each node's GPU time.

        **This replays the graph**, `replays` times and with all its effects, and waits for that.
        It times a copy, so the graph itself stays as it was.
        """
        if type(replays) is not int or replays < 1:
            raise ValueError(f"replays is {replays!r}. Give an integer from 1.")
        program = self._captured("profile")
        session.before_replay(self._backend)
        return inspecting.profile(program, replays)

    def debug_dump(self, path: str | os.PathLike[str], *, verbose: bool | int = False) -> Path:
        """Write one file in the format of its suffix: .json, .html, .svg, .png, or else DOT.

        `verbose` takes the driver's own DOT, with mangled names and every parameter; an int gives
        its flags.
        """
        program = self._captured("debug_dump")
        if not verbose:
            return inspecting.describe(program).dump(path)
        if Path(path).suffix.lower() in (".json", ".html", ".htm"):
            raise ValueError("The driver's verbose dump is DOT. Name a .dot, .svg or .png file.")
        launched = (each.launched_graph for each in program.segments)
        graphs = [each for each in launched if isinstance(each, GpuGraph)]
        if not graphs:
            raise UnsupportedError(
                f"The {self._backend.name} backend has no driver graph. Leave out verbose."
            )
        with program.fence.lock, self._device.relaxed():
            dots = [each.verbose_dot(int(verbose)) for each in graphs]
        return dump_dot("".join(dots), path)

    def raw_cuda_graph(self) -> int:
        """The `CUgraph`, valid until `reset` or `replace_input_ptrs`."""
        return self._raw_segment("raw_cuda_graph").launched_graph.handle

    def raw_cuda_graph_exec(self) -> int:
        """The `CUgraphExec`, valid until `reset`, `instantiate` or `replace_input_ptrs`."""
        executable = self._raw_segment("raw_cuda_graph_exec").executable
        if executable is None:
            raise UnsupportedError(
                f"{self._backend.name} replays this graph itself, since it draws random numbers or "
                "allocates memory, and hides the executable graph. Use replay()."
            )
        return executable.handle

    def replace_input_ptrs(self, old: Any, new: Any) -> None:
        """Make later replays use `new` for `old`: arrays or addresses, or lists of them.

        Where a use could be missed, this raises `UnsupportedError` and changes nothing.
        """
        self._raw_segment("replace_input_ptrs")
        if session.current_capture():
            raise GraphStateError("Pointers cannot be replaced inside a capture. End it first.")
        replace_pointers(self._captured("replace_input_ptrs"), old, new)

    def _checked(self, pool: object) -> Pool:
        return require_match(pool, self._backend, self._device)

    def _require_blank(self) -> None:
        if self._program or self._capture:
            state = "holds a capture" if self._program else "is capturing"
            raise GraphStateError(f"This graph already {state}. Call reset(), or use a new graph.")

    def _take_capture(self, action: str) -> Capture:
        capture = self._capture
        if capture is None:
            raise GraphStateError(f"{action} needs an open capture. Call capture_begin first.")
        if capture.thread is not threading.current_thread():
            raise GraphStateError(
                f"Thread {capture.thread.name!r} began this capture. Call {action} from there."
            )
        assert self._if_dropped
        self._if_dropped.detach()
        self._capture = self._if_dropped = None
        return capture

    def _captured(self, action: str) -> Program:
        if self._program is None:
            state, remedy = (
                ("is still capturing", "Call capture_end first")
                if self._capture
                else ("has none: it is new, was reset, or its capture failed", "Capture first")
            )
            raise GraphStateError(f"{action} needs a capture, and this graph {state}. {remedy}.")
        return self._program

    def _raw_segment(self, action: str) -> Segment:
        segment, *others = self._captured(action).segments
        if others:
            raise UnsupportedError(
                f"{action} needs one graph, and eager breaks have cut this capture into several. "
                "Capture the part that it concerns by itself."
            )
        if not self._backend.capabilities.raw_graphs:
            raise UnsupportedError(
                f"The {self._backend.name} backend has no driver graph for {action}. "
                "Use a GPU backend."
            )
        return segment


def _abort_if_own(capture: Capture) -> None:
    if capture.thread is threading.current_thread():
        capture.abort()


@contextmanager
def graph(
    cuda_graph: CUDAGraph,
    pool: Pool | None = None,
    stream: Any = None,
    capture_error_mode: str | None = None,
) -> Iterator[CUDAGraph]:
    """Capture the block into `cuda_graph`. Any exception discards the capture."""
    if not isinstance(cuda_graph, CUDAGraph):
        raise TypeError(f"{cuda_graph!r} is not a ug.CUDAGraph. Write ug.graph(ug.CUDAGraph()).")
    capture = cuda_graph._begin(
        pool, capture_error_mode, None if stream is None else Stream.of(stream)
    )
    try:
        yield cuda_graph
    except BaseException as raised:
        if not capture.is_open:
            raise
        try:
            error = capture.blame(raised)
        finally:
            cuda_graph.reset()
        if error:
            raise error from error.__cause__
        raise
    if capture.is_open:
        cuda_graph.capture_end()
