"""When to stop capturing."""

from __future__ import annotations

from collections import Counter

from unigraph.runner.fallback import Code, Fallback

_MOST_AWAITING = 8  # forward passes of one kind, each with a graph, before any backward


class RecaptureLimit:
    """Each fresh start adds one to a count, and each reuse of a graph subtracts one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._debt = self._hits = 0
        self._causes: Counter[str] = Counter()

    def add(self, causes: list[str], hits: int) -> str | None:
        """The commonest cause, once there are too many. `hits` is the replays reused so far."""
        self._debt = max(self._debt - (hits - self._hits), 0) + 1
        self._hits = hits
        if self._debt == 1:
            self._causes.clear()
        self._causes.update(causes)
        if self._debt <= self._limit:
            return None
        return self._causes.most_common(1)[0][0] if self._causes else "the call"


def too_many_awaiting(awaiting: int, max_graphs: int) -> Fallback | None:
    if awaiting < min(_MOST_AWAITING, max_graphs):
        return None
    return Fallback(
        Code.GRADIENTS,
        f"{awaiting} earlier calls still await their backward",
        "Graph the function that makes them all, or call it under no_grad()",
    )
