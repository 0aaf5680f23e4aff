"""Notices when PyTorch frees a cuBLAS workspace that a graph still uses.

PyTorch 2.11 makes one for each stream at first use, and keeps it. So it may lie outside the pool
of a later graph on that stream. `torch.compile(mode="reduce-overhead")` frees them all when it
records, and the graph would then write into other tensors. From 2.13, asking for a larger size
frees each at its next use.
"""

from __future__ import annotations

import functools
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Container
from contextlib import suppress
from typing import NamedTuple

import torch

from unigraph.backend import Extent, GpuDevice, GpuGraph, Stream
from unigraph.errors import UnigraphError
from unigraph_torch import memory
from unigraph_torch.streams import OwnStream, on_stream

_LOST = (
    "PyTorch has freed a cuBLAS workspace that the graph uses, as "
    'torch.compile(mode="reduce-overhead") does when it records'
)
_OUTGROWN = "A larger cuBLAS workspace was asked for, so PyTorch frees the one that the graph uses"
_PYTORCHS_KERNELS = "_ZN2at"
_DEFAULT_POOL = (0, 0)
_LARGE, _SMALL, _LIGHT = 32768 << 10, 8320 << 10, 1024 << 10  # from Hopper on, before, and Lt's
_ARE_ONLY_FREED_TOGETHER = torch.__version__ < "2.12.0.dev0"

_sizes_seen = {_LARGE, _SMALL, _LIGHT}
_canaries: dict[GpuDevice, memory.Identities] = {}


class _Candidate(NamedTuple):
    pool: memory.PoolId
    stream: int
    block: Extent


def note_leftovers(stream: OwnStream, pool: memory.PoolId, segments: list[memory.Segment]) -> None:
    """For a pool that dies. It had these segments after its last capture."""
    if stream.is_suspect and not stream.pools:
        stream.is_suspect = False
        segments = [each for each in memory.segments(None) if each["stream"] == stream.cuda_stream]
    elif _has_candidate(segments):
        segments = memory.segments(pool)  # it may have been a result, and be gone
    else:
        return
    stream.has_workspace |= _has_candidate(segments)


def _has_candidate(segments: list[memory.Segment]) -> bool:
    return any(memory.live_blocks(segments)) and bool(_candidates(segments, OwnStream.all))


def hazard_of(
    graph: GpuGraph,
    stream: Stream,
    pool: memory.PoolId,
    segments: list[memory.Segment],
    device: GpuDevice,
) -> Callable[[], str | None] | None:
    """The check that each replay needs, if the graph uses a workspace from outside its pool."""
    sizes = {get: get() for get in _size_getters()}
    _sizes_seen.update(sizes.values())
    # The pool's memory also tells which of the user's streams were branches of the capture.
    streams = {stream.handle, *(each["stream"] for each in segments)}
    own = stream.owner if isinstance(stream.owner, OwnStream) else None
    if own is not None and len(streams) == 1 and not (own.has_workspace or own.is_suspect):
        return None
    candidates = _candidates(memory.segments(None), streams | OwnStream.all.keys())
    if not (outside := [each for each in candidates if each.pool != pool]):
        return None
    words = graph.argument_words(
        lambda name: not (name.startswith(_PYTORCHS_KERNELS) or name in device.own_kernels)
    )
    ordered = sorted(words)
    used = [
        x
        for x in outside
        if bisect_left(ordered, x.block.start) < bisect_left(ordered, x.block.stop)
    ]
    # PyTorch may hand these to tensors, which the driver would not show.
    exposed = [x for x in used if x.pool == _DEFAULT_POOL or x.stream not in OwnStream.all]
    canary = _canary(device) if exposed else {}
    if canary and _ARE_ONLY_FREED_TOGETHER:
        used = []
    live_pools = {each for own in list(OwnStream.all.values()) for each in own.pools}
    # A live pool's memory can only go all at once, so one block speaks for it.
    watched = {x.pool if x.pool in live_pools else x.block: x.block.start for x in used}
    identities = canary | {address: device.allocation_id(address) for address in watched.values()}
    if not identities:
        return None
    return functools.partial(_check, device, identities, sizes if exposed else {})


def _check(
    device: GpuDevice, identities: memory.Identities, sizes: dict[Callable[[], int], int]
) -> str | None:
    for get, size in sizes.items():
        if get() > size:
            sizes[get] = -1  # going back does not bring the workspace back
            return _OUTGROWN
    return _LOST if memory.is_any_freed(device, identities) else None


def _canary(device: GpuDevice) -> memory.Identities:
    """A workspace from outside the caching allocator, so that the driver shows when all are freed.

    It is empty if none could be made.
    """
    if not _canaries.get(device) or memory.is_any_freed(device, _canaries[device]):
        _canaries[device] = {}
        with suppress(UnigraphError, RuntimeError), device.relaxed():  # such as no memory
            _canaries[device] = _new_canary(device)
    return _canaries[device]


def _new_canary(device: GpuDevice) -> memory.Identities:
    size = _chosen_size(device)
    with on_stream(Stream(0), device.index):
        torch.cuda.current_blas_handle()  # a thread's first handle allocates more
    with on_stream(_canary_stream(device), device.index):
        # PyTorch does not tell the address, but the driver gives the same one twice.
        address = device.allocate(size)
        device.free(address)
        torch.cuda.caching_allocator_enable(False)
        try:
            torch.cuda.current_blas_handle()
        finally:
            torch.cuda.caching_allocator_enable(True)
    is_there = device.allocation_at(address) == Extent(address, address + size)
    return {address: device.allocation_id(address)} if is_there else {}


@functools.cache
def _canary_stream(device: GpuDevice) -> Stream:
    return Stream(device.create_stream())


def _candidates(segments: list[memory.Segment], streams: Container[int]) -> list[_Candidate]:
    """PyTorch does not mark workspaces, so they are told by their sizes and streams."""
    light = re.findall(r"\d+", os.environ.get("CUBLASLT_WORKSPACE_SIZE", ""))
    sizes = {*_sizes_seen, _configured_size(), *(int(each) << 10 for each in light)}
    sizes.update(get() for get in _size_getters())
    return [
        _Candidate(tuple(segment["segment_pool_id"]), segment["stream"], block)
        for segment in segments
        if segment["stream"] in streams
        for block in memory.live_blocks([segment])
        if block.stop - block.start in sizes
    ]


def _size_getters() -> list[Callable[[], int]]:
    names = ("cublas_workspace_size", "cublaslt_workspace_size")
    return [get for name in names if (get := getattr(torch.backends.cuda, name, None))]


def _configured_size() -> int:
    parts = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return sum(int(size) * int(count) for size, count in parts) << 10


def _chosen_size(device: GpuDevice) -> int:
    if getters := _size_getters():
        return getters[0]()
    return _configured_size() or (_LARGE if device.compute_capability >= (9, 0) else _SMALL)
