"""A routine replays one listing, at every size for which the listing's checks hold."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.sizes.lister import Survey
from unigraph.runner.sizes.listing import Listing
from unigraph.runner.sizes.size_graphs import SizeGraphs
from unigraph.runner.sizes.source import Functions, Miss
from unigraph.runner.stats import Report, Stats

MISSED: Any = object()
"""The call has not been made, since it is not one that the listing covers."""
UNCAPTURED: Any = object()
"""The call has not been made, since its size has no graph as yet."""


class Body(Protocol):
    """A graphed function of a listing's steady lines, whose steps are eager breaks."""

    report: Report

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def stats(self) -> Stats: ...

    def freeze(self) -> None: ...


class Routine:
    def __init__(
        self,
        listing: Listing,
        functions: Functions,
        graphs: Body | SizeGraphs,
        guards: GuardSet,
        survey: Survey,
    ) -> None:
        self.graphs, self.guards, self.survey = graphs, guards, survey
        self.has_replayed = False
        """Whether its latest call launched graphs. A body that has lost them runs its lines."""
        self._functions = functions
        self._finish: Callable[[list[Any]], Any] = listing.finish
        self._lock = threading.Lock()  # the frame serves one call at a time

    def run(self, parts: Sequence[Any], insists: bool = False) -> Any:
        """Make a call with these leaves and containers. One that `insists` gets its graph now."""
        head, _, tail, frame = self._functions
        with self._lock:
            try:
                if (left := self._launch(head(*parts), insists)) is None:
                    return UNCAPTURED
                (outcome,) = tail(*left)
            except Miss:
                return MISSED
            finally:
                frame.clear()
        return self._finish(outcome)

    def _launch(self, given: tuple[Any, ...], insists: bool) -> Any:
        graphs = self.graphs
        if isinstance(graphs, SizeGraphs):
            self.has_replayed = True
            return graphs(given, insists)
        before = graphs.report.replays
        left = graphs.call(given, {})
        self.has_replayed = graphs.report.replays > before
        return left
