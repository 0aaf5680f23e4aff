"""Lets the graphs of sizes that launch the same kernels take turns at one executable.

An executable takes about three times the memory of its graph. An update takes a third of the time
that a new executable does, but is needed at each change of size. So a size shares until its updates
have cost about that much, and then gets its own, while there is room.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

from unigraph.backend.capture_lock import capture_lock
from unigraph.capture.segment import Segment
from unigraph.runner.policy import thresholds


class Shared:
    """An executable that does the work of one segment at a time. It lives as long as any user."""

    def __init__(self, segment: Segment) -> None:
        self.executable, self.nodes = segment.graph.instantiate(), len(segment.graph)
        self.user: weakref.ref[Segment] | None = weakref.ref(segment)
        capture_lock.after_death(self, self.executable.close)


class Executables:
    """The executables of one routine's graphs."""

    def __init__(self) -> None:
        self._shared: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()
        self._owners: weakref.WeakKeyDictionary[Segment, int] = weakref.WeakKeyDictionary()

    def shared_by(self, segment: Segment) -> Shared:
        if not (shared := self._shared.get(key := segment.graph.update_key())):
            shared = self._shared[key] = Shared(segment)
        return shared

    def has_room(self, nodes: int) -> bool:
        taken = sum(self._owners.values()) + sum(each.nodes for each in self._shared.values())
        return taken + nodes <= thresholds.MOST_INSTANTIATED

    def instantiate(self, segment: Segment) -> None:
        segment.instantiate()
        self._owners[segment] = len(segment.graph)


class Claim:
    """Finds the executable for each launch of one segment, which has been made without one."""

    def __init__(self, segment: Segment, executables: Executables) -> None:
        self._segment, self._executables, self._updates = segment, executables, 0
        self._shared = executables.shared_by(segment) if segment.is_editable else None

    def launcher(self) -> Callable[[int], None] | None:
        """Return what launches the segment's work now; or None, if it does that by itself."""
        if not (shared := self._shared):
            return None
        if not (shared.user and shared.user() is self._segment):
            self._updates += 1
            is_due = self._updates > thresholds.UPDATES_BEFORE_INSTANTIATING
            if (is_due and self._executables.has_room(shared.nodes)) or not self._update(shared):
                self._executables.instantiate(self._segment)
                self._shared = None
                return None
        return shared.executable.launch

    def _update(self, shared: Shared) -> bool:
        shared.user = None
        if shared.executable.update(self._segment.graph):
            shared.user = weakref.ref(self._segment)
        return shared.user is not None
