"""One graph for all sizes: a graphed function of a listing's steady lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from unigraph.capture import Pool
from unigraph.runner.fallback import Fallback
from unigraph.runner.policy import Policy
from unigraph.runner.signature.placement import Placement
from unigraph.runner.stats import Report, Stats


class Body(Protocol):
    """A graphed function whose eager breaks are the listing's steps."""

    report: Report
    policy: Policy

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def stats(self) -> Stats: ...

    def pools(self) -> set[Pool]: ...

    def freeze(self) -> None: ...


BodyMaker = Callable[[Callable[..., Any], Placement], Body]


class SteadyGraph:
    """Runs a listing's body through a runner of its own. See `Graphs`."""

    def __init__(self, body: Body) -> None:
        self._body, self.policy = body, body.policy

    def run(self, given: Sequence[Any], insists: bool) -> tuple[Any, bool]:
        report = self._body.report
        before = report.replays
        return self._body.call(tuple(given), {}), report.replays > before

    def obstacle(self) -> Fallback | None:
        return next(iter(self._body.report.told.values()), None)

    def stats(self) -> Stats:
        """Return the body's, less the time of its capture, which was a part of the router's."""
        return replace(self._body.stats(), seconds_spent=0.0)

    def pools(self) -> set[Pool]:
        return self._body.pools()

    def freeze(self) -> None:
        self._body.freeze()
