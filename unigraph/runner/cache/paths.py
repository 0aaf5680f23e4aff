"""The paths that calls of one key take, by what they read and compare. Each has its own graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unigraph.runner.cache.limits import RecaptureLimit
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.host.script import GuardFailure, Reads, Script, SideExit
from unigraph.runner.replay.playback import Playback

MOST_PATHS = 32
_FREE_EXITS = 6  # new ones that replays have not made up for
_FREE_CONTINUOUS_EXITS = 2
_MOST_SEEN = 256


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


class Paths:
    """A new side exit is warmed up, and captured if it recurs. After many, it must come twice."""

    def __init__(self) -> None:
        self.failed: dict[SideExit, Fallback] = {}
        """The side exits that lead where no capture can follow."""
        self._seen: dict[SideExit, None] = {}
        self._limits = RecaptureLimit(_FREE_EXITS), RecaptureLimit(_FREE_CONTINUOUS_EXITS)

    def refuses(self, side_exit: SideExit, graphs: int, hits: int) -> Fallback | None:
        """For a call that no graph serves. One that `may_pass` is too early to warn of."""
        if side_exit in self.failed:
            return self.failed[side_exit]
        is_known = side_exit in self._seen
        self._seen[side_exit] = None
        if len(self._seen) > _MOST_SEEN:
            del self._seen[next(iter(self._seen))]
        if graphs >= MOST_PATHS:
            reason = f"its calls take over {MOST_PATHS} paths, and the others have no graph"
            return Fallback(
                Code.LIMIT,
                reason,
                "Keep the choice on the device, with ug.cond or ug.while_loop",
                side_exit.where,
            )
        is_restless = bool(self._limits[side_exit.is_continuous].add([], hits))
        if is_known or not (is_restless or side_exit.is_continuous):
            return None
        return Fallback(
            Code.LIMIT,
            "it goes by a value that keeps changing, so only paths that come again are captured",
            "Keep that on the device, as with torch.where; or read it with item(), and only "
            "compare, return or store it",
            side_exit.where,
            may_pass=not is_restless,
        )
