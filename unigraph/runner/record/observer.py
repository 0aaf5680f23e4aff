"""Takes what a backend sees of a call's operators, and hands it to the capture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from unigraph.backend.operand import Operand
from unigraph.capture.operator_log import OperatorLog
from unigraph.capture.session import Capture
from unigraph.driver.strays import Detector
from unigraph.location import calling_line, with_inner_line
from unigraph.portable.work import capture_for
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.record.operators import Operator
from unigraph.runner.record.outline import Outline
from unigraph.runner.record.rewriting.branches import Branches
from unigraph.runner.record.rewriting.fusing import Fuser


class CallObserver(OperatorLog):
    def __init__(
        self,
        capture: Capture | None = None,
        branches: Branches | None = None,
        detector: Detector | None = None,
        needs_casts: bool = False,
    ) -> None:
        self.on_gradients: Callable[[], None] = lambda: None
        """Called before an operator that autograd records. It may raise."""
        super().__init__(capture)
        self.reveals_capture, self.needs_casts = False, needs_casts
        self.fallback: Fallback | None = None
        self.has_own_streams = self.has_untrusted = False
        self.operators = 0
        """How many operators the function has run."""
        self.before_operator: Callable[[], None] | None = None
        """A callback ahead of each operator. If it ends the capture, the operator runs."""
        self.outline: Outline | None = None
        self.fusion: Fuser | None = None
        self.branches, self.detector = branches, detector

    @property
    def tracks_gradients(self) -> bool:
        return self._tracks_gradients

    @tracks_gradients.setter
    def tracks_gradients(self, value: bool) -> None:
        self._tracks_gradients = value
        if value:
            self.on_gradients()

    def refuse(self, cause: str, remedy: str) -> None:
        if self.capture:
            where = with_inner_line(calling_line())
            self.fallback = self.fallback or Fallback(Code.CAPTURE, cause, remedy, where)
            raise self.capture.fail(cause, remedy)

    def operator(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> AbstractContextManager[list[Any]]:
        if self.before_operator:
            self.before_operator()
            if not self.capturing:
                return nullcontext([])
        self.operators += 1
        return Operator(self, name, self.operands(reads), self.operands(writes), is_trusted)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Surround operators of unigraph's own, which a rerun of the call does not have."""
        saved, self.before_operator = (self.operators, self.before_operator), None
        try:
            yield
        finally:
            self.operators, self.before_operator = saved

    def unchecked(self) -> AbstractContextManager[object]:
        """Surrounds work that is no stray, on whichever stream."""
        return self.detector.paused() if self.detector else nullcontext()

    def note_step(self, name: str, arrays: Sequence[Any]) -> None:
        if self.outline:
            self.outline.add_work(name, self.operands(arrays))

    def operands(self, arrays: Sequence[Any]) -> list[Operand]:
        operands, capture = super().operands(arrays), self.capture
        for _, backend, layout in operands:
            if not (
                capture and backend is capture.backend and layout.device == capture.device.index
            ):
                capture_for(backend, layout.device)
        return operands
