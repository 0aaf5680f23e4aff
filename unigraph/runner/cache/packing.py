"""When a function's graphs move to a smaller pool.

A pool never shrinks, and what small graphs leave free is of no use to a larger one. So the largest
is captured once more, as a spare in a pool of its own. If that is much smaller, the others move in
at their next calls, and the old pool dies with its last graph. No graph is ever lost on the way.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from unigraph.capture import Pool
from unigraph.capture.pool import resources_of, successor_of
from unigraph.driver import gpu
from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import CacheEntry, Ready
from unigraph.runner.cache.pools import Pools
from unigraph.runner.policy import thresholds
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.call import CallKey


@dataclass
class _History:
    """What the captures in one pool have shown."""

    reserved: int = 0
    needed: int = 0
    """The largest graph needs at least this much."""
    untried: Callable[[], Ready | None] = lambda: None
    """The graph that seems the largest, until it has been tried alone."""
    rank: tuple[int, int] = (0, 0)


class Packing:
    def __init__(self, cache: Cache, pools: Pools) -> None:
        self._cache, self._pools = cache, pools
        self._histories: weakref.WeakKeyDictionary[Pool, _History] = weakref.WeakKeyDictionary()
        self._moves_left = 0

    def note_capture(self, ready: Ready) -> None:
        """Of a new graph. Only those lead to a trial, so moves come to an end."""
        pool = ready.executable.pool
        if self._pools.is_shared:
            return
        history = self._histories.setdefault(pool, _History())
        before, history.reserved = history.reserved, pool.reserved_bytes
        rank = (sum(each.buffer.nbytes for each in ready.executable.inputs), history.reserved)
        if rank > history.rank or history.reserved - before > history.needed:
            history.untried, history.rank = weakref.ref(ready), rank
            self._call_off(pool)
        history.needed = max(history.needed, history.reserved - before)
        self._moves_left += thresholds.MOVES_A_GRAPH
        self._plan(pool)

    def move(
        self,
        key: CallKey,
        entry: CacheEntry,
        ready: Ready,
        capture_in: Callable[[Pool], Executable | None],
    ) -> bool:
        """Gives whether a new capture has replaced the graph."""
        line, pool = self._cache.lines.get(key), self._destination(ready)
        if not (line and pool and self._cache.is_current(key, entry, ready)):
            return False
        again = capture_in(pool)
        if not self._cache.is_current(key, entry, ready):
            return False
        if again is None:
            self._note_failure(ready)
        elif self._offer(ready, again):
            self._cache.transition(line, entry, Ready(again, ready.warming))
            self._note_move(pool)
            return True
        return False

    def _destination(self, ready: Ready) -> Pool | None:
        """Where to capture a graph that is due. It gets one try."""
        pool, was_due, ready.is_due = ready.executable.pool, ready.is_due, False
        if not was_due:
            return None
        if (current := self._pools.in_place_of(pool)) is not pool:
            return current
        if spare := self._spare_in(pool):
            return spare.pool
        return successor_of(pool) if self._histories[pool].untried() is ready else None

    def _offer(self, ready: Ready, again: Executable) -> bool:
        """Takes what was captured at the destination. Gives whether it should replace the graph."""
        old = ready.executable.pool
        if self._pools.in_place_of(old) is again.pool:
            return True
        if (spare := self._spare_in(old)) and spare.pool is again.pool:
            self._retire(old, spare.pool)
            return True
        history, alone = self._histories[old], again.pool.reserved_bytes
        is_largest = alone * thresholds.TOLERATED_POOL_RATIO >= history.needed
        history.untried, history.needed = lambda: None, max(history.needed, alone)
        if is_largest and self._is_wasteful(old) and _has_room_for(again.pool, alone):
            ready.spare = again
            self._plan(old)
        return False

    def _note_move(self, pool: Pool) -> None:
        self._moves_left -= 1
        self._histories.setdefault(pool, _History()).reserved = pool.reserved_bytes
        self._plan(pool)

    def _note_failure(self, ready: Ready) -> None:
        """The graph stays, and so does its pool. Unless others have left, they stay as well."""
        if self._pools.in_place_of(pool := ready.executable.pool) is pool:
            self._histories[pool].untried = lambda: None
            self._call_off(pool)

    def stop(self) -> None:
        for *_, ready in self._cache.graphs():
            ready.is_due, ready.spare = False, None

    def _graphs_in(self, pool: Pool) -> list[Ready]:
        return [ready for *_, ready in self._cache.graphs() if ready.executable.pool is pool]

    def _spare_in(self, pool: Pool) -> Executable | None:
        return next((each.spare for each in self._graphs_in(pool) if each.spare), None)

    def _call_off(self, pool: Pool) -> None:
        for each in self._graphs_in(pool):
            each.is_due, each.spare = False, None

    def _plan(self, pool: Pool) -> None:
        graphs, largest = self._graphs_in(pool), self._histories[pool].untried()
        # A backward is captured into its forward's pool, and ranks have to capture together.
        if any(each.executable.backward or each.executable.uses_collectives for each in graphs):
            self._call_off(pool)
        elif self._spare_in(pool):
            # Not the largest: a larger one may be about to come, and would strand it.
            for each in graphs:
                each.is_due = not each.spare
            self._cache.launchers.clear()
        elif largest and len(graphs) <= self._moves_left and self._is_wasteful(pool):
            largest.is_due = len(graphs) > 1 and not self._pools.retired_for(pool)
            self._cache.launchers.clear()

    def _is_wasteful(self, pool: Pool) -> bool:
        history = self._histories[pool]
        needed = history.needed + sum(_lent(each.executable) for each in self._graphs_in(pool))
        return history.reserved > max(
            needed * thresholds.TOLERATED_POOL_RATIO, needed + thresholds.TOLERATED_POOL_BYTES
        )

    def _retire(self, old: Pool, new: Pool) -> None:
        history = self._histories[old]
        self._histories[new] = _History(needed=history.needed, rank=(history.rank[0], 0))
        self._pools.replace(old, new)
        for line, entry, ready in self._cache.graphs():
            if ready.spare and ready.spare.pool is new:
                self._cache.transition(
                    line, entry, Ready(ready.spare, ready.warming, ready.recency())
                )


def _lent(executable: Executable) -> int:
    """The bytes of borrowed results, which no other graph can reuse."""
    outputs = executable.outputs if executable.borrows else None
    return sum(each.nbytes for each in outputs.copies.values()) if outputs else 0


def _has_room_for(pool: Pool, nbytes: int) -> bool:
    """Whether an eager call of the largest size would still fit on the device."""
    device = resources_of(pool).device
    return device.is_host or device.used_memory() + nbytes <= gpu.total_memory(device.index)
