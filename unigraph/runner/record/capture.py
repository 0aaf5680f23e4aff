"""Captures one call. If that fails, everything is as it was before the call."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend import Backend, Extent
from unigraph.backend.capture_lock import capture_lock
from unigraph.capture import Pool
from unigraph.capture.failure import is_from_device
from unigraph.capture.pool import saved_tensor_pool_of
from unigraph.capture.session import Capture
from unigraph.driver.strays import Detector
from unigraph.errors import CaptureError, UnigraphError
from unigraph.fusion.dataflow import Dataflow
from unigraph.location import raised_by_user
from unigraph.runner.autograd import second_order
from unigraph.runner.autograd.holders import Holdings
from unigraph.runner.fallback import BUSY, Code, Fallback, Refusal, refusal
from unigraph.runner.guards.callees import may_run_operator
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.guard_set import GuardSet, first_change
from unigraph.runner.guards.threads import awaits_backward
from unigraph.runner.guards.undo import hold_for_unlogged, undo
from unigraph.runner.guards.walk import Walk
from unigraph.runner.guards.watch import is_process_random
from unigraph.runner.host.tracing import Tracing
from unigraph.runner.record import failures, strays
from unigraph.runner.record.assembly import assemble
from unigraph.runner.record.captured_call import CapturedCall
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.rewriting.rewriting import Rewriting
from unigraph.runner.record.subject import Subject
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.outputs import Outputs
from unigraph.runner.trace.trace import Trace


class Captured(NamedTuple):
    executable: Executable
    guards: GuardSet
    findings: Findings
    trace: Trace
    """Empty, unless it is to be optimized."""
    tracing: Tracing
    outline: list[object]
    holdings: Holdings | None


class Recorder:
    """One attempt at a capture.

    `findings` are a warm-up's, if there was one, and `known` are the guards of an earlier call.
    `plan` is a pass's trace.
    """

    def __init__(
        self,
        subject: Subject,
        pool: Pool,
        findings: Findings | None,
        known: GuardSet,
        plan: Trace | None = None,
        is_plain: bool = False,
    ) -> None:
        self._subject, self._pool, self._is_plain = subject, pool, is_plain
        self._is_warm, self._findings = findings is not None, findings or Findings()
        self._plan = plan or Trace()
        self._start(subject.rewalk(known))

    def _start(self, walk: Walk) -> None:
        self._walk = walk
        self.guards = walk.guards
        """They grow with any code that the capture is the first to run."""
        self.has_tracers = False
        self.untraceable: Collection[int] = ()
        """The arguments to blame for a failure."""
        self._outline: list[object] = []
        self._holdings: Holdings | None = None
        self._before_exception: Executable | None = None
        self._rewriting: Rewriting | None = None
        self._has_stopped = self._has_begun = False

    def run(self) -> Captured | Fallback:
        """After a fallback, the call has yet to be made.

        The user's own exception passes through, after the work before it was launched.
        """
        outcome = self._run_among_threads()
        if self._walk.is_outgrown:
            self._start(self._subject.walk(self.guards.usage))
            outcome = self._run_among_threads()
        return outcome

    def _run_among_threads(self) -> Captured | Fallback:
        with self._walk.hold.closed_after("A capture"):
            return self._run()

    def _run(self) -> Captured | Fallback:
        restore_modes = self._subject.place.backend.semantics.mode_restorer()
        arrays = [(e, e.backend.semantics.restorer(e.array)) for e in self.guards.arrays]
        context = contextvars.copy_context()  # which takes any change to a context variable along
        try:
            return context.run(self._attempt)
        except Refusal as refused:
            failures.release_frames(refused)
            fallback = refused.fallback
            # A library may have swallowed an error, as cuDNN's search for an algorithm does.
            self._subject.place.backend.semantics.forget_errors()
            restore_modes()
            if self._has_stopped:  # perhaps between lines that switch something, and switch it back
                for restore in [restore for guard, restore in arrays if guard.change()]:
                    restore()
        except BaseException:
            if self._before_exception:
                for variable, value in context.items():
                    variable.set(value)
                self._walk.hold.close()
                self._before_exception.replay(self._subject.call)
            else:
                self._restore()
            raise
        finally:
            self._walk.finish()
        if lost := self._restore():
            raise CaptureError(
                f"A capture was discarded, and its effect cannot be undone: {lost}. "
                "Let that happen before the first capture, with a larger warmup=."
            )
        return fallback

    def outline(self) -> list[object] | Fallback:
        """Run a plain capture, discard it, and return its outline, which is empty if it fails.

        A fallback means that another thread got in its way, so that it shows nothing.
        """
        outcome = self.run()
        if isinstance(outcome, Fallback) and outcome.code is Code.LIMIT and outcome.may_pass:
            return outcome
        return self._outline

    def dataflow(self) -> Dataflow | None:
        """For a dry capture, which is discarded too."""
        self.run()
        return self._rewriting.flow if self._rewriting else None

    def _restore(self) -> Change | None:
        if not self._has_begun:
            return None
        walk = self._walk
        iterators = (each for each in walk.iterators.values() if each.position)
        # Carried gradients are back already, and the walk may have met their stand-ins.
        carried = {id(walk.gradients.get(id(each))) for each in self._subject.carried.owners()}
        mark = (each for each in walk.mark if id(each) not in carried)
        if len(sys._current_frames()) > 1 or walk.hold.has_given_way:  # a thread may have drawn
            mark = (each for each in mark if not is_process_random(each))
        return undo(walk, [*mark, *walk.caches, *iterators])

    def _attempt(self) -> Captured:
        subject, findings = self._subject, self._findings
        backend = subject.place.backend
        if findings.second_order and findings.second_order.is_seen:
            raise Refusal(second_order.FALLBACK)
        # What a forward pass saves must outlast other replays, until its backward.
        pool = saved_tensor_pool_of(self._pool) if findings.is_differentiable else self._pool
        suspects, detector = strays.suspects(self.guards, findings), None
        is_seen = self._is_warm and backend.capabilities.watches_operators
        modes = backend.semantics.modes()
        with ExitStack() as self._cleanup:
            self._cleanup.enter_context(backend.semantics.drawing_from(self.guards.generators))
            self._cleanup.enter_context(capture_lock)  # other captures take over generators too
            if self._walk.had_other_threads:
                self._hold_other_threads()
            else:  # C code may yet call Python on a thread of its own
                self._walk.hold.begin(is_logged=not self._uses_operators_state())
            self._has_begun = True
            if not self._plan.is_rewritten:  # or an earlier capture has been checked
                detecting = strays.detector_for(subject.place, suspects, is_seen)
                detector = self._cleanup.enter_context(detecting)
            try:
                capture = Capture(pool, subject.options.mode)
            except UnigraphError as error:
                raise refusal(Code.CAPTURE, str(error)) from error
            self._cleanup.callback(capture.abort)
            captured = self._record(call := self._begin(capture, detector))
        if self._walk.hold.has_given_way:  # after the function had returned
            raise call.given_up()
        if backend.semantics.modes() != modes:
            raise Refusal(failures.changed_state(Change("the framework's mode", "changed")))
        kept = captured.executable.program.kept
        for each in [each for each in self._walk.mark if each.cell.kind == "gradient"]:
            if _block_of(backend, each.value) in kept or each.change():
                self._walk.read_gradients()
                self._walk.drain()
        if subject.missing_gradients(self.guards):
            raise Refusal(failures.changed_state(Change("a gradient", "was read or set")))
        if self._walk.is_outgrown:
            raise Refusal(failures.needs_warm_up("it reaches other state"))
        self._walk.note_complete()
        return captured

    def _uses_operators_state(self) -> bool:
        """Return whether it swaps gradients or parameters, or captures a stream of all threads."""
        return self._subject.carried.has_gradients or self._disturbs_operators()

    def _disturbs_operators(self) -> bool:
        """Return whether it swaps parameters, or would swallow the operators of other threads."""
        has_own_stream = self._subject.place.backend.capabilities.thread_streams
        return self._findings.is_differentiable or not has_own_stream

    def _hold_other_threads(self) -> None:
        """Keep other threads from the places that get stand-ins, and from what no journal logs."""
        walk, carried, hold = self._walk, self._subject.carried, self._walk.hold
        # A whole step swaps only gradients, which no running operator but a backward looks up.
        matters = may_run_operator if self._disturbs_operators() else awaits_backward
        is_held = (
            hold_for_unlogged(walk)
            and (not carried.slots or hold.begin(is_logged=True))
            and (
                not self._uses_operators_state() or (hold.begin() and hold.await_operators(matters))
            )
        )
        if not is_held or (
            hold.is_in_use and (walk.change() or first_change(walk.gradients.values()))
        ):
            raise Refusal(BUSY)

    def _begin(self, capture: Capture, detector: Detector | None) -> CapturedCall:
        subject, findings = self._subject, self._findings
        optimizes = bool(subject.options.optimize) and not self._is_plain
        self._rewriting = rewriting = Rewriting(capture, self._pool, self._plan, optimizes)
        self._cleanup.callback(rewriting.close)
        call = CapturedCall(
            subject, findings, self._walk, rewriting, capture, detector, self._is_plain
        )
        self._cleanup.callback(self._close, call)
        call.keep_state()
        call.prepare(self._cleanup, self._is_warm)
        return call

    def _close(self, call: CapturedCall) -> None:
        self.has_tracers, self.untraceable = call.host.tracing.has_tracers, call.host.untraceable
        self._has_stopped = call.has_stopped
        call.close()

    def _record(self, call: CapturedCall) -> Captured:
        subject, capture, findings, guards = (
            self._subject,
            call.capture,
            self._findings,
            self.guards,
        )
        rewriting, observer, given, watch = call.rewriting, call.observer, call.given, call.watch
        arrays = len(guards.arrays)
        with rewriting.around_call():
            result = call.run(partial(self._settle, call))
        if fallback := call.stray() or subject.objection(guards):
            raise Refusal(fallback)
        if error := capture.diagnose(None):
            raise call.failed(error, error) from error
        if guards.if_used and observer.is_blind:
            raise Refusal(guards.if_used)
        rewriting.after_call(observer)
        if raced := given.lent.set_by_others:
            reason = f"another thread has set {raced[0].path} during its capture"
            raise Refusal(Fallback(Code.LIMIT, reason, may_pass=True))
        if (
            change := watch.moved()
            or first_change(self._walk.caches)
            or given.change(findings.may_edit)
        ):
            raise Refusal(failures.changed_state(change))
        if findings.is_differentiable and len(guards.arrays) > arrays:
            raise Refusal(failures.needs_warm_up("it uses other arrays"))
        is_suspect = guards.foreign or observer.uses_extensions
        if is_suspect and not (call.suspects or call.detector or capture.device.is_host):
            raise Refusal(failures.needs_warm_up("it calls another library"))
        carried = (result, given.left, given.edits) if subject.carried or given.edits else result
        if observer.outline:
            self._outline = observer.outline.ending_in(carried, capture.backend, guards.ids)
        fusion = self._plan.fusion
        if self._is_plain or (fusion.fused_feeds and not fusion.kernels):
            raise refusal(Code.CAPTURE, "only its outline was wanted")
        if capture.backend.semantics.has_loose_size([*guards.ids.values(), *given.leaves()]):
            reason = "it has a ragged size apart from its array, and no copy's would equal that"
            raise refusal(Code.STATE, reason, "Keep or pass the array's offsets instead")
        outputs = Outputs(carried, capture, given, guards)
        if findings.is_differentiable:
            older = {*guards.ids, *map(id, given.arguments.parts)}
            effects, containers = (given.left, given.edits), given.arguments.containers
            self._holdings = Holdings(capture.backend, result, effects, older, containers)
        backward = given.backward(outputs, observer.spent)
        if bool(backward) != findings.is_differentiable:
            raise Refusal(failures.needs_warm_up("its results need other gradients"))
        executable = assemble(call, self._pool, outputs)
        executable.backward = backward
        trace, tracing = rewriting.finish(observer, executable), call.host.tracing
        return Captured(executable, guards, findings, trace, tracing, self._outline, self._holdings)

    def _settle(self, call: CapturedCall, raised: BaseException) -> None:
        """Keep the work before the user's own exception, or raise to have the call made again."""
        is_interrupt = not isinstance(raised, Exception)
        if fallback := call.stray():
            if is_interrupt:
                return
            raise Refusal(fallback) from raised
        error = call.capture.blame(raised) or call.capture.diagnose(None)
        is_own = is_interrupt or (
            not self._plan.is_rewritten and raised_by_user(raised) and not is_from_device(raised)
        )
        needs_host = call.host.progress or self._subject.call.traced or self._is_plain
        is_plain = not (needs_host or self._subject.carried or call.has_gradients())
        is_plain &= not self._subject.options.buckets  # only padding may have led to the error
        if not error and is_own and is_plain and not call.keeps_pool_arrays():
            with suppress(Refusal):
                executable = assemble(call, self._pool, None)
                if not executable.entangled(self._subject.call):
                    self._before_exception = executable
                    return
        if not is_interrupt:
            raise call.failed(raised, error) from raised


def _block_of(backend: Backend, value: Any) -> Extent | None:
    """Return the memory of one of the backend's arrays, or None for any other value."""
    try:
        return backend.storage(value).extent if backend.owns(value) else None
    except (TypeError, RuntimeError):  # a sparse array has no block, so no graph can use it
        return None
