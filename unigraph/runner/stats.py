"""The counts that `stats()` gives, and the telling of fallbacks."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unigraph.errors import CaptureError
from unigraph.runner.fallback import BUSY, Fallback
from unigraph.runner.telling import Warnings

log = logging.getLogger("unigraph")
log.addHandler(logging.NullHandler())  # or Python would print each warning a second time

_MOST_REASONS = 256
_MOST_PRINTED = 8
_MOST_PARTS = 16


@dataclass(frozen=True)
class Stats:
    """`calls` is `replays + eager_calls`. A capturing call ends in a replay, and counts as one."""

    calls: int
    replays: int
    captures: int
    eager_calls: int
    graphs: int
    bytes: int
    parallel_bytes: int
    """How much the pools have grown for parallel branches."""
    native_replays: int
    reasons: Mapping[str, int]
    """Why calls ran eagerly, warm-up apart, or were captured again; and how often."""
    backward_replays: int = 0
    """Backward passes that were replayed, by the graphs that it holds now."""
    fused: Mapping[str, int] = field(default_factory=dict)
    """The operators and lines of each fused kernel in those graphs, and how many are like it."""
    seconds_saved: float = field(default=0.0, compare=False)
    """An estimate: the replays, times what an eager call takes more than a replay. 0 on `cpu`."""
    seconds_spent: float = field(default=0.0, compare=False)
    """In warm-ups and captures."""
    costs: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The seconds of the eager calls and warm-ups that each of `reasons` has caused."""
    parts: Mapping[str, Stats] = field(default_factory=dict)
    """The modules that eager calls have graphed, by path. `bytes` and the seconds include them."""

    def __str__(self) -> str:
        lines = [
            f"{_counted(self.calls, 'call')}: {self.replays:,} replayed, "
            f"{self.eager_calls:,} eager",
            f"{_counted(self.graphs, 'graph')} in {self.bytes / 2**20:,.0f} MiB, after "
            f"{_counted(self.captures, 'capture')}",
            f"Replays saved about {self.seconds_saved:.2f} s. Warm-ups and captures took "
            f"{self.seconds_spent:.2f} s.",
        ]
        reasons = sorted(self.reasons, key=lambda each: self.costs.get(each, 0), reverse=True)
        if reasons:
            lines.append("Why calls ran eagerly or were captured again, the costliest first:")
        for reason in reasons[:_MOST_PRINTED]:
            cost, count = self.costs.get(reason, 0), _counted(self.reasons[reason], "time")
            lines.append(f"{cost:8.2f} s {count:>13}  {reason}")
        if others := len(reasons[_MOST_PRINTED:]):
            lines.append(f"and {others} more, in `reasons`")
        parts = [f"  {path}: {each._outline()}" for path, each in self.parts.items()]
        if parts:
            lines += "Its parts:", *parts[:_MOST_PARTS]
        if others := len(parts[_MOST_PARTS:]):
            lines.append(f"and {others} more, in `parts`")
        return "\n".join(lines)

    def _outline(self) -> str:
        """Return one line: how many calls replayed, and the commonest reason if most did not."""
        counts = f"{self.replays:,} of {_counted(self.calls, 'call')} replayed"
        reason = commonest_reason(self)
        return f"{counts}; {reason}" if reason and self.replays < self.eager_calls else counts


def commonest_reason(stats: Stats) -> str | None:
    return max(stats.reasons, key=stats.reasons.__getitem__, default=None)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Report:
    def __init__(self, name: str, policy: str, fast_path: Any) -> None:
        self.name, self.is_part = name, False
        self.fast_path = fast_path
        self.listed_replays = 0
        self.captures = self.eager_calls = self.parallel_bytes = 0
        self.reasons: Counter[str] = Counter()
        self.costs: dict[str, float] = {}
        self._uncharged: str | None = None
        self._policy = policy
        self.told: dict[str, Fallback] = {}
        self.warnings = Warnings(is_silent=policy != "warn")

    @property
    def replays(self) -> int:
        return int(self.fast_path.replays) + self.listed_replays

    @property
    def hits(self) -> int:
        """How many calls have replayed a graph that an earlier call made."""
        return self.replays - self.captures

    def optimized(self, outcome: str, extra_bytes: int) -> None:
        self.parallel_bytes += extra_bytes
        log.info("%s: %s.", self.name, outcome)

    def count(self, reason: str) -> None:
        if reason in self.reasons or len(self.reasons) < _MOST_REASONS:
            self.reasons[reason] += 1
            self._uncharged = reason

    def charge(self, seconds: float) -> None:
        """Put the time of an eager call or an attempt down to the reason that was just counted."""
        reason, self._uncharged = self._uncharged, None
        if reason:
            self.costs[reason] = self.costs.get(reason, 0) + seconds

    def recapture(self, change: str) -> None:
        self.count(f"recapture: {change}")
        log.info("%s needs a new graph: %s.", self.name, change)

    def retry(self, cause: str) -> None:
        log.info("%s needs another warm-up: %s.", self.name, cause)

    def fall_back(self, fallback: Fallback) -> None:
        """Account for a call that is about to run eagerly, or raise in its place."""
        if self._policy == "raise":
            self.count(fallback.summary)
            raise CaptureError(f"{self.name} cannot be graphed: {fallback}")
        self.tell(fallback)
        self.count(fallback.summary)

    def leave_path(self, fallback: Fallback) -> None:
        """Which way a call goes is up to its data, so this is no error while other paths replay."""
        if not (fallback.may_pass or self.replays):
            self.fall_back(fallback)
            return
        self.count(fallback.summary)
        if not fallback.may_pass:
            self.tell(fallback)

    def tell(self, fallback: Fallback) -> None:
        cause = fallback.reason
        if cause not in self.told and len(self.told) < _MOST_REASONS:
            self.told[cause] = fallback
            message = f"{self.name} runs eagerly: {fallback}"
            log.log(logging.INFO if self.is_part else logging.WARNING, "%s", message)
            # A thread that keeps the whole from its capture does the same to the parts.
            self.warnings.add(message, may_wait=not (self.replays or cause == BUSY.reason))
