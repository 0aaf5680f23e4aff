"""Captures through `torch.cuda.CUDAGraph`, for its memory pools and its random generators.

The driver ends each capture, so the core owns the real graph, and PyTorch is handed a stand-in
with one empty node. Replaying the stand-in is then just PyTorch's preparation of the generators.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

# Bound now, since a user may put the drop-in module's names into torch.cuda.
from torch.cuda.graphs import CUDAGraph, graph_pool_handle

from unigraph.backend import Extent, Fence, GpuDevice, Recorded, Stream
from unigraph_torch import memory, workspaces
from unigraph_torch.dispatch import LightDispatchMode
from unigraph_torch.generators import new_graph, spare_generator
from unigraph_torch.libraries import LibraryUse
from unigraph_torch.private import UnhookedGraph
from unigraph_torch.streams import OwnStream, briefly_on

# What the drop-in module asks for, and the portable API has no words for.
_pool_id: ContextVar[memory.PoolId | None] = ContextVar("pool_id", default=None)
_other_pools: ContextVar[list[memory.PoolId] | None] = ContextVar("other_pools", default=None)


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    previous = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(previous)  # a token would not do: the block may end on another thread


def noting_other_pools(found: list[memory.PoolId]) -> AbstractContextManager[None]:
    """Add to the list the pools that the block's captures use through `torch.cuda.use_mem_pool`."""
    return _holding(_other_pools, found)


def with_pool_id(pool_id: memory.PoolId | None) -> AbstractContextManager[None]:
    return _holding(_pool_id, pool_id)


class TorchPool:
    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        self.id: Any = _pool_id.get() or graph_pool_handle()
        # PyTorch retires a pool's id with its last graph, so the first stand-in stays.
        self.anchor: CUDAGraph | None = None
        self.segments: list[memory.Segment] = []
        """As its last capture left them. A snapshot costs as much as a small capture's begin."""
        self._stream: OwnStream | None = None

    def begin(self, stream: Stream, mode: str) -> _Recording:
        if isinstance(stream.owner, OwnStream):
            self._stream = stream.owner
            self._stream.is_suspect |= bool(self._stream.pools)
            self._stream.pools.add(self.id)
        spare_generator(self.device.index)
        self.forget_workspaces(stream)
        return _Recording(self, stream, mode)

    def begin_stand_in(self, mode: str, may_draw: bool = True) -> CUDAGraph:
        # Generator state made in inference mode could not be updated outside it.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            graph: CUDAGraph = new_graph(UnhookedGraph, may_draw)
            graph.capture_begin(pool=self.id, capture_error_mode=mode)
        return graph

    def end_stand_in(self, graph: CUDAGraph, stream: Stream) -> None:
        self.device.graph_so_far(stream.handle).add_empty_node()  # or PyTorch warns
        with briefly_on(stream, self.device.index):
            graph.capture_end()
        self.anchor = self.anchor or graph

    def forget_workspaces(self, stream: Stream) -> None:
        """Keep a graph's cuBLAS workspace in its own pool, when others use the stream too.

        Resetting any graph frees its stream's workspace, even if other graphs use it. Freed
        into this pool, it stays reserved for them.
        """
        if isinstance(stream.owner, OwnStream) and len(stream.owner.pools) == 1:
            return
        for _ in range(1 if self.anchor else 2):
            graph = self.begin_stand_in("relaxed", may_draw=False)
            self.end_stand_in(graph, stream)
            if graph is not self.anchor:
                graph.reset()

    def reserved_bytes(self) -> int:
        return memory.reserved_bytes(memory.segments(self.id)) if self.anchor else 0

    def extents(self) -> list[Extent] | None:
        has_snapshots = torch.cuda.get_allocator_backend() == "native"
        return memory.extents(memory.segments(self.id)) if has_snapshots else None

    def close(self) -> None:
        if self._stream is not None:
            self._stream.pools.discard(self.id)
            workspaces.note_leftovers(self._stream, self.id, self.segments)
        if self.anchor:
            self.anchor.reset()
            self.anchor = None
            memory.reclaim(memory.reserved_bytes(self.segments))


class _Recording:
    def __init__(self, pool: TorchPool, stream: Stream, mode: str) -> None:
        self._pool = pool
        self._stream = stream
        self._older = self._live_blocks() if pool.anchor else set()
        self._newer: set[int] = set()
        self._libraries = LibraryUse(pool.device, stream)
        try:
            self._stand_in = pool.begin_stand_in(mode)
        except BaseException:
            self._libraries.discard()
            raise

    def _live_blocks(self) -> set[int]:
        return {block.start for block in memory.live_blocks(memory.segments(self._pool.id))}

    def allocated(self, storage: int) -> bool:
        if storage not in self._newer and storage not in self._older:
            self._newer |= self._live_blocks() - self._older
        return storage in self._newer

    def end(self) -> Recorded:
        pool, stream, stand_in = self._pool, self._stream, self._stand_in
        graph = pool.device.end_capture(stream.handle)
        pool.device.begin_capture(stream.handle, "relaxed")
        pool.end_stand_in(stand_in, stream)
        if (found := _other_pools.get()) is not None:  # only from 2.14 on does a graph list them
            found += (each for each in getattr(stand_in, "pools", tuple)() if each != pool.id)
        pool.forget_workspaces(stream)
        replayer = _Replayer(stand_in, pool.device)
        is_random = _draws_random_numbers(stand_in)
        pool.segments = memory.segments(pool.id)
        held, hazard, caveat = self._libraries.end(graph, pool.id, pool.segments)

        def release() -> None:
            replayer.close()
            held.clear()

        return Recorded(graph, release, replayer if is_random else None, caveat, hazard)


class _Replayer:
    launches_itself = False

    def __init__(self, stand_in: CUDAGraph, device: GpuDevice) -> None:
        self._stand_in = stand_in
        self._device = device

    def replay(self, stream: Stream, launch: Callable[[int], None]) -> None:
        with _generator_fence(self._device).passed_by(stream):
            with briefly_on(stream, self._device.index):
                self._stand_in.replay()
            launch(stream.handle)

    def close(self) -> None:
        del self._stand_in


@functools.cache
def _generator_fence(device: GpuDevice) -> Fence:
    # Some releases keep one seed and offset on the device for all graphs.
    return Fence(device)


class _GeneratorTouched(Exception):
    pass


class _StopAtFirstOperator(LightDispatchMode):
    def __torch_dispatch__(self, *_: Any, **__: Any) -> Any:
        raise _GeneratorTouched


def _draws_random_numbers(stand_in: CUDAGraph) -> bool:
    """PyTorch does not say, but only then does a replay begin by uploading a generator's state.

    Stopping it there leaves every generator as it was.
    """
    try:
        with _StopAtFirstOperator():
            stand_in.replay()
    except _GeneratorTouched:
        return True
    return False
