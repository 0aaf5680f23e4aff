"""A capture's side of the passes: it follows their plan, and notes what the next ones need."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import zip_longest

from unigraph.backend.memory import Ranges
from unigraph.capture import Pool
from unigraph.capture.ops import Buffer, Kind, Op, buffers_of, operators_in
from unigraph.capture.pool import resources_of
from unigraph.capture.program import Program, Step
from unigraph.capture.segment import Segment
from unigraph.capture.session import Capture
from unigraph.fusion.dataflow import Dataflow
from unigraph.fusion.expression import Target
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.host.steps import HostStep
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.rewriting.branches import STREAMS, Branches
from unigraph.runner.record.rewriting.fusing import Fuser
from unigraph.runner.record.rewriting.node_fusing import NodeFuser
from unigraph.runner.record.traces import trace_of
from unigraph.runner.replay.executable import Executable
from unigraph.runner.trace.trace import Fusion, Trace


class Rewriting:
    def __init__(self, capture: Capture, pool: Pool, plan: Trace, optimizes: bool) -> None:
        """`plan` is a pass's rewriting of an earlier capture's trace, or else is empty."""
        self._capture, self._plan, self._optimizes = capture, plan, optimizes
        self.branches: Branches | None = None
        self.fuser: Fuser | None = None
        self._node_fuser: NodeFuser | None = None
        self.flow: Dataflow | None = None
        self._has_returned, self.is_planned = False, plan.is_rewritten
        if plan.is_scheduled:
            self.branches = Branches(capture, resources_of(pool).branch_streams(STREAMS), plan)
        if optimizes and not capture.backend.semantics.read_kernel:
            self.fuser = Fuser(capture, plan.fusion)

    def close(self) -> None:
        if self.fuser:
            self.fuser.close()

    def around_call(self) -> AbstractContextManager[object]:
        if self.fuser or not self._optimizes:
            return nullcontext()
        self._node_fuser = NodeFuser(self._capture, self._plan.fusion)
        return closing(self._node_fuser)

    def after_call(self, observer: CallObserver) -> None:
        self._has_returned = True
        if self.branches:
            self.branches.join()
        if self.fuser and (flow := self.fuser.finish()) and _is_all_seen(observer):
            self.flow = flow

    def require_followed(self, observer: CallObserver) -> None:
        plan, ops = self._plan, self._capture.program.ops
        is_fused = self.flow or (self._node_fuser and self._has_returned)
        is_astray = plan.is_scheduled and not (
            _is_all_seen(observer) and _outline(plan.ops) == _outline(ops)
        )
        if is_astray or ((plan.fusion.kernels or plan.fusion.fused_feeds) and not is_fused):
            raise refusal(Code.CAPTURE, "its operators were not the same in two captures")

    def finish(self, observer: CallObserver, executable: Executable) -> Trace:
        """Return the trace for the next pass. Call it last: fused nodes would count as traced."""
        plan, program = self._plan, executable.program
        if not (self._optimizes and self._has_returned):
            return Trace()
        if self._node_fuser:
            saved = (*executable.written.extents, *executable.buffers.extents)
            flow, executable.fused, is_undoable = self._node_fuser.finish(program, saved)
            return replace(trace_of(executable), is_undoable=is_undoable, fusion=Fusion(flow))
        assert self.fuser
        executable.fused = tuple(self.fuser.launched)
        if executable.playback:
            executable.playback.take_numbers(self.fuser.feeds.table)
        trace = trace_of(executable)
        if not plan.is_rewritten and _has_unseen_branch(program):
            return trace
        kept = list(program.kept)
        # Passes tell blocks apart by their extents, which fails if two blocks overlap.
        are_apart = len(Ranges(kept).extents) == sum(stop > start for start, stop in kept)
        is_movable = are_apart and len(operators_in(trace.ops)) > 1 and _is_all_seen(observer)
        is_movable &= not executable.backward and all(map(_is_graph_or_read, program.steps))
        fusion = plan.fusion  # which the next capture has to follow too
        if not plan.is_rewritten:
            fusion = Fusion(self.flow, feeds=self.fuser.feeds.count if executable.playback else 0)
        trace = replace(trace, is_movable=is_movable, is_undoable=is_movable, fusion=fusion)
        if is_movable and self.flow and not plan.is_rewritten:
            return _closed(trace, self.fuser.targets, executable) or trace
        return trace


def _closed(trace: Trace, targets: Sequence[Target | None], executable: Executable) -> Trace | None:
    """Return the trace with its ops' targets, if those make all that a replay needs."""
    program = executable.program
    between = [each for each in program.steps if not isinstance(each, Segment)]
    if not all(isinstance(each, HostStep) and each.reads_item for each in between):
        return None
    # Emitting a read posts its number again, and checks stay in the script.
    ops = [
        op
        for op, later in zip_longest(trace.ops, trace.ops[1:])
        if op.kind is not Kind.CHECK and not _is_post(op, later, program)
    ]
    operators = [op for op in ops if op.kind is not Kind.HOST_CALL]
    if program.guests or program.events or program.has_untraced_nodes():
        return None
    if len(targets) != len(operators) or not all(targets):
        return None
    used = buffers_of([*trace.outputs.values(), *(each for op in trace.ops for each in op.reads)])
    made = buffers_of(trace.inputs.values()).union(*(op.new_buffers for op in trace.ops))
    if not used <= made | set(map(Buffer, program.kept)):
        return None
    remaining = iter(targets)
    ops = [op if op.kind is Kind.HOST_CALL else op._replace(target=next(remaining)) for op in ops]
    return replace(trace, ops=tuple(ops), is_closed=True)


def _is_post(op: Op, later: Op | None, program: Program) -> bool:
    """Return whether an op writes a number to the mailbox of the read that follows it."""
    is_before_read = later and later.kind is Kind.HOST_CALL and op.kind is Kind.KERNEL
    return bool(later and is_before_read and getattr(program.steps[later.step], "mailbox", None))


def _is_graph_or_read(step: Step) -> bool:
    """A read of the device is only a barrier. An eager call could not be made on trial."""
    return isinstance(step, Segment) or (isinstance(step, HostStep) and bool(step.example))


def _is_all_seen(observer: CallObserver) -> bool:
    return not (observer.is_blind or observer.has_own_streams)


def _outline(ops: Sequence[Op]) -> list[tuple[str | None, bool]]:
    return [(op.name, follows_barrier) for op, follows_barrier in operators_in(ops)]


def _has_unseen_branch(program: Program) -> bool:
    """A kernel on a stream of the function's own waits for events, which no pass would move."""
    seen = {(op.step, node) for op in program.ops if op.name for node in op.nodes}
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
