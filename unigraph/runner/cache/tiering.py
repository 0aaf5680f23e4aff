"""Decides when a graph is optimized unasked: once its replays have earned the time for that."""

from __future__ import annotations

import sys
import time
from typing import Any

from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import CacheEntry, Ready
from unigraph.runner.passes.allowance import Allowance, may_be_tried, spare_bytes
from unigraph.runner.policy import Policy, thresholds


class Tiering:
    """Picks the graphs of one function that are to be optimized.

    The fast path misses once it has made `due` replays, and the runner then calls `look`. If there
    is time to spend, the next graph to be called gets it, and so mostly the commonest.
    """

    def __init__(self, fast_path: Any, policy: Policy, is_wanted: bool) -> None:
        self._fast_path, self._policy, self._is_open = fast_path, policy, False
        first = fast_path.replays + thresholds.REPLAYS_BEFORE_OPTIMIZING
        fast_path.due = first if is_wanted else sys.maxsize

    def stop(self) -> None:
        self._fast_path.due, self._is_open = sys.maxsize, False

    def look(self, cache: Cache) -> None:
        """Send calls down the Python path, if some graph could be optimized now."""
        if self._fast_path.replays < self._fast_path.due:  # another thread has looked, or stopped
            return
        self._wait(int(self._fast_path.replays * thresholds.SHARE_BETWEEN_LOOKS))
        if any(self._seconds_for(*each[1:]) for each in cache.graphs()):
            self._is_open = True
            cache.launchers.clear()

    def _wait(self, replays: int) -> None:
        if (path := self._fast_path).due < sys.maxsize:
            path.due = path.replays + max(replays, thresholds.REPLAYS_BETWEEN_LOOKS)

    def _seconds_for(self, entry: CacheEntry, ready: Ready) -> float | None:
        """Return how long a graph may be optimized for now; or None, if it is not due."""
        executable = ready.executable
        if self._fast_path.replays < ready.next_optimization:
            return None
        if not (seconds := self._policy.seconds_to_optimize(ready.kinds_of_operators)):
            return None
        is_rank = executable.program.backend.semantics.is_distributed()  # the others would wait
        if is_rank or not may_be_tried(executable, entry.guards):
            ready.next_optimization = sys.maxsize
            return None
        return seconds

    def picks(self, entry: CacheEntry, ready: Ready) -> bool:
        """Return whether a graph that is about to replay should be optimized first."""
        return self._is_open and bool(self._seconds_for(entry, ready))

    def begin(self, entry: CacheEntry, ready: Ready) -> Allowance | None:
        """Return the allowance of the graph that was picked, unless other work has used it up."""
        self._is_open = False
        if not (seconds := self._seconds_for(entry, ready)):
            return None
        ready.next_optimization = sys.maxsize  # unless `end` is reached
        return Allowance(time.perf_counter() + seconds, spare_bytes(ready.executable, entry.guards))

    def end(self, ready: Ready, allowance: Allowance, is_parallel: bool) -> None:
        """Plan any further optimization of the graph that serves from now on.

        Other work on the card distorts a timing, so streams are timed until two choices agree.
        """
        if allowance.is_exceeded:
            ready.next_optimization = 0
            return
        self._wait(0)
        choices = ready.stream_choices = (*ready.stream_choices, is_parallel)
        is_settled = not allowance.has_timed_streams or len(set(choices)) < len(choices)
        later = self._fast_path.replays * thresholds.REPLAYS_BETWEEN_TIMINGS
        ready.next_optimization = sys.maxsize if is_settled else later
