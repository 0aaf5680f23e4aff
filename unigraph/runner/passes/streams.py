"""The pass that puts operators which share no memory on separate streams."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from unigraph.capture.ops import Op, buffers_of, operators_in
from unigraph.runner.record.rewriting.branches import STREAMS, Dependencies
from unigraph.runner.trace.trace import Trace

_WORKSPACE_COUNTS = (2, 4)
_TOLERATED_DEPTH = 1.25  # of the widest schedule's, to save workspaces


def spread_over_streams(trace: Trace, takes_workspace: Callable[[str], bool]) -> Trace:
    """Each stream that runs certain operators costs a workspace, so few are given those."""
    widest, least = _schedule(trace, takes_workspace, STREAMS)
    narrower = (_schedule(trace, takes_workspace, count) for count in _WORKSPACE_COUNTS)
    return next((each for each, depth in narrower if depth <= _TOLERATED_DEPTH * least), widest)


def _schedule(
    trace: Trace, takes_workspace: Callable[[str], bool], workspaces: int
) -> tuple[Trace, int]:
    """Also gives the number of operators on its longest path."""
    schedulers, placed = [StreamScheduler()], {}
    for op, follows_barrier in operators_in(trace.ops):
        if follows_barrier:
            schedulers.append(StreamScheduler())
        streams = workspaces if takes_workspace(op.name or "") else STREAMS
        placed[id(op)] = op._replace(stream=schedulers[-1].place(op, streams))
    ops = tuple(placed.get(id(each), each) for each in trace.ops)
    return replace(trace, ops=ops), sum(each.depth for each in schedulers)


class StreamScheduler:
    """For the operators between two barriers."""

    def __init__(self) -> None:
        self.depth = 0
        self._dependencies = Dependencies()
        self._last = [-1] * STREAMS
        # For each operator: its depth, and then each stream's latest that is done when it is.
        self._clocks = {-1: [0, *self._last]}

    def place(self, op: Op, streams: int) -> int:
        """On one of the first `streams`.

        It goes on from an operator that is still the last of its stream. Otherwise it takes the
        first stream whose work it waits for anyway, and failing that the idlest.
        """
        last, number = self._last[:streams], len(self._clocks) - 1
        reads, writes = buffers_of(op.reads), buffers_of(op.writes)
        needs = self._dependencies.of(reads, writes)
        _, *awaited = self._after(needs)
        tips = needs.intersection(last)
        free = (at for at, each in enumerate(last) if each <= awaited[at])
        stream = last.index(max(tips)) if tips else next(free, last.index(min(last)))
        depth, *done = self._after(needs | {last[stream]})
        done[stream] = self._last[stream] = number
        self._clocks[number], self.depth = [depth + 1, *done], max(self.depth, depth + 1)
        self._dependencies.add(number, reads, writes | op.new_buffers)
        return stream

    def _after(self, operators: set[int]) -> list[int]:
        return list(map(max, zip(*map(self._clocks.__getitem__, {-1, *operators}), strict=True)))
