"""Captures operators that share no memory on separate streams, so that they run side by side.

Rewiring the edges of a plain capture would not do: operators reuse scratch memory that no hook
sees, and only separate streams give them separate scratch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from unigraph.backend import Extent, Stream
from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.driver.protocol import Event

LANES = 8


class _Done(NamedTuple):
    """An operator, by its place in the order of the call."""

    number: int
    lane: int
    event: Event


@dataclass
class _Lane:
    stream: Stream
    last: int = -1  # its latest operator since the last barrier
    is_forked: bool = False


class Lanes:
    """`barriers` numbers the operators before which there is work that cannot be seen into."""

    def __init__(
        self, capture: Capture, streams: Sequence[Stream], barriers: Collection[int]
    ) -> None:
        self._capture = capture
        self._streams = streams
        self._barriers = barriers
        self._count = 0
        self._lanes: list[_Lane] = []
        self._start: Event | None = None
        # By whole blocks, which either are the same or do not overlap.
        self._writer: dict[Extent, _Done] = {}
        self._readers: defaultdict[Extent, list[_Done]] = defaultdict(list)

    @contextmanager
    def operator(
        self, reads: Sequence[Operand], writes: Sequence[Operand], made: Sequence[Operand]
    ) -> Iterator[int]:
        """Runs an operator on a lane, and gives its stream. `made` is filled in by then."""
        capture, number = self._capture, self._count
        if self._start is None:
            self._start = capture.device.create_event()
            self._start.record(capture.stream.handle)
            self._lanes = [_Lane(stream) for stream in self._streams]
        read, written = _blocks(reads), _blocks(writes)
        needs = {self._writer[block] for block in read | written if block in self._writer}
        needs.update(reader for block in written for reader in self._readers[block])
        index = self._choose(needs)
        lane = self._lanes[index]
        if not lane.is_forked:
            self._start.hold_back(lane.stream.handle)
            lane.is_forked = True
        latest = {need.lane: need for need in sorted(needs, key=lambda need: need.number)}
        for need in latest.values():
            if need.lane != index:
                need.event.hold_back(lane.stream.handle)
        with capture.backend.use_stream(lane.stream, capture.device.index):
            yield lane.stream.handle
        done = _Done(number, index, capture.device.create_event())
        done.event.record(lane.stream.handle)
        lane.last = number
        for block in read:
            self._readers[block].append(done)
        for block in written | (_blocks(made) - read):
            self._writer[block], self._readers[block] = done, []
        self._count += 1
        if self._count in self._barriers:
            self.join()

    def _choose(self, needs: Collection[_Done]) -> int:
        """Go on from an operator that is still the last of its lane; else take the idlest lane."""
        tips = [need for need in needs if self._lanes[need.lane].last == need.number]
        if tips:
            return max(tips, key=lambda need: need.number).lane
        return min(range(len(self._lanes)), key=lambda index: self._lanes[index].last)

    def join(self) -> None:
        """Make the captured stream wait for all lanes. The next operator forks them anew."""
        for lane in self._lanes:
            if lane.is_forked:
                self._capture.device.order(lane.stream.handle, self._capture.stream.handle)
        self._lanes, self._start = [], None
        self._writer.clear()
        self._readers.clear()


def _blocks(operands: Sequence[Operand]) -> set[Extent]:
    return {each.storage.extent for each in operands if each.layout.nbytes}
