"""A graph memory pool for frameworks that have none."""

from __future__ import annotations

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.contract import Recorded
from unigraph.backend.pressure import give_way
from unigraph.backend.stream import Stream
from unigraph.driver.api import OutOfMemoryError
from unigraph.driver.layout import Extent
from unigraph.driver.protocol import Device, Graph

GRANULE = 512
_PAGE = 2 << 20
_SMALL = 1 << 20


def round_up(nbytes: int, unit: int) -> int:
    return -(-max(nbytes, 1) // unit) * unit


class Allocation:
    """Memory from the device, given back when this object dies."""

    def __init__(self, device: Device, nbytes: int) -> None:
        try:
            self.address = device.allocate(nbytes)
        except OutOfMemoryError:
            if not give_way(device.index):
                raise
            self.address = device.allocate(nbytes)
        self.nbytes = nbytes
        capture_lock.after_death(self, partial(device.free, self.address))


class _Chunk:
    """An allocation and its free ranges, as sorted (address, size) pairs."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.memory = Allocation(device, nbytes)
        self.gaps = [(self.memory.address, nbytes)]

    def take(self, gap: int, nbytes: int) -> int:
        address, size = self.gaps[gap]
        self.gaps[gap : gap + 1] = [(address + nbytes, size - nbytes)] if size > nbytes else []
        return address

    def give_back(self, address: int, nbytes: int) -> None:
        at = bisect.bisect(self.gaps, (address, 0))
        if at < len(self.gaps) and self.gaps[at][0] == address + nbytes:
            nbytes += self.gaps.pop(at)[1]
        if at and sum(self.gaps[at - 1]) == address:
            at -= 1
            address, before = self.gaps.pop(at)
            nbytes += before
        self.gaps.insert(at, (address, nbytes))


class Block:
    """Part of a chunk, which it keeps alive. The range is free again when this object dies."""

    def __init__(
        self, chunk: _Chunk, address: int, nbytes: int, freed: deque[tuple[_Chunk, int, int]]
    ) -> None:
        self.address = address
        self.nbytes = nbytes
        self._chunk = chunk
        self._freed = weakref.ref(freed)  # or a closed pool's queue would keep chunks alive

    def __del__(self) -> None:
        # Only queued, since the collector may run this in the middle of an allocation.
        if (freed := self._freed()) is not None:
            freed.append((self._chunk, self.address, self.nbytes))


class ArenaPool:
    """Best fit over chunks. `route` makes the framework allocate from a recording."""

    def __init__(
        self, device: Device, route: Callable[[ArenaRecording], AbstractContextManager[object]]
    ) -> None:
        self.device = device
        self.route = route
        # Branches run side by side, so they never share memory. Small blocks are kept apart
        # from large ones, or a small result would split the room of a large temporary.
        self._chunks: dict[tuple[int | None, bool], list[_Chunk]] = {}
        self._freed: deque[tuple[_Chunk, int, int]] = deque()
        self._lock = threading.Lock()

    def begin(self, stream: Stream, mode: str) -> ArenaRecording:
        return ArenaRecording(self, stream.handle, mode)

    def join(self, stream: Stream) -> ArenaRecording:
        return ArenaRecording(self, stream.handle, None)

    def allocate(self, nbytes: int, branch: int | None) -> Block:
        nbytes = round_up(nbytes, GRANULE)
        with self._lock:
            while self._freed:
                chunk, address, size = self._freed.popleft()
                chunk.give_back(address, size)
            chunks = self._chunks.setdefault((branch, nbytes <= _SMALL), [])
            fits = [
                (size, number, gap)
                for number, chunk in enumerate(chunks)
                for gap, (_, size) in enumerate(chunk.gaps)
                if size >= nbytes
            ]
            if not fits:
                chunks.append(_Chunk(self.device, round_up(nbytes, _PAGE)))
            _, number, gap = min(fits, default=(0, -1, 0))
            return Block(chunks[number], chunks[number].take(gap, nbytes), nbytes, self._freed)

    def reserved_bytes(self) -> int:
        with self._lock:
            return sum(chunk.memory.nbytes for kind in self._chunks.values() for chunk in kind)

    def extents(self) -> list[Extent]:
        with self._lock:
            memories = [chunk.memory for kind in self._chunks.values() for chunk in kind]
        return [Extent(each.address, each.address + each.nbytes) for each in memories]

    def close(self) -> None:
        self._chunks.clear()
        self._freed = deque()


class ArenaRecording:
    def __init__(self, pool: ArenaPool, stream: int, mode: str | None) -> None:
        """With no `mode` it is a guest's, and the leader begins and ends the capture."""
        self.device = pool.device
        self.stream = stream
        self._pool = pool
        self._blocks: set[int] = set()
        self.lease: Callable[[Block], object] | None = None
        """If the core has set it: gives what the framework is to hold in place of a new block."""
        with ExitStack() as routing:
            routing.enter_context(pool.route(self))
            if mode:
                self.device.begin_capture(stream, mode)
            self._routing = routing.pop_all()

    @property
    def is_used(self) -> bool:
        return bool(self._blocks)

    def includes(self, stream: int) -> bool:
        return stream == self.stream or (
            (own := self.device.capture_id(self.stream)) is not None
            and own == self.device.capture_id(stream)
        )

    def allocate(self, nbytes: int, stream: int) -> Block:
        block = self._pool.allocate(nbytes, None if stream == self.stream else stream)
        self._blocks.add(block.address)
        return block

    def allocated(self, storage: int) -> bool:
        return storage in self._blocks

    def end(self) -> Recorded:
        return self.leave(self.device.end_capture(self.stream))

    def leave(self, graph: Graph) -> Recorded:
        self.discard()
        return Recorded(graph)

    def discard(self) -> None:
        self._routing.close()
