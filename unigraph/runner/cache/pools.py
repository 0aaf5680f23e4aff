"""The memory of one function's graphs, and its bound."""

from __future__ import annotations

from unigraph.backend import Backend, Device
from unigraph.capture import Pool
from unigraph.capture.pool import require_match, resources_of
from unigraph.runner.cache.cache import Cache
from unigraph.runner.options import Options
from unigraph.runner.signature.placement import Placement


class Pools:
    """New graphs go into one pool on each device. A retired pool is held only by its graphs."""

    def __init__(self, cache: Cache, options: Options) -> None:
        self._cache, self._given, self._new_pool = cache, options.pool, options.new_pool
        self.is_given = options.pool is not None
        self.is_shared = self.is_given or options.sharing is not None
        """Whether other functions' graphs may lie in its pools, which then cannot be replaced."""
        self._pools: dict[tuple[Backend, Device], Pool] = {}

    def on(self, place: Placement) -> Pool:
        backend, device = place.backend, place.backend.device(place.device)
        if (backend, device) not in self._pools:
            pool = self._new_pool(*place)
            self._pools[backend, device] = require_match(pool, backend, device)
        return self._pools[backend, device]

    def in_place_of(self, pool: Pool) -> Pool | None:
        """The pool that new graphs on its device go into."""
        return self._pools.get(_home(pool))

    def replace(self, old: Pool, new: Pool) -> None:
        self._pools = self._pools | {_home(old): new}

    def replace_if_unused(self, old: Pool, new: Pool) -> bool:
        if self.is_shared or self.in_place_of(old) is not old or any(self._cache.graphs()):
            return False
        self.replace(old, new)
        return True

    def retired_for(self, pool: Pool) -> set[Pool]:
        return {each for each in self._used() if each is not pool and _home(each) == _home(pool)}

    def all(self) -> set[Pool]:
        """Return every pool of the function's, with spares and those of saved tensors."""
        graphs = [ready for *_, ready in self._cache.graphs()]
        spares = [spare.pool for each in graphs if (spare := each.spare)]
        saved = [each.executable.program.pool for each in graphs]
        return {*self._pools.values(), *self._used(), *spares, *saved}

    def reserved_bytes(self, *more: Pool) -> int:
        return sum(pool.reserved_bytes for pool in self.all().union(more))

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
