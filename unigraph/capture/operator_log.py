"""Watches operators only to tell which made which nodes, and on what memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from unigraph.backend import Audit, Host
from unigraph.backend.operand import FixedOperand, Operand
from unigraph.capture.ops import Kind

if TYPE_CHECKING:
    from unigraph.capture.session import Capture


def kind_of(is_trusted: bool) -> Kind:
    return Kind.OPERATOR if is_trusted else Kind.OPAQUE


class OperatorLog:
    """Hands a backend's operators to a capture. It refuses none: the driver will, if it must."""

    def __init__(self, capture: Capture | None = None) -> None:
        self.capturing = capture is not None
        self.uses_libraries = self.uses_collectives = self.tracks_gradients = self.is_blind = False
        self.uses_extensions = self.uses_wrappers = self.needs_casts = False
        self.spent: set[Hashable] = set()
        self.dispatched = 0
        self.written: set[int] = set()
        self.cast: set[int] = set()
        self.audit: Callable[[Audit], None] | None = None
        self.host: Host | None = None
        self.fusion: Any = None
        self.unmonitored: Callable[[], AbstractContextManager[object]] = nullcontext
        self.reveals_capture = True
        self.capture = capture
        if capture:
            capture.flow.is_watched = True

    @property
    def is_in_body(self) -> bool:
        return bool(self.capture and self.capture.flow.construct)

    def refuse(self, cause: str, remedy: str) -> None:
        pass

    def refuse_in_body(self, cause: str, remedy: str) -> None:
        if self.capture:
            self.capture.refuse_in_body(cause, remedy)

    def operator(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> AbstractContextManager[list[Any]]:
        return self._logged(name, reads, writes, is_trusted)

    @contextmanager
    def _logged(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> Iterator[list[Any]]:
        capture = self.capture
        assert capture
        given = self.operands(reads)
        known = {each.storage.extent for each in given}
        tracker, results = capture.memory_tracker, list[Operand]()
        with tracker.work(name, None, given, self.operands(writes), results, kind_of(is_trusted)):
            made: list[Any] = []
            yield made
            results += self.operands(made)
            tracker.allocations += {each.storage.extent for each in results} - known

    def operands(self, arrays: Sequence[Any]) -> list[Operand]:
        operands = []
        for array in arrays:
            try:
                operands.append(FixedOperand.of(array))
            except (TypeError, RuntimeError):  # a wrapper has no storage
                self.is_blind = True
        return operands
