"""PyTorch in a capture that another backend leads.

Its own graph class would begin the capture itself, so only its allocator takes part. No generator
is registered, and PyTorch therefore refuses to draw random numbers.
"""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch.cuda.graphs import graph_pool_handle

from unigraph.backend import (
    BackendGuest,
    Device,
    Extent,
    GpuDevice,
    GpuGraph,
    Graph,
    Recorded,
    Stream,
)
from unigraph_torch import memory, private
from unigraph_torch.libraries import LibraryUse

_OWN, _CUPYS = "_ZN2at", "cupy_"


class TorchGuest(BackendGuest):
    def __init__(self) -> None:
        super().__init__("torch")

    def can_join(self, device: Device) -> bool:
        # Many programs import it and never use its GPU side, which is slow to start.
        return bool(torch.cuda.is_initialized()) and super().can_join(device)

    def create_pool(self, device: Device) -> _Pool:
        assert isinstance(device, GpuDevice)
        return _Pool(device)


class _Pool:
    def __init__(self, device: GpuDevice) -> None:
        self.device, self.id = device, graph_pool_handle()
        self.segments: list[memory.Segment] = []
        self._release = private.hold_pool(device.index, self.id)

    def join(self, stream: Stream) -> _Visit:
        return _Visit(self, stream)

    def reserved_bytes(self) -> int:
        return memory.reserved_bytes(self.segments)

    def extents(self) -> list[Extent]:
        return memory.extents(self.segments)

    def close(self) -> None:
        self._release()
        if self.segments:
            memory.reclaim(self.reserved_bytes())


class _Visit:
    def __init__(self, pool: _Pool, stream: Stream) -> None:
        self._pool, self._libraries = pool, LibraryUse(pool.device, stream)
        self.is_used = False
        with ExitStack() as on_failure, ExitStack() as routing:
            on_failure.callback(self._libraries.discard)
            # Autocast frees an earlier cast with its block, and a captured one has no values yet.
            torch.clear_autocast_cache()
            routing.callback(torch.clear_autocast_cache)
            # Only this thread's allocations are routed.
            routing.enter_context(torch.autograd.set_multithreading_enabled(False))
            routing.enter_context(private.allocating_to(pool.device.index, pool.id))
            self._routing = routing.pop_all()
            on_failure.pop_all()

    def allocated(self, storage: int) -> bool:
        return False  # only a snapshot could tell

    def discard(self) -> None:
        self._routing.close()
        self._libraries.discard()

    def leave(self, graph: Graph) -> Recorded:
        assert isinstance(graph, GpuGraph)
        self._routing.close()
        self._pool.segments = memory.segments(self._pool.id)
        names = graph.kernel_names() - self._pool.device.own_kernels
        self.is_used = bool(self._pool.segments) or any(name.startswith(_OWN) for name in names)
        # Looking for workspaces and plans would double the time of a small CuPy capture.
        if all(name.startswith(_CUPYS) for name in names):
            self._libraries.discard()
            return Recorded(graph)
        held, hazard, caveat = self._libraries.end(graph, self._pool.id, self._pool.segments)
        return Recorded(graph, held.clear, None, caveat, hazard)
