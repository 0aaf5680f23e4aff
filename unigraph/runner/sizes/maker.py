"""Makes a routine of a listing, and tries it against an eager call."""

from __future__ import annotations

from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend import Semantics
from unigraph.runner.fallback import BUSY, Code, Fallback
from unigraph.runner.options import Options
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.arguments import REBOUND, Arguments
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.dry_run import Listed
from unigraph.runner.sizes.partition import by_size, by_steadiness
from unigraph.runner.sizes.routine import CROWDED, MISSED, UNCAPTURED, Graphs, Routine
from unigraph.runner.sizes.sample import Sample
from unigraph.runner.sizes.size_graphs import SizeGraphs
from unigraph.runner.sizes.source import functions_of
from unigraph.runner.sizes.steady_graph import BodyMaker, SteadyGraph
from unigraph.runner.stats import Report
from unigraph.values import same

_NO_GAIN = Fallback(Code.LIMIT, "too few of its calls could go into a graph for all sizes")


def routine_of(
    listed: Listed, place: Placement, options: Options, report: Report, make_body: BodyMaker
) -> Routine | Fallback:
    """Return a routine with one graph for all sizes; or failing that, with one for each."""
    listing = listed.listing
    # The usual graph of each size is slower to make, but is fused, and counts against a limit.
    may_go_by_size = not (options.optimize or options.max_graphs)
    if listed.pin:
        return listed.pin
    if not (partition := by_steadiness(listing) or (may_go_by_size and by_size(listing))):
        return _NO_GAIN
    functions = functions_of(listing, partition, place)
    graphs: Graphs
    if partition.is_steady:
        graphs = SteadyGraph(make_body(functions.body, place))
    else:
        graphs = SizeGraphs(functions.body, place, options, report)
    return Routine(listed, partition, functions, graphs)


class Trial(NamedTuple):
    """A routine's first replay, which was made on copies of a call's containers."""

    routine: Routine
    result: Any
    arguments: Arguments

    def agrees_with(self, result: Any, sample: Sample, semantics: Semantics) -> bool:
        """Return whether an eager call has given the same bits, and left its arguments alike."""
        state = {REBOUND: {each.path: each.get() for each in sample.slots}} if sample.slots else {}
        closed = self.routine.guards.ids.keys() | sample.arguments.closed
        eager, replayed = (trees.Flattener(closed, objects=True) for _ in range(2))
        own = self.result, self.arguments.args, self.arguments.kwargs
        if eager.add((result, sample.args, sample.kwargs | state)) != replayed.add(own):
            return False
        pairs = zip(eager.leaves, replayed.leaves, strict=True)
        return all(same(a, b) or semantics.have_same_bits(a, b) for a, b in pairs)


def trial_of(routine: Routine, arguments: Arguments) -> Trial | Fallback:
    """Run a routine until it has captured, and replays."""
    for _ in range(thresholds.MOST_FAILURES + 1):
        copy = arguments.with_leaves(arguments.leaves)
        result, has_replayed = routine.run(copy.parts, is_trial=True)
        if result is CROWDED:
            return BUSY
        if result is MISSED or result is UNCAPTURED:
            return Fallback(Code.MISMATCH, "its listing does not hold for its own call")
        if has_replayed:
            copy.release()
            return Trial(routine, result, copy)
    return routine.graphs.obstacle() or Fallback(Code.CAPTURE, "its listing cannot be captured")
