"""Captures each operator on the stream that its trace gives it, and orders them by their memory.

Rewiring the edges of a plain capture would not do: operators reuse scratch memory that no hook
sees, and only separate streams give them separate scratch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from contextlib import contextmanager

from unigraph.backend import Extent, Stream
from unigraph.backend.operand import Operand
from unigraph.capture.ops import operators_in
from unigraph.capture.session import Capture
from unigraph.driver.protocol import Event
from unigraph.runner.trace.trace import Trace

STREAMS = 8


def _blocks_of(operands: Sequence[Operand]) -> frozenset[Extent]:
    return frozenset([each.storage.extent for each in operands if each.layout.nbytes])


class Dependencies:
    """Which earlier operators, by number, each has to wait for, given the blocks that it uses."""

    def __init__(self) -> None:
        self._writer: dict[Hashable, int] = {}
        self._readers: defaultdict[Hashable, list[int]] = defaultdict(list)

    def of(self, reads: Set[Hashable], writes: Set[Hashable]) -> set[int]:
        needs = {self._writer[block] for block in reads | writes if block in self._writer}
        return needs.union(*(self._readers[block] for block in writes))

    def add(self, number: int, reads: Set[Hashable], writes: Set[Hashable]) -> None:
        """`writes` includes what it allocates."""
        for block in reads:
            self._readers[block].append(number)
        for block in writes:
            self._writer[block], self._readers[block] = number, []


class Branches:
    """The waits come from this capture's own blocks, so any choice of streams is safe."""

    def __init__(self, capture: Capture, streams: Sequence[Stream], trace: Trace) -> None:
        self._capture, self._streams = capture, streams
        operators = operators_in(trace.ops)
        self._planned = [op for op, _ in operators]
        self._barriers = {at for at, (_, follows) in enumerate(operators) if follows}
        self._done: list[tuple[int, Event]] = []  # each operator's stream, and its end
        self._start: Event | None = None
        self._forked: set[int] = set()
        self._dependencies = Dependencies()

    @contextmanager
    def operator(
        self, reads: Sequence[Operand], writes: Sequence[Operand], made: Sequence[Operand]
    ) -> Iterator[int]:
        """Runs an operator on its branch, and gives the stream. `made` is filled in by then."""
        capture, number = self._capture, len(self._done)
        index = (self._planned[number].stream or 0) if number < len(self._planned) else 0
        stream = self._streams[index]
        if self._start is None:
            self._start = capture.device.create_event()
            self._start.record(capture.stream.handle)
        if index not in self._forked:
            self._start.hold_back(stream.handle)
            self._forked.add(index)
        read, written = _blocks_of(reads), _blocks_of(writes)
        latest = dict(self._done[each] for each in sorted(self._dependencies.of(read, written)))
        for other, event in latest.items():
            if other != index:
                event.hold_back(stream.handle)
        with capture.backend.use_stream(stream, capture.device.index):
            yield stream.handle
        self._done.append((index, capture.device.create_event()))
        self._done[-1][1].record(stream.handle)
        self._dependencies.add(number, read, written | (_blocks_of(made) - read))
        if number + 1 in self._barriers or number + 1 >= len(self._planned):
            self.join()

    def join(self) -> None:
        """Make the captured stream wait for all branches. The next operator forks them anew."""
        for index in sorted(self._forked):
            self._capture.device.order(self._streams[index].handle, self._capture.stream.handle)
        self._forked, self._start, self._dependencies = set(), None, Dependencies()
