"""Why a call ran eagerly, and the counts that `stats()` gives."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unigraph.errors import CaptureError
from unigraph.location import Location, calling_line, warn

log = logging.getLogger("unigraph")
log.addHandler(logging.NullHandler())  # or Python would print each warning a second time

_MOST_REASONS = 256


class Blocker(Exception):
    """What keeps a call from being replayed. It never reaches the user as an exception."""

    def __init__(self, cause: str, remedy: str = "", where: Location | None = None) -> None:
        super().__init__(cause)
        where = where or (calling_line() if remedy else None)
        self.where = where
        self.reason = f"{cause} ({where})" if where else cause
        self.remedy = remedy
        self.advice = ""
        self.may_pass = False
        """Another try, after an eager call, may succeed."""
        self.without_padding = False

    def bare(self) -> Blocker:
        """A copy to store or raise. A traceback would hold frames, and their arrays."""
        copy = Blocker(self.args[0])
        vars(copy).update(vars(self))
        return copy

    def __str__(self) -> str:
        parts = (self.reason, self.advice, self.remedy)
        return " ".join(f"{part.rstrip('.')}." for part in parts if part)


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
    """How much the pools have grown for `optimize=True`."""
    native_replays: int
    reasons: Mapping[str, int]
    """Why calls ran eagerly, warm-up apart, or were captured again; and how often."""
    backward_replays: int = 0
    """Backward passes that were replayed, by the graphs that it holds now."""


class Report:
    def __init__(self, name: str, fallback: str, front: Any) -> None:
        self.name = name
        self.front = front
        self.captures = self.eager_calls = self.parallel_bytes = 0
        self.reasons: Counter[str] = Counter()
        self._fallback = fallback
        self.told: dict[str, Blocker] = {}

    @property
    def replays(self) -> int:
        return int(self.front.replays)  # the one count that both paths raise

    def optimized(self, outcome: str, extra_bytes: int) -> None:
        self.parallel_bytes += extra_bytes
        log.info("%s: %s.", self.name, outcome)

    def count(self, reason: str) -> None:
        if reason in self.reasons or len(self.reasons) < _MOST_REASONS:
            self.reasons[reason] += 1

    def recapture(self, change: str) -> None:
        self.count(f"recapture: {change}")
        log.info("%s needs a new graph: %s.", self.name, change)

    def fall_back(self, blocker: Blocker) -> None:
        """Account for a call that is about to run eagerly, or raise in its place."""
        if self._fallback == "raise":
            self.count(blocker.reason)
            raise CaptureError(f"{self.name} cannot be graphed: {blocker}")
        self.tell(blocker)
        self.count(blocker.reason)

    def tell(self, blocker: Blocker) -> None:
        cause = blocker.args[0]
        if cause not in self.told and len(self.told) < _MOST_REASONS:
            self.told[cause] = blocker.bare()
            message = f"{self.name} runs eagerly: {blocker}"
            log.warning("%s", message)
            if self._fallback == "warn":
                warn(message)
