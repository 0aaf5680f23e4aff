"""What PyTorch's caching allocator holds, and when to make it let go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from unigraph.backend import Extent, GpuDevice
from unigraph_torch.private import empty_host_cache, memory_snapshot

PoolId = tuple[int, int]
Segment = dict[str, Any]
Identities = dict[int, int | None]
"""The driver's id of the allocation at each address."""

_LARGE_POOL = 64 << 20
_LARGE_CACHE = 256 << 20
_HEADROOM = 2  # the free memory that a capture should find, as a multiple of the cache
_MOST_STRANDED = 2 << 30
_MOST_DEAD_POOLS = 128  # each holds some 47 KB of the host's until the pinned cache is emptied
_stranded = _dead_pools = 0


def segments(pool: PoolId | None) -> list[Segment]:
    try:
        found = memory_snapshot(pool)
    except RuntimeError:  # only the native allocator has snapshots
        return []
    return [each for each in found if pool is None or tuple(each["segment_pool_id"]) == pool]


def reserved_bytes(segments: list[Segment]) -> int:
    return sum(segment["total_size"] for segment in segments)


def extents(segments: list[Segment]) -> list[Extent]:
    return [Extent(each["address"], each["address"] + each["total_size"]) for each in segments]


def live_blocks(segments: list[Segment]) -> Iterator[Extent]:
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                yield Extent(address, address + block["requested_size"])
            address += block["size"]


def is_any_freed(device: GpuDevice, identities: Identities) -> bool:
    for address, identity in identities.items():
        if device.allocation_id(address) != identity:
            return True
    return False


def is_short(device: int) -> bool:
    """Return whether a capture might need the memory that the allocator has cached.

    A warm-up leaves about as much in the cache as its capture takes, in a pool that is apart.
    """
    reserved, used = _reserved_and_used(device)
    if reserved - used < _LARGE_POOL:
        return False
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - reserved
    return bool(_HEADROOM * (reserved - used) > min(free, allowed))


def trim_cache(device: int) -> None:
    """Free a large cache. A graph's pool takes as much again, and its replays use none of that."""
    reserved, used = _reserved_and_used(device)
    if reserved - used >= _LARGE_CACHE:
        with suppress(RuntimeError):  # a capture outside unigraph is open
            torch.cuda.empty_cache()


def _reserved_and_used(device: int) -> tuple[int, int]:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return stats["reserved_bytes"]["all"]["current"], stats["active_bytes"]["all"]["current"]


def reclaim(nbytes: int) -> None:
    """Give a dead pool's memory back to the driver, once there is enough to be worth a flush.

    Nothing can reuse that memory until the cache is emptied, and PyTorch cannot empty it during
    a capture, even when it runs out. `torch.cuda.MemPool` would free just the one pool, but its
    destructor ends the process if any other capture is open.
    """
    global _stranded, _dead_pools
    _stranded, _dead_pools = _stranded + nbytes, _dead_pools + 1
    with suppress(RuntimeError):  # a capture outside unigraph is open: try at the next death
        if nbytes >= _LARGE_POOL or _stranded >= _MOST_STRANDED:
            torch.cuda.empty_cache()
            _stranded = 0
        if _dead_pools >= _MOST_DEAD_POOLS:
            empty_host_cache()
            _dead_pools = 0
