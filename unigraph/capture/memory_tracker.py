"""Records a capture's ops: what each allocates, reads and writes, and which nodes it made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from unigraph.backend import Extent, Recording
from unigraph.backend.operand import Operand
from unigraph.capture.ops import Buffer, Kind, Op, Value, shared
from unigraph.capture.program import Program
from unigraph.capture.visits import Visits
from unigraph.interrupts import shield
from unigraph.location import Location, model_line


class Begun(NamedTuple):
    """An op that has yet to end."""

    reads: Sequence[Operand]
    writes: Sequence[Operand]
    values: tuple[tuple[Value, ...], tuple[Value, ...]]
    nodes: int | None
    """How many its segment had before it."""
    is_inner: bool
    """Whether it is part of another op, which owns its nodes."""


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
        self._buffers: dict[Extent, Buffer] = {}  # the latest at each extent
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

    @property
    def is_in_op(self) -> bool:
        return self._is_tracing

    def allocated(self, storage: int) -> bool:
        """Whether the live block at an address is known to come from this capture."""
        return storage in self._allocated or any(
            recording.allocated(storage) for recording in self._recordings
        )

    def note_allocation(self, block: Extent) -> None:
        if block.stop > block.start:
            self._allocated.add(block.start)
            self.allocations.append(block)
            self._buffers[block] = Buffer(block, len(self._program.buffers))
            self._program.buffers.append(self._buffers[block])

    def values_of(self, operands: Sequence[Operand]) -> tuple[Value, ...]:
        values = []
        for operand in operands:
            extent = operand.storage.extent
            if buffer := self._buffers.get(extent):
                values.append(Value(buffer, operand.layout))
            else:
                values.append(shared(Value(Buffer(extent), operand.layout)))
        return tuple(values)

    def add_call(
        self,
        kind: Kind,
        name: str,
        where: Location | None,
        reads: Sequence[Operand],
        writes: Sequence[Operand],
    ) -> None:
        """Record a call that is made between two segments."""
        values = self.values_of(reads), self.values_of(writes)
        self._program.ops.append(Op(kind, name, where, *values, step=len(self._program.steps)))

    def begin_work(
        self, is_named: bool, reads: Sequence[Operand], writes: Sequence[Operand]
    ) -> Begun:
        """Note the start of an op. `end_work` or `drop_work` has to follow."""
        given = self.values_of(reads), self.values_of(writes)
        if self._is_recording and not self._is_tracing:
            shield.deliver()
        begun = Begun(
            reads, writes, given, self._node_count() if is_named else None, self._is_tracing
        )
        self._is_tracing = True
        return begun

    def drop_work(self, begun: Begun) -> None:
        self._is_tracing = begun.is_inner

    def end_work(
        self,
        begun: Begun,
        name: str | None,
        stream: int | None,
        results: Sequence[Operand],
        kind: Kind,
    ) -> None:
        """Record the op, and keep its arrays from outside the capture alive.

        Work with no `name` is one node. Work with no `stream` keeps nothing alive.
        """
        reads, writes, given, before, self._is_tracing = begun
        count = self._node_count()
        self.latest_nodes = nodes = range(count - 1 if before is None else before, count)
        where, since = None, []
        if begun.is_inner or not self._is_recording:
            nodes = range(count, count)
        elif nodes:
            where, since = shared(model_line()), self.allocations[self._traced_allocations :]
            self._traced_allocations = len(self.allocations)
        made, step = self.values_of(results), len(self._program.steps)
        self._program.ops.append(Op(kind, shared(name), where, *given, made, step, nodes, since))
        if stream is not None:
            self._keep((*reads, *writes), stream)

    @contextmanager
    def work(
        self,
        name: str | None,
        stream: int | None,
        reads: Sequence[Operand],
        writes: Sequence[Operand],
        results: Sequence[Operand] = (),
        kind: Kind = Kind.KERNEL,
    ) -> Iterator[None]:
        """Record the block's work as an op. `results` is filled in by the end of the block."""
        begun = self.begin_work(bool(name), reads, writes)
        try:
            yield
        finally:
            self.drop_work(begun)
        self.end_work(begun, name, stream, results, kind)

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
