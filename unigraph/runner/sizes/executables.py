"""Lets the graphs of many sizes take turns at a few executables.

An executable takes about three times the memory of its graph. An update takes a third of the time
that a new executable does, but is needed at each change of size. So a size shares until its updates
have cost about that much, and then gets its own, while there is room.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from unigraph.backend.capture_lock import capture_lock
from unigraph.capture.segment import Segment
from unigraph.driver.protocol import Executable
from unigraph.runner.policy import thresholds


@dataclass(eq=False)
class _Shared:
    executable: Executable
    nodes: int
    user: weakref.ref[Segment] | None = None
    """The segment whose work it does now."""


class Executables:
    """Finds an executable for each launch of one routine's graphs."""

    def __init__(self) -> None:
        self._shared: list[_Shared] = []  # the latest to serve first
        self._owners: weakref.WeakKeyDictionary[Segment, int] = weakref.WeakKeyDictionary()
        capture_lock.after_death(self, partial(_close, self._shared))

    def launcher(self, segment: Segment, nodes: int, replays: int) -> Callable[[int], None] | None:
        """Return what launches a segment's work now; or None, if it does that by itself."""
        if segment.executable or not segment.is_editable:
            return None
        is_due = replays >= thresholds.UPDATES_BEFORE_INSTANTIATING
        if is_due and sum(self._owners.values()) + nodes <= thresholds.MOST_INSTANTIATED:
            segment.instantiate()
            self._owners[segment] = nodes
            return None
        shared = self._updated(segment, nodes) or _Shared(segment.graph.instantiate(), nodes)
        shared.user = weakref.ref(segment)
        self._shared[:] = shared, *(each for each in self._shared if each is not shared)
        if len(self._shared) > thresholds.MOST_SHARED:
            self._shared.pop().executable.close()
        return shared.executable.launch

    def _updated(self, segment: Segment, nodes: int) -> _Shared | None:
        """Return a shared executable that does a segment's work, if one does or can be made to."""
        alike = [each for each in self._shared if each.nodes == nodes]
        if own := next((each for each in alike if each.user and each.user() is segment), None):
            return own
        for each in alike:
            each.user = None
            if each.executable.update(segment.graph):
                return each
        return None


def _close(shared: list[_Shared]) -> None:
    while shared:
        shared.pop().executable.close()
