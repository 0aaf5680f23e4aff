"""A routine replays one listing, at every size for which the listing's checks hold."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from unigraph.capture import Pool
from unigraph.location import Location
from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.hold import Hold, has_other_threads
from unigraph.runner.policy import Policy
from unigraph.runner.sizes.dry_run import Listed
from unigraph.runner.sizes.lister import changes_in
from unigraph.runner.sizes.partition import Partition, steps_of
from unigraph.runner.sizes.source import Functions, Miss
from unigraph.runner.stats import Stats

MISSED: Any = object()
"""The call has not been made, since it is not one that the listing covers."""
UNCAPTURED: Any = object()
"""The call has not been made, since its size has no graph as yet."""
CROWDED: Any = object()
"""The call has not been made, since other threads could not be made to wait for it."""


class Graphs(Protocol):
    """What runs a listing's body: `SteadyGraph` or `SizeGraphs`."""

    policy: Policy
    """It decides on their captures."""

    def run(self, given: Sequence[Any], insists: bool) -> tuple[Any, bool]:
        """Return the body's results, or None if it has not run; and whether graphs were launched.

        A call that `insists` gets its graph as soon as can be.
        """

    def obstacle(self) -> Fallback | None:
        """Return why the body runs with no graph, if it does."""

    def stats(self) -> Stats: ...

    def pools(self) -> set[Pool]: ...

    def freeze(self) -> None: ...


class Routine:
    """Runs a listing's head, graphs and tail, in place of a call of the user's function."""

    def __init__(
        self, listed: Listed, partition: Partition, functions: Functions, graphs: Graphs
    ) -> None:
        self.graphs, self.guards, self.survey = graphs, listed.guards, listed.survey
        self.is_steady = partition.is_steady
        """Whether one graph serves all sizes."""
        self.changes = changes_in(listed.survey)
        """How many of its layouts and numbers change. A wider routine of its path has more."""
        self._saves = any(each.saves for each in listed.listing.lines)
        lines = (line for step in steps_of(partition) for line in step.lines)
        self.outside: list[tuple[str, Location]] = [(e.name, e.where) for e in lines if e.where]
        """The name and the place of the calls that keep lines out of the graph."""
        self.vain_calls = 0
        """How many calls passed the head's checks, but did not replay to the end."""
        self._functions = functions
        self._finish: Callable[[list[Any]], Any] = listed.listing.finish
        self._lock = threading.Lock()  # the frame serves one call at a time

    def run(self, parts: Sequence[Any], is_trial: bool = False) -> tuple[Any, bool]:
        """Make a call with these `Arguments.parts`. Also return whether graphs were launched.

        A trial gets its graph now, and leaves the call to be made again.
        """
        with self._lock:
            if not (self._saves and has_other_threads()):
                return self._run(parts, is_trial)
            with Hold().closed_after("A replay") as hold:
                is_alone = hold.begin() and self._functions.undo.await_others(hold)
                return self._run(parts, is_trial) if is_alone else (CROWDED, False)

    def _run(self, parts: Sequence[Any], is_trial: bool) -> tuple[Any, bool]:
        head, _, tail, frame, undo = self._functions
        try:
            given = head(*parts)
            self.vain_calls += 1
            left, has_replayed = self.graphs.run(given, is_trial)
            if left is None:
                self.vain_calls -= 1
                return UNCAPTURED, False
            (outcome,) = tail(*left)
            self.vain_calls -= has_replayed
            if not is_trial:
                undo.clear()
        except Miss:
            return MISSED, False
        finally:
            frame.clear()
            undo.restore()
        return self._finish(outcome), has_replayed
