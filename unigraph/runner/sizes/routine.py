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
    """Runs a listing's head, graphs and tail, in place of a call of the user's function."""

    def __init__(
        self,
        listing: Listing,
        functions: Functions,
        graphs: Body | SizeGraphs,
        guards: GuardSet,
        survey: Survey,
    ) -> None:
        self.graphs, self.guards, self.survey = graphs, guards, survey
        self.vain_calls = 0
        """How many calls passed the head's checks, but did not replay to the end."""
        self._functions = functions
        self._finish: Callable[[list[Any]], Any] = listing.finish
        self._lock = threading.Lock()  # the frame serves one call at a time

    def run(self, parts: Sequence[Any], insists: bool = False) -> tuple[Any, bool]:
        """Make a call with these leaves and containers. One that `insists` gets its graph now.

        Also return whether graphs were launched. A body that has lost its own runs its lines.
        """
        head, _, tail, frame = self._functions
        with self._lock:
            try:
                given = head(*parts)
                self.vain_calls += 1
                left, has_replayed = self._launch(given, insists)
                if left is None:
                    self.vain_calls -= 1
                    return UNCAPTURED, False
                (outcome,) = tail(*left)
                self.vain_calls -= has_replayed
            except Miss:
                return MISSED, False
            finally:
                frame.clear()
        return self._finish(outcome), has_replayed

    def _launch(self, given: tuple[Any, ...], insists: bool) -> tuple[Any, bool]:
        graphs = self.graphs
        if isinstance(graphs, SizeGraphs):
            return graphs(given, insists), True
        before = graphs.report.replays
        return graphs.call(given, {}), graphs.report.replays > before
