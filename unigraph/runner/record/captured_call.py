"""Runs the user's Python inside a capture, among the watchers that record it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from types import FrameType
from typing import Any

from unigraph.backend.memory import Ranges
from unigraph.capture.failure import involves_default_stream
from unigraph.capture.session import Capture
from unigraph.driver.strays import Detector, Stray
from unigraph.errors import CaptureError
from unigraph.location import raising_instruction, users_frame
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards.effects import Effect
from unigraph.runner.guards.ground import Following
from unigraph.runner.guards.guard_set import first_change
from unigraph.runner.guards.journal import Journal
from unigraph.runner.guards.monitor import Stop
from unigraph.runner.guards.origin import is_installed
from unigraph.runner.guards.substitution import in_users_globals
from unigraph.runner.guards.threads import stack_of
from unigraph.runner.guards.undo import hold_for_unlogged
from unigraph.runner.guards.walk import Walk
from unigraph.runner.guards.watch import Watch
from unigraph.runner.hooks.hooks import Place
from unigraph.runner.nesting import watched
from unigraph.runner.record import failures, strays, uploads
from unigraph.runner.record.bodies import BodyChecks
from unigraph.runner.record.cache_hits import repeating_hits
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.host import HostCapture
from unigraph.runner.record.host_calls import HostCallRecorder
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.outline import Outline
from unigraph.runner.record.rewriting.rewriting import Rewriting
from unigraph.runner.record.static_inputs import StaticInputs
from unigraph.runner.record.subject import Subject, survey
from unigraph.values import is_number


class CapturedCall:
    """One run of the function on static inputs, with all that records it."""

    given: StaticInputs
    breaks: HostCallRecorder
    watch: Watch
    _footing: Following

    def __init__(
        self,
        subject: Subject,
        findings: Findings,
        walk: Walk,
        rewriting: Rewriting,
        capture: Capture,
        detector: Detector | None,
        is_plain: bool,
    ) -> None:
        self.subject, self.findings, self.guards = subject, findings, walk.guards
        self.capture, self.rewriting, self.detector = capture, rewriting, detector
        self.suspects = strays.suspects(walk.guards, findings)
        self.has_stopped = False
        """Whether the function was stopped, before an effect or an unknown instruction."""
        self._walk, self._is_plain, self._began_alone = walk, is_plain, not walk.had_other_threads
        self._has_compiled = self.guards.usage.assumes_all
        needs_casts = self.guards.usage.needs_casts
        self.observer = observer = CallObserver(capture, rewriting.branches, detector, needs_casts)
        observer.fusion = rewriting.fuser
        observer.is_blind = bool(self.guards.vacant)  # no operator allocates their memory
        self.host = HostCapture(capture, observer, findings, is_plain)

    def prepare(self, cleanup: ExitStack, is_warm: bool) -> None:
        """Make the static inputs and the watchers. A call `is_warm` if it has had a warm-up."""
        subject, capture, findings = self.subject, self.capture, self.findings
        observer, host = self.observer, self.host
        if not is_warm:
            observer.on_gradients = partial(_stop_at_gradients, weakref.proxy(observer), capture)
        try:
            self.given = given = StaticInputs(
                capture, subject.call, self._walk, subject.carried, findings.is_differentiable, host
            )
        except Refusal:
            raise
        except Exception as raised:
            raise self.failed(raised, None) from raised
        cleanup.callback(given.grad_buffers.close)
        self.breaks = HostCallRecorder(
            capture, observer, host, findings, self.guards, subject.carried, given
        )
        if subject.call.traced or subject.carried.slots or host.traces_reads or findings.host_calls:
            kept = capture.program.kept
            # Results of unwatched operators may get kept too, and lie elsewhere in each capture.
            is_watched = capture.backend.capabilities.watches_operators
            observer.outline = Outline(kept if is_watched else frozenset(kept))
            observer.outline.add_blocks(capture.memory_tracker.allocations)
        capture.memory_tracker.allocations.clear()
        semantics, has_compiled = capture.backend.semantics, self._has_compiled
        self._footing = Following(subject.ground, semantics, id(subject), is_warm, has_compiled)
        if self._walk.had_other_threads:
            is_bound = is_warm and not has_compiled
            self._walk.journal = Journal(self.guards, capture, self._walk.hold, is_bound)
        self.watch = watch = Watch(self._walk, self._footing)
        host.unmonitored = watch.monitor.paused
        self.breaks.intercept(subject.ground.hooks, watch, self._footing)
        if not self._is_plain:
            host.tracing.before_specializing = self._hook_value
        watch.on_upload = partial(uploads.in_capture, capture, observer)
        if is_warm:  # a warm-up, if only of another size, has seen the code inside operators
            observer.unmonitored = watch.monitor.paused

    def run(self, on_error: Callable[[BaseException], None]) -> Any:
        """Call the function. `on_error` gets its exception, and may raise another."""
        subject, capture, detector, watch = self.subject, self.capture, self.detector, self.watch
        semantics, state = capture.backend.semantics, Ranges(capture.program.kept).extents
        hold = self._walk.hold
        host, returned = self.host, [each.example for each in self.findings.host_calls]
        has_arrays = bool(subject.call.host_arrays()) or any(map(semantics.is_host_array, returned))
        has_values = has_arrays or any(map(is_number, returned))
        follows_values = host.traces_reads or (has_values and self.findings.host.may_be_traced)
        swaps = semantics.stand_ins(host) if has_arrays and not self._is_plain else {}
        try:
            with (
                in_users_globals(self.guards, swaps) if swaps else nullcontext(),
                repeating_hits(self._walk, capture, host.tracing),
                self.given.in_place() as arguments,
                detector.armed(capture.stream.handle, state) if detector else nullcontext(),
                watched(
                    semantics,
                    self.observer,
                    subject.options.split_ops,
                    self.breaks,
                    self.breaks.interceptor,
                ),
                semantics.watch_host_values(host) if follows_values else nullcontext(),
                watch.monitor,
            ):
                capture.flow.state_check = BodyChecks(
                    capture, self.observer, watch, self.given.lent
                )
                hold.take_back = self._take_back
                try:
                    result = arguments.call(subject.function)
                except BaseException:
                    hold.take_back = None  # the writes before the user's own exception may stay
                    raise
        except Refusal:
            raise
        except BaseException as raised:
            host.tracing.stop()
            if isinstance(raised, Exception | Stop) and hold.has_given_way:
                raise self.given_up() from raised
            if isinstance(raised, Exception | Stop) and self._footing.cause:
                raise self._stopped() from raised
            on_error(raised)
            raise
        finally:
            capture.flow.state_check = None
            host.tracing.stop()
            watch.close()
        if hold.has_given_way or self._footing.cause:
            del result
            raise self.given_up() if hold.has_given_way else self._stopped()
        return result

    def _take_back(self) -> bool:
        """Put the real state back, while the function stands still. Return whether it could."""
        walk, hold = self._walk, self._walk.hold
        if self._began_alone:  # so nothing tells its later writes from the thread's
            if not (hold_for_unlogged(walk) and hold.is_logged and hold.trap_holder(self._log_all)):
                return False
        elif not walk.journal or walk.journal.is_writing:
            return False
        self.given.lent.close()
        if walk.journal:
            walk.journal.undo()
        elif walk.guards.restore(()):
            hold.was_broken = True
        return True

    def _log_all(self) -> None:
        """Start a journal, as the function goes on after another thread has run."""
        walk, (*_, outermost) = self._walk, stack_of(sys._getframe())
        if not walk.journal:
            walk.had_other_threads = True
            walk.journal = Journal(self.guards, self.capture, walk.hold, is_bound=False)
            walk.journal.reach.add_slots(self.subject.carried.slots)
        walk.journal.log_all(outermost)

    def given_up(self) -> Refusal:
        self.has_stopped = bool(self._footing.cause)
        reason = "its capture waited for another thread, while it had changed the state"
        return refusal(Code.STATE, reason, "Make its first calls before that thread starts")

    def _hook_value(self) -> None:
        """Give the capture up if the user's code asks for a value that hooks could follow."""
        hooks, frame = self.subject.ground.hooks, users_frame()
        generation = hooks.generation
        if frame and not self.rewriting.is_planned and _may_hook(frame):
            with self.watch.monitor.paused():
                hooks.hook_value(Place.of(frame), self.guards.reached_functions())
        if hooks.generation != generation:
            cause = "it formats or looks up a changing value"
            self.observer.fallback = self.observer.fallback or failures.needs_warm_up(cause)
            raise self.capture.fail(cause)

    def _stopped(self) -> Refusal:
        """Explain a stop, unless it came of handling a failure, which is then to blame."""
        cause, handled, self._footing.handled = self._footing.cause, self._footing.handled, None
        assert cause
        self.has_stopped = True
        if fallback := self.stray() or self.observer.fallback:
            return Refusal(fallback)
        if handled or not isinstance(cause, Effect):
            error = (self.capture.blame(handled) if handled else None) or self.capture.diagnose(
                None
            )
            if error:
                return self.failed(handled or error, error)
        if isinstance(cause, Effect):
            hooks = self.subject.ground.hooks
            hooks.note_effects(filter(None, [cause.site]))
            hooks.hook_effects(self.guards.reached_functions())
            failures.with_cause(cause, hooks)
        elif miss := first_change(self._walk.caches):
            return Refusal(failures.changed_state(miss))
        return Refusal(failures.stopped(cause))

    def close(self) -> None:
        self._walk.hold.take_back = None
        self.host.close()
        self.observer.unmonitored = nullcontext

    def keep_state(self) -> None:
        storages = [each.storage for each in self.guards.arrays]
        for storage in (
            *storages,
            *(each.storage for each in self.subject.call.in_place.values()),
        ):
            self.capture.program.keep(*storage)

    def stray(self) -> Fallback | None:
        if not (self.detector and (stray := self.detector.found())):
            return None
        self.capture.abort()
        self.capture.backend.semantics.forget_errors()
        return strays.stray_fallback(stray, self.suspects)

    def keeps_pool_arrays(self) -> bool:
        """Whether the call left arrays in its state or arguments, which replays may overwrite."""
        if self.given.change(may_edit=False):
            return True
        if not self.guards.change():
            return False
        with self.capture.backend.semantics.unwatched():
            arrays = survey(self.subject.roots, self.subject.place).arrays
            arrays += self.subject.walk(self.guards.usage).finish().arrays
        return any(
            self.capture.memory_tracker.allocated(each.storage.extent.start) for each in arrays
        )

    def has_gradients(self) -> bool:
        is_given = self.subject.call.differentiable or self.findings.is_differentiable
        return bool(is_given or self.observer.tracks_gradients)

    def failed(self, raised: BaseException, error: CaptureError | None) -> Refusal:
        semantics, fallback = self.capture.backend.semantics, self.observer.fallback
        if self.observer.is_blind:
            fallback = fallback or self.guards.if_used
        if semantics.wants_call(raised) and (at := raising_instruction(raised)):
            self.subject.ground.hooks.hook_call(Place.at(*at), self.guards.reached_functions())
        is_known = semantics.classify(raised, self.has_gradients())
        if self.suspects and not is_known and involves_default_stream(raised):
            stray = Stray("work", "the default stream")
            fallback = fallback or strays.stray_fallback(stray, self.suspects)
        libraries = [each.semantics for each in self.capture.libraries]
        return Refusal(fallback or failures.failed(libraries, raised, error, self.has_gradients()))


def _stop_at_gradients(observer: CallObserver, capture: Capture) -> None:
    """Before the operator runs: the history that it might give to state could not be undone."""
    observer.fallback = observer.fallback or failures.needs_warm_up("it needs gradients")
    raise capture.fail("it needs gradients, and has had no warm-up")


def _may_hook(frame: FrameType) -> bool:
    """Return whether a frame's uses of changing values are worth a hook, which costs a warm-up.

    Installed packages mostly take sizes and indices, which a graph has to fix anyway. `float(x)`
    is the exception, as the usual form of a host read.
    """
    return not is_installed(frame.f_globals) or "float" in frame.f_code.co_names
