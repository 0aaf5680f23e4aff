"""The memory of one function's graphs, and its bound."""

from __future__ import annotations

from unigraph.backend import Device
from unigraph.capture import Pool
from unigraph.capture.pool import require_match
from unigraph.runner.cache.cache import Cache
from unigraph.runner.inputs.placement import Placement


class Pools:
    def __init__(self, cache: Cache, given: Pool | None) -> None:
        self._cache, self._given = cache, given
        self._pools: dict[tuple[object, Device], Pool] = {}

    def on(self, place: Placement) -> Pool:
        backend, device = place.backend, place.backend.device(place.device)
        if (backend, device) not in self._pools:
            pool = self._given or Pool(backend=backend, device=place.device)
            self._pools[backend, device] = require_match(pool, backend, device)
        return self._pools[backend, device]

    def reserved_bytes(self) -> int:
        saved = sum(ready.executable.reserved_bytes for *_, ready in self._cache.graphs())
        return saved + sum(pool.reserved_bytes for pool in list(self._pools.values()))

    def drop_idle(self) -> None:
        used = {id(ready.executable.pool) for *_, ready in self._cache.graphs()}
        self._pools = {key: pool for key, pool in self._pools.items() if id(pool) in used}

    def evict(self, pool: Pool) -> bool:
        """A pool never shrinks, so it goes with its graphs. Gives whether it had any."""
        graphs = [each for each in self._cache.graphs() if each[2].executable.pool is pool]
        for line, entry, ready in () if self._given else graphs:
            self._cache.transition(line, entry, ready.warming)
        self.drop_idle()
        return bool(graphs) and not self._given
