"""A capture's side of the passes: it follows their plan, and notes what the next ones need."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

from unigraph.backend.memory import Ranges
from unigraph.capture import Pool
from unigraph.capture.pool import resources_of
from unigraph.capture.program import Program
from unigraph.capture.segment import Segment
from unigraph.capture.session import Capture
from unigraph.fusion.dataflow import Dataflow
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.rewriting.branches import STREAMS, Branches
from unigraph.runner.record.rewriting.fusing import Fuser
from unigraph.runner.record.rewriting.node_fusing import NodeFuser
from unigraph.runner.replay.executable import Executable
from unigraph.runner.trace.trace import Operator, Trace


class Rewriting:
    def __init__(self, capture: Capture, pool: Pool, trace: Trace, optimizes: bool) -> None:
        self._capture, self._trace, self._optimizes = capture, trace, optimizes
        self.branches: Branches | None = None
        self.fuser: Fuser | None = None
        self._node_fuser: NodeFuser | None = None
        self.flow: Dataflow | None = None
        self._has_returned = False
        if trace.is_scheduled:
            self.branches = Branches(capture, resources_of(pool).branch_streams(STREAMS), trace)
        if optimizes and not capture.backend.semantics.read_kernel:
            self.fuser = Fuser(capture, trace.fusion, trace.fused_feeds)

    def close(self) -> None:
        if self.fuser:
            self.fuser.close()

    def around_call(self) -> AbstractContextManager[object]:
        if self.fuser or not self._optimizes:
            return nullcontext()
        self._node_fuser = NodeFuser(self._capture, self._trace.fusion)
        return closing(self._node_fuser)

    def after_call(self, observer: CallObserver) -> None:
        self._has_returned = True
        if self.branches:
            self.branches.join()
        if self.fuser and (flow := self.fuser.finish()) and _is_all_seen(observer):
            self.flow = flow

    def require_followed(self, observer: CallObserver) -> None:
        trace = self._trace
        is_alike = _is_all_seen(observer) and _outline(trace.operators) == _outline(
            observer.operators
        )
        is_fused = self.flow or (self._node_fuser and self._has_returned)
        if (trace.is_scheduled and not is_alike) or (
            (trace.fusion or trace.fused_feeds) and not is_fused
        ):
            raise refusal(Code.CAPTURE, "its operators were not the same in two captures")

    def finish(self, observer: CallObserver, executable: Executable) -> Trace:
        """Gives the trace for the next pass. Call it last: fused nodes would count as traced."""
        trace, program = self._trace, executable.program
        if not (self._optimizes and self._has_returned):
            return trace
        if self.fuser:
            executable.fused = tuple(self.fuser.launched)
            if executable.playback:
                executable.playback.take_numbers(self.fuser.feeds.table)
                trace = replace(trace, feeds=self.fuser.feeds.count)
        if self._node_fuser:
            saved = (*executable.written.extents, *executable.buffers.extents)
            self.flow, executable.fused, is_undoable = self._node_fuser.finish(program, saved)
            return replace(trace, flow=self.flow, is_undoable=is_undoable)
        if not trace.is_rewritten and _has_unseen_branch(program):
            return trace
        kept = list(program.kept)
        # Passes tell blocks apart by their extents, which fails if two blocks overlap.
        are_apart = len(Ranges(kept).extents) == sum(stop > start for start, stop in kept)
        is_movable = are_apart and len(observer.operators) > 1 and _is_all_seen(observer)
        is_movable &= not (program.has_breaks or trace.is_differentiable)
        operators = tuple(observer.operators) if is_movable else ()
        return replace(trace, operators=operators, flow=self.flow)


def _is_all_seen(observer: CallObserver) -> bool:
    return not (observer.is_blind or observer.has_own_streams)


def _outline(operators: Sequence[Operator]) -> list[tuple[str, bool]]:
    return [(each.name, each.follows_barrier) for each in operators]


def _has_unseen_branch(program: Program) -> bool:
    """A kernel on a stream of the function's own waits for events, which no pass would move."""
    seen = {(work.step, node) for work in program.trace if work.operator for node in work.nodes}
    for number, step in enumerate(program.steps):
        count = len(step.graph) if isinstance(step, Segment) else 0
        unseen = [at for at in range(count) if (number, at) not in seen]
        if unseen and isinstance(step, Segment):
            links = {
                (at, at + 1) for each in unseen for at in (each - 1, each) if 0 <= at < count - 1
            }
            if not links.issubset(step.graph.topology().edges):
                return True
    return False
