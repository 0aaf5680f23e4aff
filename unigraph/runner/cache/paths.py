"""The paths that calls of one key take, by what they read and compare. Each has its own graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.host.script import GuardFailure, Reads, Script, SideExit
from unigraph.runner.policy.thresholds import MOST_PATHS
from unigraph.runner.replay.playback import Playback


class TakenPath:
    """What is known of the path that one call takes."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.reads: Reads = ()
        """What the latest replay had read when it stopped."""
        self.side_exit: SideExit | None = None
        """Where it leaves the graph that it follows the longest."""
        self.leaves = leaves
        self._left: dict[Script, SideExit] = {}

    def note(self, stop: GuardFailure) -> None:
        self.reads, self._left[stop.script] = stop.reads, stop.side_exit

    def follows(self, playback: Playback | None) -> bool:
        if not playback:
            return True
        side_exit = self._left.get(playback.script) or playback.script.side_exit(
            self.leaves, self.reads
        )
        if side_exit and (not self.side_exit or side_exit.register > self.side_exit.register):
            self.side_exit = side_exit
        return not side_exit


def too_many_paths(side_exit: SideExit, graphs: int) -> Fallback | None:
    """Return why a new path gets no graph, if its signature already has so many."""
    if graphs < MOST_PATHS:
        return None
    reason = f"its calls take over {MOST_PATHS} paths, and the others have no graph"
    remedy = "Keep the choice on the device, with ug.cond or ug.while_loop"
    return Fallback(Code.LIMIT, reason, remedy, side_exit.where)
