"""Drops a function's idle graphs when the device runs out of memory, and delays new ones."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from unigraph.backend import pressure
from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import Ready
from unigraph.runner.cache.pools import Pools
from unigraph.runner.policy import Backoff, thresholds
from unigraph.runner.stats import Report, log

_REASON = "its graphs gave way to an allocation that ran out of memory"


class Relief:
    """A dropped graph is captured again at its next call, with no warm-up.

    If other work keeps running out, that would only make it fail again. So each time after the
    first, the function runs eagerly for twice as long before it captures. That starts over once
    its graphs have lasted long enough to pay.
    """

    def __init__(self, cache: Cache, pools: Pools, lock: threading.RLock, report: Report) -> None:
        self.is_allowed = not pools.is_given
        """Whether graphs may be dropped: not from a user's pool, nor after `freeze()`."""
        self._cache, self._pools, self._lock, self._report = cache, pools, lock, report
        self._backoff = Backoff(free=2)
        self._wait = self._replays_at_drop = 0
        self._own_calls: list[int] = []  # the thread of each
        pressure.add_holder(self)

    @contextmanager
    def own_call(self) -> Iterator[None]:
        """Surround a warm-up or a capture. Graphs that go for its sake bring no wait."""
        self._own_calls.append(threading.get_ident())
        try:
            yield
        finally:
            self._own_calls.remove(threading.get_ident())

    def give_way(self, device: int) -> int:
        if not (self.is_allowed and self._lock.acquire(blocking=False)):
            return 0
        try:
            return self._drop_graphs(device)
        finally:
            self._lock.release()

    def can_give_way(self, device: int) -> bool:
        return self.is_allowed and any(_may_go(each[2], device) for each in self._cache.graphs())

    def _drop_graphs(self, device: int) -> int:
        before = self._pools.reserved_bytes()
        if not self._evict(device):
            return 0
        self._pools.drop_idle()
        if threading.get_ident() not in self._own_calls:
            replays = self._report.replays
            if replays - self._replays_at_drop >= thresholds.REPAYING_REPLAYS:
                self._backoff.failures = 0
            self._backoff.fail()
            self._wait = self._backoff.wait * thresholds.CALLS_A_DROP
            self._replays_at_drop = replays
        self._report.count(f"recapture: {_REASON}")
        log.warning("%s: %s.", self._report.name, _REASON)
        return max(before - self._pools.reserved_bytes(), 0)

    def _evict(self, device: int) -> bool:
        graphs = [each for each in self._cache.graphs() if _may_go(each[2], device)]
        for line, entry, ready in graphs:
            self._cache.transition(line, entry, ready.warming)
        return bool(graphs)

    def is_waiting(self) -> bool:
        """Return whether a call that has no graph should run eagerly, and count it if so."""
        if self._wait <= 0:
            return False
        self._wait -= 1
        self._report.count(_REASON)
        return True


def _may_go(ready: Ready, device: int) -> bool:
    """Ranks have to capture collectives together, so one rank cannot drop those by itself."""
    executable = ready.executable
    is_idle = not (executable.awaits_backward or executable.uses_collectives)
    return is_idle and executable.program.device.index == device
