"""Captures one call into a plan. If that fails, everything is as it was before the call."""

from __future__ import annotations

import re
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend.memory import Ranges
from unigraph.backend.turn import turn
from unigraph.capture import Pool
from unigraph.capture.breaks import name_of
from unigraph.capture.failure import parts_of
from unigraph.capture.outcome import Value
from unigraph.capture.pool import annex_of, resources_of
from unigraph.capture.program import Program
from unigraph.capture.session import Capture
from unigraph.errors import CaptureError, UnigraphError
from unigraph.location import raised_by_user, raising_line
from unigraph.runner import gradients
from unigraph.runner.breaks import CheckedBreak, eager_call
from unigraph.runner.call import Call
from unigraph.runner.lanes import LANES, Lanes
from unigraph.runner.lesson import Lesson
from unigraph.runner.nesting import watched
from unigraph.runner.observer import CallObserver
from unigraph.runner.options import Options
from unigraph.runner.plan import Plan
from unigraph.runner.records import Change
from unigraph.runner.report import Blocker
from unigraph.runner.results import Results
from unigraph.runner.stand_ins import StandIns
from unigraph.runner.state import Snapshot

# Another thread's sync, or memory that is short only for now.
_PASSING = re.compile(
    r"previous error during capture|INVALIDATED|its error caught|out of memory", re.I
)
_STALE_HISTORY = re.compile(r"legacy stream|stale", re.I)


class StateMoved(Exception):
    """The call changed Python state, which a replay would not."""

    def __init__(self, change: Change) -> None:
        self.change = change


class Subject(NamedTuple):
    """A call to capture, and what is known of it."""

    function: Callable[..., Any]
    call: Call
    state: Snapshot
    options: Options
    lesson: Lesson | None
    slots: gradients.Slots
    walk_again: Callable[[], Snapshot]


def record(subject: Subject, pool: Pool, barriers: frozenset[int] | None = None) -> Plan:
    """Raises `Blocker` or `StateMoved` if the call has yet to be made, eagerly.

    The user's own exception passes through, after the work before it was launched.
    Given a plain capture's `barriers`, it captures parallel branches.
    """
    state, recorder = subject.state, _Recorder(subject, pool, barriers)
    before = state.mark()
    try:
        with turn, state.scrambled() as seeds:  # other captures take over the generators as well
            plan = recorder.attempt()
            if change := next(filter(None, (each.change() for each in seeds)), None):
                raise Blocker(str(change), "Seed the generator outside the function")
        backend, kept = plan.program.backend, plan.program.kept
        if not state.guard_gradients(
            before, lambda each: backend.owns(each) and backend.storage(each).extent in kept
        ) and subject.slots.lacks(state.gradient_owners):
            raise StateMoved(Change("a gradient", "was read or set"))
    except (Blocker, StateMoved) as failure:
        _release_frames(failure)
        if lost := state.restore(before):
            raise CaptureError(
                f"A capture was discarded, and its effect cannot be undone: {lost}. "
                "Let that happen before the first capture, with a larger warmup=."
            ) from None
        raise
    except BaseException:
        if recorder.before_exception:
            recorder.before_exception.replay(subject.call)
        else:
            state.restore(before)
        raise
    return plan


def _release_frames(error: BaseException) -> None:
    """Now, and not at the next collection: a suspended generator may hold a framework's hooks."""
    cause, seen = error.__cause__, set()
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__


def _needs_warm_up(cause: str) -> Blocker:
    blocker = Blocker(f"{cause} in the capture, and not in the warm-up", "Make its calls alike")
    blocker.may_pass = True
    return blocker


def _stop_at_gradients(observer: CallObserver, capture: Capture) -> None:
    """Before the operator runs: the history that it might give to state could not be undone."""
    observer.blocker = observer.blocker or _needs_warm_up("it needs gradients")
    raise capture.fail("it needs gradients, and has had no warm-up")


class _Recorder:
    def __init__(self, subject: Subject, pool: Pool, barriers: frozenset[int] | None) -> None:
        self._subject, self._pool, self._barriers = subject, pool, barriers
        self._lesson = subject.lesson or Lesson()
        self._breaks: list[CheckedBreak] = []
        self.before_exception: Plan | None = None

    def attempt(self) -> Plan:
        # What a forward pass saves must outlast other replays, until its backward.
        pool = annex_of(self._pool) if self._lesson.is_differentiable else self._pool
        self._mark = self._subject.state.mark()
        try:
            self._capture = Capture(pool, self._subject.options.mode)
        except UnigraphError as error:
            raise Blocker(str(error)) from error
        try:
            with ExitStack() as self._cleanup:
                return self._record()
        finally:
            self._capture.abort()

    def _record(self) -> Plan:
        capture, (function, call, state, options, _, slots, _) = self._capture, self._subject
        semantics = capture.backend.semantics
        for array in state.arrays:
            capture.program.keep(*array.storage)
        for operand in call.in_place.values():
            capture.program.keep(*operand.storage)
        lanes = None
        if self._barriers is not None:
            lanes = Lanes(capture, resources_of(self._pool).branch_streams(LANES), self._barriers)
        self._observer = observer = CallObserver(capture, lanes)
        if not self._subject.lesson:
            observer.on_gradients = partial(_stop_at_gradients, weakref.proxy(observer), capture)
        try:
            self._given = given = StandIns(
                capture, call, state, slots, self._lesson.is_differentiable
            )
        except Exception as raised:
            raise self._failed(raised, None) from raised
        self._cleanup.callback(given.loan.close)
        capture.ledger.allocations.clear()
        try:
            with given.in_place(), watched(semantics, observer, options.split_ops, self._on_break):
                result = given.arguments.call(function)
        except BaseException as raised:
            self._settle(raised)
            raise
        if error := capture.diagnose(None):
            raise self._failed(error, error) from error
        if lanes:
            lanes.join()
        if change := state.change_since(self._mark) or given.change():
            raise StateMoved(change)
        results = Results((result, given.gradients) if slots else result, capture, given, state)
        backward = given.backward(results, observer.spent)
        if bool(backward) != self._lesson.is_differentiable:
            raise _needs_warm_up("its results need other gradients")
        plan = self._plan(results)
        plan.backward = backward
        return plan

    def _on_break(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        capture, state, name = self._capture, self._subject.state, name_of(function)
        foreseen = self._lesson.breaks[len(self._breaks) :]
        if not foreseen or foreseen[0].name != name:
            self._observer.blocker = self._observer.blocker or _needs_warm_up(f"it calls {name}")
            raise capture.fail(f"{name} was not called in the warm-up")
        call = eager_call(capture, state, self._subject.slots, function, args, kwargs)
        with capture.between_segments(name, runs=False):
            step = CheckedBreak(capture, call, state)
        capture.program.steps.append(step)
        self._breaks.append(step)
        return step.expect(capture, foreseen[0].outcome, call)

    def _settle(self, raised: BaseException) -> None:
        """Keep the work before the user's own exception, or raise to have the call made again."""
        error = self._capture.blame(raised) or self._capture.diagnose(None)
        is_interrupt = not isinstance(raised, Exception)
        is_own = is_interrupt or (
            self._barriers is None and raised_by_user(raised) and "CUDA" not in str(raised)
        )
        is_plain = not (self._breaks or self._subject.slots)
        if not error and is_own and is_plain and not self._keeps_pool_arrays():
            with suppress(Blocker):
                plan = self._plan(None)
                if not plan.entangled(self._subject.call):
                    self.before_exception = plan
                    return
        if not is_interrupt:
            raise self._failed(raised, error) from raised

    def _keeps_pool_arrays(self) -> bool:
        """Whether the call left arrays in its state or arguments, which replays may overwrite."""
        state = self._subject.state
        if self._given.change() or self._observer.tracks_gradients:
            return True
        if not state.change():
            return False
        before = {each.storage.extent for each in state.arrays}
        return any(each.storage.extent not in before for each in self._subject.walk_again().arrays)

    def _failed(self, raised: BaseException, error: CaptureError | None) -> Blocker:
        if self._observer.blocker:
            return self._observer.blocker
        if self._observer.tracks_gradients and _STALE_HISTORY.search(str(raised)):
            blocker = Blocker(
                "a history from outside the function ties its backward to the default stream",
                "Drop or detach tensors computed from the parameters, such as a loss or a clone",
                raising_line(raised),
            )
            blocker.may_pass = True
        elif self._subject.call.differentiable and "leaf Variable" in str(raised):
            cause = "it writes in place to an argument that needs gradients"
            blocker = Blocker(cause, "Write to a new array", raising_line(raised))
        elif error:
            blocker = Blocker(*parts_of(error))
            blocker.may_pass = bool(_PASSING.search(str(error)))
        else:
            blocker = Blocker(
                f"capturing it raised {type(raised).__name__}: {str(raised).partition(chr(10))[0]}",
                "Move that line out of the function",
                raising_line(raised),
            )
            blocker.may_pass = True
        return blocker

    def _plan(self, results: Results | None) -> Plan:
        capture, observer, subject = self._capture, self._observer, self._subject
        barriers = observer.barriers()
        if self._barriers not in (None, barriers):
            raise Blocker("its operators were not the same in two captures")
        try:
            program = capture.end()
        except CaptureError as error:
            raise self._failed(error, error) from error
        _require_self_contained(program)
        nodes = sum(len(segment.graph) for segment in program.segments)
        seen_nodes = sum(len(work.nodes) for work in program.trace)
        is_opaque = seen_nodes != nodes or capture.uses_raw_pointers or observer.is_blind
        writes = Ranges(extent for access in program.accesses for extent in access.writes)
        uses = Ranges(extent for each in program.accesses for extent in (*each.reads, *each.writes))
        self._check_breaks(program, is_opaque)
        kept, reaches_all = list(program.kept), is_opaque or program.has_breaks
        outside = Ranges(each for each in kept if reaches_all or uses.overlaps(each))
        # Lanes tell blocks apart by their extents, which fails if two blocks overlap.
        has_plain_blocks = len(Ranges(kept).extents) == sum(stop > start for start, stop in kept)
        is_one_graph = not (program.has_breaks or self._lesson.is_differentiable)
        is_for_training = subject.slots or self._lesson.is_differentiable
        versioned, versioned_state = self._given.versioned()
        return Plan(
            program,
            self._pool,
            self._given.inputs(None if is_opaque else (uses, writes)),
            results,
            borrows=subject.options.outputs == "borrowed" and not is_for_training,
            slots=subject.slots,
            versioned=versioned,
            versioned_state=versioned_state,
            outside=outside,
            written=outside if reaches_all else Ranges(filter(outside.overlaps, writes.extents)),
            allocations=capture.ledger.allocations
            if program.has_breaks and not is_opaque
            else None,
            uses_raw_pointers=capture.uses_raw_pointers,
            uses_libraries=reaches_all or observer.uses_libraries,
            uses_collectives=observer.uses_collectives,
            barriers=barriers if has_plain_blocks and is_one_graph else None,
        )

    def _check_breaks(self, program: Program, is_opaque: bool) -> None:
        if not self._breaks:
            return
        given = {key for step in self._breaks for key in step.containers}
        shared = self._subject.state.within_eager_reach(given)
        for step, (name, outcome, held) in zip(self._breaks, self._lesson.breaks, strict=False):
            step.shared = shared
            writes = Ranges(e for each in program.accesses[step.accesses :] for e in each.writes)
            if any(is_opaque or writes.overlaps(step.buffers[at].extent) for at in held):
                raise Blocker(
                    f"the eager function {name} returns an array that it keeps, and later work "
                    "may write to that",
                    "Return a copy",
                    step.where,
                )
            values = [source.value for source in outcome.sources if isinstance(source, Value)]
            if is_opaque and any(isinstance(value, int | float) for value in values):
                raise Blocker(
                    f"the eager function {name} returns a number, and among kernels that cannot "
                    "be seen into, a replay could not recover if that changed",
                    "Return it in a device array",
                    step.where,
                )


def _require_self_contained(program: Program) -> None:
    for segment in program.segments:
        if segment.caveat:
            raise Blocker(segment.caveat)
        for node in segment.graph.topology().nodes:
            if node.kind == "host" or (node.kind == "memcpy" and "host" in node.name):
                raise Blocker(
                    "it copies to or from the host, or calls back into it",
                    "Move the transfer out of the function",
                )
