"""The pass that puts operators which share no memory on separate streams."""

from __future__ import annotations

from dataclasses import replace

from unigraph.runner.trace.branches import STREAMS, Dependencies
from unigraph.runner.trace.trace import Operator, Trace


def spread_over_streams(trace: Trace) -> Trace:
    scheduler, operators = StreamScheduler(), []
    for number, operator in enumerate(trace.operators):
        if operator.follows_barrier:
            scheduler = StreamScheduler()
        operators.append(operator._replace(stream=scheduler.place(number, operator)))
    return replace(trace, operators=tuple(operators))


class StreamScheduler:
    """For the operators between two barriers."""

    def __init__(self) -> None:
        self._dependencies = Dependencies()
        self._last = [-1] * STREAMS

    def place(self, number: int, operator: Operator) -> int:
        """Go on from an operator that is still the last of its stream; else take the idlest."""
        tips = self._dependencies.of(operator.reads, operator.writes).intersection(self._last)
        stream = self._last.index(max(tips) if tips else min(self._last))
        self._last[stream] = number
        self._dependencies.add(number, operator.reads, operator.writes | operator.allocations)
        return stream
