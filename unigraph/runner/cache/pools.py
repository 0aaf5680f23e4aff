"""The memory of one function's graphs, and its bound."""

from __future__ import annotations

from unigraph.backend import Backend, Device
from unigraph.capture import Pool
from unigraph.capture.pool import require_match, resources_of
from unigraph.runner.cache.cache import Cache
from unigraph.runner.signature.placement import Placement


class Pools:
    """New graphs go into one pool on each device. A retired pool is held only by its graphs."""

    def __init__(self, cache: Cache, given: Pool | None) -> None:
        self._cache, self._given = cache, given
        self.is_given = given is not None
        self._pools: dict[tuple[Backend, Device], Pool] = {}

    def on(self, place: Placement) -> Pool:
        backend, device = place.backend, place.backend.device(place.device)
        if (backend, device) not in self._pools:
            pool = self._given or Pool(backend=backend, device=place.device)
            self._pools[backend, device] = require_match(pool, backend, device)
        return self._pools[backend, device]

    def in_place_of(self, pool: Pool) -> Pool | None:
        """The pool that new graphs on its device go into."""
        return self._pools.get(_home(pool))

    def replace(self, old: Pool, new: Pool) -> None:
        self._pools = self._pools | {_home(old): new}

    def replace_if_unused(self, old: Pool, new: Pool) -> bool:
        if self.is_given or self.in_place_of(old) is not old or any(self._cache.graphs()):
            return False
        self.replace(old, new)
        return True

    def retired_for(self, pool: Pool) -> set[Pool]:
        return {each for each in self._used() if each is not pool and _home(each) == _home(pool)}

    def reserved_bytes(self, *more: Pool) -> int:
        graphs = [ready for *_, ready in self._cache.graphs()]
        spares = [spare.pool for each in graphs if (spare := each.spare)]
        pools = {*self._pools.values(), *self._used(), *spares, *more}
        saved = sum(each.executable.reserved_bytes for each in graphs)
        return saved + sum(pool.reserved_bytes for pool in pools)

    def drop_idle(self) -> None:
        """If a retired pool outlasts its successor, it is used again, and so is its fence."""
        used = self._used()
        kept = {key: pool for key, pool in self._pools.items() if pool in used}
        self._pools = {_home(pool): pool for pool in used} | kept

    def evict(self, pool: Pool) -> bool:
        """A pool never shrinks, so it goes with its device's graphs. Gives whether it had any."""
        graphs = [e for e in self._cache.graphs() if _home(e[2].executable.pool) == _home(pool)]
        for line, entry, ready in () if self._given else graphs:
            self._cache.transition(line, entry, ready.warming)
        self.drop_idle()
        return bool(graphs) and not self._given

    def _used(self) -> set[Pool]:
        return {ready.executable.pool for *_, ready in self._cache.graphs()}


def _home(pool: Pool) -> tuple[Backend, Device]:
    resources = resources_of(pool)
    return resources.backend, resources.device
