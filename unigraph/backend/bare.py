"""A backend with no framework under it: streams, arrays and pools from the device alone."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unigraph.backend.arena import GRANULE, Allocation, ArenaPool, ArenaRecording, round_up
from unigraph.backend.array import Array
from unigraph.backend.contract import Backend, MemoryPool, Storage
from unigraph.backend.stream import Stream
from unigraph.driver.layout import ITEM_SIZES, Extent, Layout
from unigraph.driver.protocol import Device

_DEFAULT_STREAM = Stream(0, lasting=True)
_MOST_SPARE_BYTES = 64 << 20
_Shelf = tuple[Device, int, int]  # device, stream and size


class _Spares:
    """Freed memory, kept for its own stream, since the driver's free waits for the whole device."""

    def __init__(self) -> None:
        self._shelves: dict[_Shelf, list[Allocation]] = {}
        # Held here, not by the loan: in a garbage cycle it would be freed before it came back.
        self._lent: dict[int, Allocation] = {}
        self._bytes = 0
        self._lock = threading.RLock()

    def lend(self, device: Device, stream: int, nbytes: int) -> _Loan:
        shelf = (device, stream, round_up(nbytes, GRANULE))
        with self._lock:
            spare = self._shelves.get(shelf)
            memory = spare.pop() if spare else None
            self._bytes -= memory.nbytes if memory else 0
        memory = memory or Allocation(device, shelf[2])
        self._lent[memory.address] = memory
        return _Loan(self, shelf, memory.address)

    def take_back(self, shelf: _Shelf, address: int) -> None:
        memory = self._lent.pop(address)
        if memory.nbytes <= _MOST_SPARE_BYTES // 2:
            with self._lock:
                if self._bytes + memory.nbytes > _MOST_SPARE_BYTES:
                    self._bytes, self._shelves = 0, {}
                self._bytes += memory.nbytes
                self._shelves.setdefault(shelf, []).append(memory)


class _Loan:
    __slots__ = ("_shelf", "_spares", "address")

    def __init__(self, spares: _Spares, shelf: _Shelf, address: int) -> None:
        self._spares, self._shelf, self.address = spares, shelf, address

    def __del__(self) -> None:
        self._spares.take_back(self._shelf, self.address)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.device: int | None = None


class BareBackend(Backend):
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._spares = _Spares()
        self._recording: ArenaRecording | None = None

    def default_device(self) -> int:
        return 0

    def current_device(self) -> int:
        chosen = self._thread.device
        return self.default_device() if chosen is None else chosen

    def current_stream(self, device: int) -> Stream:
        return self._thread.streams.get(device, _DEFAULT_STREAM)

    def stream_handle(self, device: int) -> int:
        return self._thread.streams.get(device, _DEFAULT_STREAM).handle

    @contextmanager
    def use_stream(self, stream: Stream, device: int) -> Iterator[None]:
        thread = self._thread
        previous = thread.device, self.current_stream(device)
        thread.device, thread.streams[device] = device, stream
        try:
            yield
        finally:
            thread.device, thread.streams[device] = previous

    def create_pool(self, device: Device) -> MemoryPool:
        return ArenaPool(device, self.route)

    @contextmanager
    def route(self, recording: ArenaRecording) -> Iterator[None]:
        self._recording = recording
        try:
            yield
        finally:
            self._recording = None

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), Array) and value.backend is self

    def layout(self, array: Array) -> Layout:
        return array.layout

    def storage(self, array: Array) -> Storage:
        return array.storage

    def allocate(self, nbytes: int, device: int) -> Storage:
        """Memory for the current stream: from the pool if that stream is being captured."""
        stream, recording, target = self.stream_handle(device), self._recording, self.device(device)
        block: Any
        if recording and recording.device is target and recording.includes(stream):
            block = recording.allocate(nbytes, stream)
        else:
            block = self._spares.lend(target, stream, nbytes)
        return Storage(Extent(block.address, block.address + nbytes), block)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        storage = self.allocate(math.prod(shape) * ITEM_SIZES[dtype], device)
        return Array(self, Layout.row_major(storage.extent.start, shape, dtype, device), storage)

    def adopt(self, view: Array) -> Array:
        return view
