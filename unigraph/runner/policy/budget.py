"""The account of what a function's warm-ups and captures have cost, and its replays have saved."""

from __future__ import annotations

import enum
from collections import deque

from unigraph.runner.policy import thresholds


class Attempt(enum.Enum):
    WARM_UP = enum.auto()
    CAPTURE = enum.auto()


class Budget:
    """All times are in seconds. Replays are counted and not timed, so methods take their number."""

    def __init__(self) -> None:
        self.spent = 0.0
        self.estimates = dict.fromkeys(Attempt, 0.0)
        """What the latest attempt of each kind cost."""
        self.optimizing = 0.0
        """The part of `spent` that went into optimizing unasked."""
        self._in_eager_calls = 0.0
        self._excused: list[float] = []  # seconds of each free attempt at a first graph
        self._eager: deque[float] = deque(maxlen=thresholds.EAGER_SAMPLES)
        self._settled, self._settled_replays = 0.0, 0
        self._graphs, self._eager_total, self._replay_total = 0, 0.0, 0.0

    def note_eager_call(self, seconds: float, is_typical: bool, replays: int) -> None:
        self._in_eager_calls += seconds
        if is_typical:
            if replays > self._settled_replays:  # a new sample does not change what is past
                self._settled, self._settled_replays = self.saved(replays), replays
            self._eager.append(seconds)

    def note_graph(self, nodes: int, replay_seconds: float, operators: int = 0) -> None:
        self._graphs += 1
        self._eager_total += max(
            nodes * thresholds.EAGER_SECONDS_A_NODE,
            operators * thresholds.EAGER_SECONDS_AN_OPERATOR,
        )
        self._replay_total += max(replay_seconds, nodes * thresholds.REPLAY_SECONDS_A_NODE)

    def note_attempt(self, attempt: Attempt, seconds: float, is_free: bool) -> None:
        # A warm-up also pays for a library's set-up, as an eager call would. A capture does not,
        # and it does all else that a warm-up does.
        estimates = self.estimates
        estimates[attempt] = seconds
        if estimates[Attempt.CAPTURE]:
            estimates[Attempt.WARM_UP] = min(estimates.values())
        if is_free:
            self._excused.append(estimates[attempt])
        else:
            self.spent += estimates[attempt]

    def charge_first_try(self, spared: int) -> None:
        """Charge the free attempts that led to no graph, but for so many, up to `GRACE` in all."""
        self.spent += min(sum(self._excused[spared:]), thresholds.GRACE)

    def saved(self, replays: int) -> float:
        if not self._graphs:
            return 0.0
        modelled = self._eager_total / self._graphs
        eager = min(self._eager.copy(), default=modelled)  # other threads may be adding to it
        gain = max(eager - self._replay_total / self._graphs, 0)
        return self._settled + max(replays - self._settled_replays, 0) * gain

    def in_replays(self, replays: int) -> float:
        return replays * self._replay_total / max(self._graphs, 1)

    def left(self, replays: int) -> float:
        """Return what further attempts may cost."""
        in_calls = self._in_eager_calls + self.in_replays(replays)
        return self.saved(replays) + thresholds.SHARE * in_calls + thresholds.GRACE - self.spent
