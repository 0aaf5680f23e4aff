"""Takes what a backend sees of a call's operators, and hands it to the capture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from unigraph.backend.operand import Operand
from unigraph.capture.operator_log import OperatorLog
from unigraph.capture.session import Capture
from unigraph.portable.work import capture_for
from unigraph.runner.lanes import Lanes
from unigraph.runner.report import Blocker


class CallObserver(OperatorLog):
    def __init__(self, capture: Capture | None = None, lanes: Lanes | None = None) -> None:
        self.on_gradients: Callable[[], None] = lambda: None
        """Called before an operator that autograd records. It may raise."""
        super().__init__(capture)
        self.blocker: Blocker | None = None
        self._lanes = lanes
        self._count = self._nodes = 0
        self._barriers: set[int] = set()
        self._has_own_streams = False

    @property
    def tracks_gradients(self) -> bool:
        return self._tracks_gradients

    @tracks_gradients.setter
    def tracks_gradients(self, value: bool) -> None:
        self._tracks_gradients = value
        if value:
            self.on_gradients()

    def refuse(self, cause: str, remedy: str) -> None:
        if self._capture:
            self.blocker = self.blocker or Blocker(cause, remedy)
            raise self._capture.fail(cause, remedy)

    @contextmanager
    def operator(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> Iterator[list[Any]]:
        capture = self._capture
        assert capture
        stream = capture.backend.stream_handle(capture.device.index)
        capture.require_stream(stream)
        self._has_own_streams |= stream != capture.stream.handle
        given, written = self._operands(reads), self._operands(writes)
        known = {each.storage.extent for each in given}
        allocated: list[Any] = []
        made: list[Operand] = []
        if is_trusted:
            self._note_unseen_work()
        lane: AbstractContextManager[int] = nullcontext(stream)
        if self._lanes and is_trusted:  # any other stays on the captured stream, as a barrier
            lane = self._lanes.operator(given, written, made)
        with lane as stream, capture.ledger.work(name, stream, given, written):
            yield allocated
            made += self._operands(allocated)
            for block in dict.fromkeys(each.storage.extent for each in made):
                if block not in known and (is_trusted or capture.ledger.allocated(block.start)):
                    capture.ledger.note_allocation(block)
        if is_trusted:
            self._count, self._nodes = self._count + 1, capture.node_count()

    def _note_unseen_work(self) -> None:
        assert self._capture
        if self._capture.node_count() != self._nodes:
            self._barriers.add(self._count)

    def barriers(self) -> frozenset[int] | None:
        """The operators that follow unseen work. None if there is nothing to run in parallel."""
        self._note_unseen_work()
        is_fit = self._count > 1 and not (self.is_blind or self._has_own_streams)
        return frozenset(self._barriers) if is_fit else None

    def _operands(self, arrays: Sequence[Any]) -> list[Operand]:
        operands = super()._operands(arrays)
        for operand in operands:
            capture_for(operand.backend, operand.layout.device)
        return operands
