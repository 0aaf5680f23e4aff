"""Takes what a backend sees of a call's operators, and hands it to the capture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from unigraph.backend.operand import Operand
from unigraph.capture.operator_log import OperatorLog, kind_of
from unigraph.capture.session import Capture
from unigraph.driver.strays import Detector
from unigraph.location import calling_line, with_inner_line
from unigraph.portable.work import capture_for
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.record.outline import Outline
from unigraph.runner.record.rewriting.branches import Branches
from unigraph.runner.record.rewriting.fusing import Fuser


class CallObserver(OperatorLog):
    def __init__(
        self,
        capture: Capture | None = None,
        branches: Branches | None = None,
        detector: Detector | None = None,
    ) -> None:
        self.on_gradients: Callable[[], None] = lambda: None
        """Called before an operator that autograd records. It may raise."""
        super().__init__(capture)
        self.fallback: Fallback | None = None
        self.has_own_streams = self.has_untrusted = False
        self.hides_capture = True
        """Whether a library that asks if a capture is running gets eager's answer."""
        self.was_asked = False
        self.outline: Outline | None = None
        self.fusion: Fuser | None = None
        self._branches, self._detector = branches, detector

    @property
    def tracks_gradients(self) -> bool:
        return self._tracks_gradients

    @tracks_gradients.setter
    def tracks_gradients(self, value: bool) -> None:
        self._tracks_gradients = value
        if value:
            self.on_gradients()

    def reveals_capture(self) -> bool:
        self.was_asked = True
        return not self.hides_capture

    def refuse(self, cause: str, remedy: str) -> None:
        if self._capture:
            where = with_inner_line(calling_line())
            self.fallback = self.fallback or Fallback(Code.CAPTURE, cause, remedy, where)
            raise self._capture.fail(cause, remedy)

    @contextmanager
    def operator(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> Iterator[list[Any]]:
        capture = self._capture
        assert capture
        stream = capture.backend.stream_handle(capture.device.index)
        capture.require_stream(stream)
        self.has_own_streams |= stream != capture.stream.handle
        given, written = self._operands(reads), self._operands(writes)
        allocated: list[Any] = []
        made: list[Operand] = []
        fuser = self.fusion if is_trusted else None
        follows_barrier = bool(fuser and fuser.follows_barrier())
        is_deferred = fuser and fuser.kernel
        with nullcontext() if is_deferred else self._work(name, given, written, made, is_trusted):
            yield allocated
            made += self._operands(allocated)
            known = {each.storage.extent for each in given}
            blocks = [each.storage.extent for each in made if each.storage.extent not in known]
            for block in dict.fromkeys(blocks):
                if is_trusted or capture.memory_tracker.allocated(block.start):
                    capture.memory_tracker.note_allocation(block)
        if self.outline:
            self.outline.add_work(name, given)
            self.outline.add_blocks(blocks)
        if fuser:
            fuser.add_step(name, given, written, made, follows_barrier, self._work)
        elif self.fusion:
            self.fusion.note_barrier()

    @contextmanager
    def _work(
        self,
        name: str,
        given: list[Operand],
        written: list[Operand],
        made: Sequence[Operand] = (),
        is_trusted: bool = True,
    ) -> Iterator[None]:
        """Surrounds what is launched. `made` is filled in by the end."""
        capture = self._capture
        assert capture
        branch: AbstractContextManager[int]
        if self._branches and is_trusted:  # any other stays on the captured stream, as a barrier
            branch = self._branches.operator(given, written, made)
        else:
            branch = nullcontext(capture.backend.stream_handle(capture.device.index))
        # What a framework's own operator does on other streams is set-up, which has to run.
        unchecked = self.unchecked() if is_trusted else nullcontext()
        tracker, kind = capture.memory_tracker, kind_of(is_trusted)
        with unchecked, branch as stream, tracker.work(name, stream, given, written, made, kind):
            yield
        self.has_untrusted |= not is_trusted and bool(tracker.latest_nodes)

    def unchecked(self) -> AbstractContextManager[object]:
        """Surrounds work that is no stray, on whichever stream."""
        return self._detector.paused() if self._detector else nullcontext()

    def note_step(self, name: str, arrays: Sequence[Any]) -> None:
        if self.outline:
            self.outline.add_work(name, self._operands(arrays))

    def _operands(self, arrays: Sequence[Any]) -> list[Operand]:
        operands, capture = super()._operands(arrays), self._capture
        for _, backend, layout in operands:
            if not (
                capture and backend is capture.backend and layout.device == capture.device.index
            ):
                capture_for(backend, layout.device)
        return operands
