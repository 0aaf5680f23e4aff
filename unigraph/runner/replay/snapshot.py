"""Saved memory and generators: the one way to undo work on the device.

A replay of `state += x; if state.sum() > 0: ...` saves `state` before it launches. If the check
fails it restores that, so the call can start again, in another graph or eagerly, and each effect
happens once. Dry runs, `explain` and calls that finish eagerly keep their copies in the same way.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from unigraph.backend import Backend, Cell, Extent, Layout, Recorded, Stream
from unigraph.backend.arena import Allocation
from unigraph.capture import Pool
from unigraph.capture.pool import resources_of
from unigraph.capture.program import Program
from unigraph.capture.segment import Segment
from unigraph.capture.streams import own_stream
from unigraph.runner.guards.guard_set import GuardSet

# A pool replays one graph at a time, so its graphs share the room for their copies, by purpose.
_rooms: weakref.WeakKeyDictionary[Pool, weakref.WeakValueDictionary[str, Allocation]]
_rooms = weakref.WeakKeyDictionary()


class Snapshot:
    """Copies of some regions of a device's memory, and the states of some generators.

    It does not keep the regions allocated. A `stream` that is left out is the current one.
    """

    def __init__(self, backend: Backend, device: int, generators: Sequence[Cell] = ()) -> None:
        """Save the generators. It has no regions until `add`."""
        self._backend, self._device = backend, backend.device(device)
        self._generators, self._states = generators, [each.get() for each in generators]
        self._copies: list[tuple[Layout, Layout]] = []  # each region, and where its copy is
        self._arrays: list[Any] = []  # the owners of the copies that `add` has made
        self._saver: Segment | None = None

    @classmethod
    def for_replays(
        cls,
        program: Program,
        pool: Pool,
        purpose: str,
        extents: Sequence[Extent],
        generators: Sequence[Cell],
    ) -> Snapshot:
        """Return a snapshot that is empty until `save`, which allocates nothing and is one launch.

        Make it under `capture_lock`, and use it within the pool's fence. Its contents last until
        the pool's next `save` for the same purpose.
        """
        snapshot = cls(program.backend, program.device.index)
        snapshot._generators = generators
        if nbytes := sum(stop - start for start, stop in extents):
            rooms = _rooms.setdefault(pool, weakref.WeakValueDictionary())
            if not (room := rooms.get(purpose)) or room.nbytes < nbytes:
                room = rooms[purpose] = Allocation(program.device, nbytes)
            program.retained.append(room)
            snapshot._capture_saver(program, pool, extents, room.address)
        return snapshot

    def for_other(self, program: Program, pool: Pool, purpose: str) -> Snapshot:
        """Return one like this, which `for_replays` has made, for another graph of the call."""
        extents = [region.extent for region, _ in self._copies]
        return Snapshot.for_replays(program, pool, purpose, extents, self._generators)

    def _capture_saver(
        self, program: Program, pool: Pool, extents: Sequence[Extent], address: int
    ) -> None:
        device = self._device
        for extent in extents:
            region = Layout.of_bytes(extent, device.index)
            self._copies.append((region, region._replace(address=address)))
            address += region.nbytes
        stream = resources_of(pool).capture_stream().handle
        device.begin_capture(stream, "relaxed")
        try:
            for region, copy in self._copies:
                device.copy(copy, region, stream)
        finally:
            self._saver = Segment(Recorded(device.end_capture(stream)))
            program.aside.append(self._saver)
        self._saver.instantiate()

    def save(self, stream: Stream) -> None:
        """Save the generators, and the extents given to `for_replays`, as they are now."""
        if self._saver:
            self._saver.launch(stream)
        self._states = [each.get() for each in self._generators]

    def add(self, regions: Iterable[Layout | Extent], stream: Stream | None = None) -> None:
        """Save more regions as they are now. Where two overlap, the older copy counts."""
        backend, device = self._backend, self._device
        with own_stream(backend):
            handle = self._handle(stream)
            for each in regions:
                region = each if isinstance(each, Layout) else Layout.of_bytes(each, device.index)
                self._arrays.append(backend.empty(region.shape, region.dtype, device.index))
                copy = backend.layout(self._arrays[-1])
                device.copy(copy, region, handle)
                self._copies.append((region, copy))

    def restore(self, stream: Stream | None = None) -> None:
        """Put back all that was saved. It may be done again."""
        with own_stream(self._backend):
            handle = self._handle(stream)
            for region, copy in reversed(self._copies):
                self._device.copy(region, copy, handle)
        for cell, state in zip(self._generators, self._states, strict=True):
            if cell.set and cell.get() != state:  # setting a state may have effects of its own
                cell.set(state)

    def restore_into(self, target: Layout, part: Layout, stream: Stream | None = None) -> None:
        """Copy the saved contents of `part`, which lies in one saved extent, to other memory."""
        region, copy = next(each for each in self._copies if each[0].extent.overlaps(part.extent))
        source = part._replace(address=part.address - region.address + copy.address)
        self._device.copy(target, source, self._handle(stream))

    def has_drawn(self) -> bool:
        """Return whether a generator has moved since it was saved."""
        return [each.get() for each in self._generators] != self._states

    def differs(self, extent: Extent) -> bool:
        """Return whether any saved byte in an extent has changed. Only extents may be saved."""
        download, handle = self._device.download, self._handle(None)
        with own_stream(self._backend):
            for region, copy in (each for each in self._copies if each[0].extent.overlaps(extent)):
                start, stop = (
                    max(extent.start, region.address),
                    min(extent.stop, region.extent.stop),
                )
                shift = copy.address - region.address
                now, then = (download(Extent(start + by, stop + by), handle) for by in (0, shift))
                if (now != then).any():
                    return True
        return False

    def _handle(self, stream: Stream | None) -> int:
        return self._backend.stream_handle(self._device.index) if stream is None else stream.handle


def device_generators(guards: GuardSet) -> list[Cell]:
    """Return the generators that a replay of the guarded call may advance."""
    return [each.cell for each in guards.volatile if each.cell.kind == "device_random"]
