"""Takes what a backend sees of a call's operators, and hands it to the capture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.location import calling_line
from unigraph.portable.work import capture_for
from unigraph.runner.report import Blocker


def gradient_blocker() -> Blocker:
    return Blocker(
        "it needs gradients",
        "For inference, call it under no_grad(); or freeze the parameters, and clear() it",
        calling_line(),
    )


class CallObserver:
    def __init__(self, capture: Capture | None = None) -> None:
        self.capturing = capture is not None
        self.blocker: Blocker | None = None
        self.is_blind = False
        """An operator was given arrays that have no plain layout."""
        self._capture = capture

    def refuse(self, cause: str, remedy: str) -> None:
        if self._capture:
            self.blocker = self.blocker or Blocker(cause, remedy)
            raise self._capture.fail(cause, remedy)

    def gradient_needed(self) -> None:
        self.blocker = self.blocker or gradient_blocker()
        self.refuse(self.blocker.args[0], self.blocker.remedy)

    @contextmanager
    def operator(self, reads: Sequence[Any], writes: Sequence[Any]) -> Iterator[list[Any]]:
        capture = self._capture
        assert capture
        stream = capture.backend.stream_handle(capture.device.index)
        capture.require_stream(stream)
        allocated: list[Any] = []
        given = self._operands(reads)
        with capture.work(stream, given, self._operands(writes)):
            yield allocated
            known = {each.storage.extent.start for each in given}
            for operand in self._operands(allocated):
                if (start := operand.storage.extent.start) not in known:
                    capture.note_allocation(start)

    def _operands(self, arrays: Sequence[Any]) -> list[Operand]:
        operands = []
        for array in arrays:
            try:
                operand = Operand.of(array)
                operand.storage  # noqa: B018 (a wrapper has none, and raises)
            except (TypeError, RuntimeError):
                self.is_blind = True
            else:
                capture_for(operand.backend, operand.layout.device)
                operands.append(operand)
        return operands
