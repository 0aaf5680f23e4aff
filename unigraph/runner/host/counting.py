"""Notices calls whose paths go by a counter, as when a timestep indexes a table.

Each value of it would need a graph of its own, and all those graphs would do the same work.
"""

from __future__ import annotations

from itertools import pairwise

from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.host.script import SideExit
from unigraph.runner.policy.thresholds import STEPS_OF_A_COUNTER


class Counting:
    """Watches the integers at which calls leave their graph, to tell when those are a counter."""

    def __init__(self) -> None:
        self._run: object = None
        self._values: list[int] = []

    def note(self, side_exit: SideExit, replays: int) -> Fallback | None:
        """Note a side exit. Return a fallback if its integer keeps rising or falling unreplayed."""
        run = side_exit.register, side_exit.where, replays
        earlier = self._values[1 - STEPS_OF_A_COUNTER :] if run == self._run else []
        self._run = run
        self._values = [] if side_exit.integer is None else [*earlier, side_exit.integer]
        steps = [later - former for former, later in pairwise(self._values)]
        if len(self._values) < STEPS_OF_A_COUNTER or min(steps) <= 0 <= max(steps):
            return None
        reason = "it goes by an integer that counts, and would need a graph for each value"
        remedy = "Move that line out of the function, or index a device array as in x[i[None]]"
        return Fallback(Code.HOST, reason, remedy, side_exit.where)
