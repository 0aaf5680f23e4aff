"""What a capture allocates, reads and writes, and which work made which nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from unigraph.backend import Extent, Recording
from unigraph.backend.operand import Operand
from unigraph.capture.program import Access, Program, Work, shared
from unigraph.capture.visits import Visits
from unigraph.interrupts import shield
from unigraph.location import model_line


class MemoryTracker:
    def __init__(self, program: Program, stream: int) -> None:
        self.allocations: list[Extent] = []
        """The blocks that the capture is known to have allocated, in order."""
        self.latest_nodes = range(0)
        """Those of the work that ended last, in its segment."""
        self._program, self._stream = program, stream
        self._node_count = partial(program.device.captured_nodes, stream)
        self._is_tracing = self._is_recording = False
        self._traced_allocations = 0
        self._allocated: set[int] = set()
        self._outside: set[tuple[int, int]] = set()  # arrays already kept, by id and address
        self._on_branches: list[object] = []
        self._recordings: list[Recording | Visits] = []

    def begin_segment(self, recording: Recording, visits: Visits) -> None:
        self._recordings += visits, recording
        self._is_recording = True

    def end_segment(self) -> None:
        self._on_branches.clear()
        self._is_recording = False

    def close(self) -> None:
        """Tracebacks hold this object, and must not hold the memory."""
        self.end_segment()
        self._recordings.clear()
        del self._program

    def allocated(self, storage: int) -> bool:
        """Whether the live block at an address is known to come from this capture."""
        return storage in self._allocated or any(
            recording.allocated(storage) for recording in self._recordings
        )

    def note_allocation(self, block: Extent) -> None:
        if block.stop > block.start:
            self._allocated.add(block.start)
            self.allocations.append(block)

    @contextmanager
    def work(
        self,
        operator: str | None,
        stream: int | None,
        reads: Sequence[Operand],
        writes: Sequence[Operand],
    ) -> Iterator[None]:
        """Surrounds work on known arrays, and keeps alive those from outside the capture.

        Portable work has no `operator`, and is one node. Work with no `stream` is only traced.
        """
        access = Access(
            tuple([shared(each.layout.extent) for each in reads]),
            tuple([shared(each.layout.extent) for each in writes]),
        )
        was_tracing = self._is_tracing
        if is_traced := self._is_recording and not was_tracing:
            shield.deliver()
        before, older = self._node_count() if operator else None, len(self.allocations)
        self._is_tracing = True
        try:
            yield
        finally:
            self._is_tracing = was_tracing
        count = self._node_count()
        self.latest_nodes = range(count - 1 if before is None else before, count)
        if is_traced:  # not inside an operator, nor between segments
            self._trace(operator, access, self.allocations[older:])
            self._program.dtypes.update(each.layout.dtype for each in reads)
        if stream is not None:
            self._keep((*reads, *writes), stream)
            self._program.accesses.append(access)

    def _trace(self, operator: str | None, access: Access, made: list[Extent]) -> None:
        if nodes := self.latest_nodes:
            since = self.allocations[self._traced_allocations :]
            self._traced_allocations = len(self.allocations)
            step, written = len(self._program.steps), (*access.writes, *made)
            work = Work(
                step, nodes, shared(operator), shared(model_line()), access.reads, written, since
            )
            self._program.trace.append(work)

    def _keep(self, operands: Sequence[Operand], stream: int) -> None:
        for operand in operands:
            if (key := (id(operand.array), operand.layout.address)) in self._outside:
                continue
            extent, owner = operand.storage
            if extent in self._program.kept or not self.allocated(extent.start):
                self._program.keep(extent, owner)
                self._outside.add(key)
            elif stream != self._stream:
                self._on_branches.append(owner)  # not to be reused while the branch may run
