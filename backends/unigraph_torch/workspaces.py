"""Notices when PyTorch frees a cuBLAS workspace that a graph still uses.

PyTorch 2.11 makes one for each stream at first use, and keeps it. So it may lie outside the pool
of a later graph on that stream. `torch.compile(mode="reduce-overhead")` frees them all when it
records, and the graph would then write into other tensors.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable

from unigraph.backend import Extent, GpuDevice, GpuGraph
from unigraph_torch import memory
from unigraph_torch.streams import OwnStream

_LOST = (
    "PyTorch has freed a cuBLAS workspace that the graph uses, as "
    'torch.compile(mode="reduce-overhead") does when it records'
)
_PYTORCHS_KERNELS = "_ZN2at"


def note_leftovers(stream: OwnStream, segments: list[memory.Segment]) -> None:
    """For a pool that dies with these segments."""
    if stream.is_suspect and not stream.pools:
        stream.is_suspect = False
        segments = [each for each in memory.segments(None) if each["stream"] == stream.cuda_stream]
    if any(memory.live_blocks(segments)):
        stream.has_workspace |= bool(_candidates(segments))


def hazard_of(
    graph: GpuGraph, stream: object, pool: memory.PoolId, device: GpuDevice
) -> Callable[[], str | None] | None:
    """The check that each replay needs, if the graph uses a workspace from outside its pool."""
    if not (isinstance(stream, OwnStream) and (stream.has_workspace or stream.is_suspect)):
        return None
    words = graph.argument_words(
        lambda name: not (name.startswith(_PYTORCHS_KERNELS) or name in device.own_kernels)
    )
    if not words:
        return None
    live_pools = {each for own in list(OwnStream.all.values()) for each in own.pools}
    watched: dict[object, int] = {}
    for owner, block in _candidates(memory.segments(None)):
        if owner != pool and any(block.start <= word < block.stop for word in words):
            # A live pool's memory can only go all at once, so one block speaks for it.
            watched[owner if owner in live_pools else block] = block.start
    identities = {address: device.allocation_id(address) for address in watched.values()}
    return functools.partial(_check, device, identities) if identities else None


def _check(device: GpuDevice, identities: dict[int, int | None]) -> str | None:
    for address, identity in identities.items():
        if device.allocation_id(address) != identity:
            return _LOST
    return None


def _candidates(segments: list[memory.Segment]) -> list[tuple[memory.PoolId, Extent]]:
    """PyTorch does not mark workspaces, so they are told by their sizes and streams."""
    sizes = _sizes()
    return [
        (tuple(segment["segment_pool_id"]), block)
        for segment in segments
        if segment["stream"] in OwnStream.all
        for block in memory.live_blocks([segment])
        if block.stop - block.start in sizes
    ]


def _sizes() -> set[int]:
    """In bytes: PyTorch's defaults, and what its variables ask for."""
    parts = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    light = re.findall(r"\d+", os.environ.get("CUBLASLT_WORKSPACE_SIZE", ""))
    asked = (sum(int(size) * int(count) for size, count in parts), *map(int, light))
    return {kibibytes << 10 for kibibytes in (32768, 8320, 1024, *asked)}
