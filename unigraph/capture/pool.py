"""Memory that graphs share."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from unigraph.backend import Backend, Device, Extent, Fence, Stream, get_backend
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.guests import Guest, GuestPool
from unigraph.errors import PoolError

# Frameworks tie cached memory and library workspaces to a stream and never forget it.
# So a dead pool's stream goes to the next pool, and is not destroyed.
_idle_streams: defaultdict[tuple[Backend, Device], list[Stream]] = defaultdict(list)
_idle_branches: defaultdict[tuple[Backend, Device], list[Stream]] = defaultdict(list)


class PoolResources:
    """What a pool owns. It is apart from `Pool` so that it can be closed after that has died."""

    def __init__(self, backend: Backend, device: Device, host: Pool | None = None) -> None:
        self.backend = backend
        self.device = device
        self.memory = backend.create_pool(device)
        # Where threads share one stream, a replay during a capture would be recorded.
        self.fence = Fence(
            device, None if backend.capabilities.thread_streams else capture_lock.lock
        )
        self._host = host
        if host:
            self.fence = resources_of(host).fence
        self._stream: Stream | None = None
        self._branches: list[Stream] = []
        self.guest_memory: dict[Guest, GuestPool] = {}

    def memory_of(self, guest: Guest) -> GuestPool:
        if guest not in self.guest_memory:
            self.guest_memory[guest] = guest.create_pool(self.device)
        return self.guest_memory[guest]

    def extents(self) -> list[Extent] | None:
        """Return all of the pool's memory, or None if a library does not say where it lies."""
        pools = self.memory, *self.guest_memory.values()
        found = [each.extents() if hasattr(each, "extents") else None for each in pools]
        return None if None in found else [extent for each in found for extent in each or ()]

    def capture_stream(self) -> Stream:
        """The pool's own, since allocators reuse memory only within a stream."""
        if self._host:
            return resources_of(self._host).capture_stream()
        backend, index = self.backend, self.device.index
        if not backend.capabilities.thread_streams:
            return backend.current_stream(index)
        if self._stream is None:
            idle = _idle_streams[backend, self.device]
            self._stream = idle.pop() if idle else backend.create_stream(index)
        return self._stream

    def branch_streams(self, count: int) -> list[Stream]:
        """More streams of the pool's own. They never serve as another's capture stream."""
        idle = _idle_branches[self.backend, self.device]
        while len(self._branches) < count:
            self._branches.append(
                idle.pop() if idle else self.backend.create_stream(self.device.index)
            )
        return self._branches[:count]

    def close(self) -> None:
        with self.device.relaxed():
            self.memory.close()
            for memory in self.guest_memory.values():
                memory.close()
        _idle_branches[self.backend, self.device] += self._branches
        if self._stream is not None:
            _idle_streams[self.backend, self.device].append(self._stream)


class Pool:
    """Device memory for captures. It lives while a graph in it, or this object, is held."""

    def __init__(self, *, backend: str | Backend | None = None, device: Any = None) -> None:
        chosen = get_backend(backend)
        self._resources = PoolResources(chosen, chosen.device(chosen.device_index(device)))
        capture_lock.after_death(self, self._resources.close)

    @property
    def reserved_bytes(self) -> int:
        """The device memory that the pool holds, in use or free."""
        guests = tuple(self._resources.guest_memory.values())
        return self._resources.memory.reserved_bytes() + sum(e.reserved_bytes() for e in guests)

    def __repr__(self) -> str:
        return f"<Pool of {self._resources.backend.name} on {self._resources.device!r}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Pool cannot be copied or pickled. Share the object, or make another.")


def graph_pool_handle(*, backend: str | Backend | None = None, device: Any = None) -> Pool:
    """A new pool, to give to the graphs that should share memory."""
    return Pool(backend=backend, device=device)


def saved_tensor_pool_of(host: Pool) -> Pool:
    """Memory that no graph of the host's can overwrite, with the host's stream and fence."""
    saved = Pool.__new__(Pool)
    saved._resources = PoolResources(host._resources.backend, host._resources.device, host)
    capture_lock.after_death(saved, saved._resources.close)
    return saved


def successor_of(pool: Pool) -> Pool:
    """An empty pool with the same fence, so that replays in the two still never overlap."""
    resources = pool._resources
    successor = Pool.__new__(Pool)
    successor._resources = PoolResources(resources.backend, resources.device)
    successor._resources.fence = resources.fence
    capture_lock.after_death(successor, successor._resources.close)
    return successor


def resources_of(pool: Pool) -> PoolResources:
    return pool._resources


def require_match(pool: object, backend: Backend, device: Device) -> Pool:
    if not isinstance(pool, Pool):
        raise TypeError(f"{pool!r} is not a Pool. Use graph.pool() or ug.graph_pool_handle().")
    if pool._resources.backend is not backend or pool._resources.device is not device:
        raise PoolError(
            f"{pool!r} cannot serve a graph of {backend.name} on {device!r}, or in another CUDA "
            "context. Make the pool with the graph's own backend and device."
        )
    return pool
