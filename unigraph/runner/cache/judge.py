"""Times a function's calls against eager ones, where its replays may not pay for their steps."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.policy import thresholds
from unigraph.runner.replay.executable import Executable


def is_doubtful(executable: Executable) -> bool:
    """Time means nothing in a rehearsal, and ranks have to decide alike."""
    program = executable.program
    if not executable.playback or program.device.is_host or executable.uses_collectives:
        return False
    launches = sum(bool(op.nodes) for op in program.ops)
    return launches < thresholds.OPERATORS_A_STEP * (len(program.steps) // 2 + 1)


class Judge:
    """There is one trial. In it, calls go either way in an order that matches no cycle."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted, self.tolerance = is_wanted, thresholds.TOLERATED_SLOWDOWN
        self.is_due = False
        self.verdict: Fallback | None = None
        self._replays = 0
        self._times: dict[bool, list[float]] = {False: [], True: []}
        self._order = random.Random(0)

    def holds_back(self) -> bool | None:
        """Asked before each doubtful replay. True sends a call of the fast path to `try_call`."""
        self._replays += 1
        if self._replays == thresholds.REPLAYS_BEFORE_TIMING and self.is_wanted:
            self.is_due = True
        return self.is_due or None

    def try_call(self, graphed: Callable[[], Any], eager: Callable[[], Any]) -> Any:
        is_eager, self.is_due = self._order.random() < 0.5, False
        start = time.perf_counter()
        try:
            return eager() if is_eager else graphed()
        finally:
            self._times[is_eager].append(time.perf_counter() - start)
            self.is_due = min(map(len, self._times.values())) < thresholds.TIMED_CALLS
            if not self.is_due:
                self._decide()

    def _decide(self) -> None:
        graphed, eager = (statistics.median(self._times[each]) for each in (False, True))
        if graphed > self.tolerance * eager:
            self.verdict = Fallback(
                Code.LIMIT,
                f"its replays take {graphed / eager:.1f} times as long as eager calls, since they "
                "need the host between few operators",
                "Graph a larger function, or keep those values on the device",
            )
