"""Captures with CuPy's allocations routed to a private pool.

CuPy's default pool would hand a graph's temporaries to other arrays. A second `cupy.MemoryPool`
would do, but it calls cudaMalloc in a way that only the relaxed capture mode allows.
"""

from __future__ import annotations

import dataclasses
import sys
from contextlib import AbstractContextManager, ExitStack
from operator import attrgetter
from typing import Any

import cupy

from unigraph.backend import (
    ArenaPool,
    ArenaRecording,
    Device,
    GpuGraph,
    Graph,
    ModuleOwners,
    Recorded,
    Stream,
)
from unigraph_cupy import plans, private, products

_FROZEN_SEED = (
    "cupy.random drew numbers during the capture, and every replay would repeat them. Draw from "
    "cupy.random.default_rng(), whose state is on the device, or draw outside the capture."
)
_modules = ModuleOwners(attrgetter("ptr"))


def _may_be_cupys(kernel: str) -> bool:
    """Spares a guest the search for the owners of its leader's commonest kernels."""
    return not kernel.startswith(("_ZN2at", "_ZN3phi"))


def pointer_to(address: int, nbytes: int, owner: object, device: int) -> Any:
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, owner, device), 0)


def _route(recording: ArenaRecording) -> AbstractContextManager[object]:
    assert isinstance(recording, _Recording)
    usual, device = cupy.cuda.get_allocator(), recording.device.index

    def allocate(nbytes: int) -> Any:
        stream = cupy.cuda.get_current_stream().ptr
        if cupy.cuda.runtime.getDevice() != device or not recording.includes(stream):
            return usual(nbytes)
        recording.held += plans.being_made(sys._getframe(1))
        recording.has_drawn |= private.is_drawing(sys._getframe(1))
        block = recording.allocate(nbytes, stream)
        owner = recording.lease(block) if recording.lease else block
        return pointer_to(block.address, nbytes, owner, device)

    return cupy.cuda.using_allocator(allocate)  # type: ignore[no-any-return]


class _Recording(ArenaRecording):
    def __init__(self, pool: ArenaPool, stream: int, mode: str | None) -> None:
        self.has_drawn = False
        """Whether a `RandomState` has allocated a result. Its kernels take a seed by value."""
        self.held: list[object] = []
        """What CuPy would otherwise free under the graph."""
        with ExitStack() as tracking:
            tracking.enter_context(plans.capturing(pool.device.index, self.held))
            tracking.enter_context(products.stand_ins.in_place(self))
            super().__init__(pool, stream, mode)
            self._tracking = tracking.pop_all()

    @property
    def is_used(self) -> bool:
        return super().is_used or bool(self.held)

    def discard(self) -> None:
        super().discard()
        self._tracking.close()

    def leave(self, graph: Graph) -> Recorded:
        recorded = super().leave(graph)
        assert isinstance(recorded.graph, GpuGraph)
        self.held += _modules.of(recorded.graph, [cupy.cuda.Module], _may_be_cupys)
        caveat = _FROZEN_SEED if self.has_drawn else None
        return dataclasses.replace(recorded, release=self.held.clear, caveat=caveat)


class CupyPool(ArenaPool):
    def __init__(self, device: Device) -> None:
        super().__init__(device, _route)

    def begin(self, stream: Stream, mode: str) -> ArenaRecording:
        return _Recording(self, stream.handle, mode)

    def join(self, stream: Stream) -> ArenaRecording:
        return _Recording(self, stream.handle, None)
