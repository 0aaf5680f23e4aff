"""Decides what a call does: replay, warm up, capture, run inline, or fall back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from unigraph import config
from unigraph.backend import GpuDevice, pressure
from unigraph.capture import Pool
from unigraph.capture.session import current_capture
from unigraph.driver.api import DriverError
from unigraph.interrupts import shield
from unigraph.runner.autograd import second_order
from unigraph.runner.autograd.backward import Child
from unigraph.runner.autograd.lending import lending
from unigraph.runner.builder import Builder
from unigraph.runner.cache.admission import Admission, case_of
from unigraph.runner.cache.bypass import Bypass
from unigraph.runner.cache.entry import (
    AwaitingBackward,
    CacheEntry,
    CacheLine,
    Eager,
    Ready,
    Warming,
)
from unigraph.runner.cache.install import install, install_guards
from unigraph.runner.cache.judge import Judge, is_doubtful
from unigraph.runner.cache.siblings import Sibling
from unigraph.runner.cache.timings import Timings
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards.ground import Ground
from unigraph.runner.guards.guard_set import Usage
from unigraph.runner.guards.monitor import can_monitor
from unigraph.runner.guards.recognition import with_arrays_in_place
from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import GuardFailure
from unigraph.runner.nesting import inline, nesting, splitting_for_outer
from unigraph.runner.options import Options, Parameters
from unigraph.runner.passes.verify import mismatch_error, mismatch_fallback, verify
from unigraph.runner.policy import Attempt, Policy, thresholds
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.resume import resume
from unigraph.runner.record.subject import Subject, arrays_in_reach, roots_of, survey
from unigraph.runner.record.warmup import warm_up
from unigraph.runner.replay import native
from unigraph.runner.replay.breaks import ReplayDiverged
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.privacy import sharing_fallback
from unigraph.runner.request import Request
from unigraph.runner.signature import placement
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.signature.keys import Keying
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.builder import PASSED
from unigraph.runner.sizes.maker import BodyMaker
from unigraph.runner.sizes.router import Router
from unigraph.runner.state import gradients
from unigraph.runner.state.carrying import Carrying
from unigraph.runner.stats import Report
from unigraph.runner.stops import find_stopped, note_stop

_UNTIMED = nullcontext()
_INLINE = "it is called inside a capture, a graphed function or a transform, and so runs inline"

_OUTDATED = Fallback(Code.LIMIT, "another thread has found more state to carry", may_pass=True)


class _Again(NamedTuple):
    """A call has not been made, and is to be looked up again, unless its entry is known."""

    entry: CacheEntry | None


class Dispatcher:
    """Takes a call that the fast path has not served.

    1. `dispatch` finds the call's device, and runs it eagerly if no graph could serve it.
    2. `_run` finds the entry whose key, guards and path match, and does what its state says.
    3. `_without_graph` asks the policy about a call that has none, and warms it up or captures it.

    It leaves what a warm-up or a capture leads to with `Builder`, and the way in with `Runner`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        on_mismatch: Callable[[Any, Any], object] = lambda *_: None,
        seed: Usage | None = None,
        slots: Sequence[Slot] = (),
        forward: Policy | None = None,
    ) -> None:
        """A backward starts from the code that its forward pass ran, and the slots it rebinds."""
        self._forward = forward
        self.function, self.options = function, options
        self.parameters = Parameters(function, options)
        name = getattr(function, "__name__", None) or type(function).__name__
        self._extension, _ = native.load()
        self.fast_path = self._extension.FastPath() if self._extension else native.NoFastPath()
        self.report = Report(name, options.fallback, self.fast_path)
        self._on_mismatch = on_mismatch
        self._seed, self._slots = seed or Usage(), slots
        self._disabled = config.switch("UNIGRAPH_DISABLE", default=False)
        self._fast_path_lock, self._slots_lock = threading.RLock(), threading.RLock()
        self.clear()

    def clear(self) -> None:
        with self._fast_path_lock:
            self._carrying, self._judge = Carrying(), Judge(self.options.fallback != "raise")
            is_raising = self.options.fallback == "raise"
            self.policy = Policy(partial(getattr, self.fast_path, "replays"), parent=self._forward)
            self.policy.ignores_budget |= is_raising
            self._admission = Admission(self.policy, self.report, is_raising)
            # `verify` and a bucket's check run a call twice, which would double a host call.
            self.ground = Ground(makes_host_calls=not (self.options.verify or self.options.buckets))
            self._timings = Timings(self.policy)
            finder = partial(arrays_in_reach, self.report.name, self.function, self.options)
            self.keying = Keying(self.options, self.parameters, finder)
            self.flatten = self.keying.flatten
            make_body = None if self._disabled else self._body_maker()
            self.router = Router(
                self.function, self.options, self.parameters, self.report, make_body
            )
            self._start_over(gradients.Carried((), self._slots))

    def _start_over(self, carried: gradients.Carried) -> None:
        make_child = self._child_maker(carried.slots)
        self.builder = Builder(self.options, self.report, carried, self.keying.varying, make_child)
        self.report.parallel_bytes = 0
        self.frozen, self._bypass = False, Bypass()
        self.fast_path.launchers.clear()

    def _child_maker(self, slots: list[Slot]) -> Callable[[Pool, Usage, Any], Child]:
        """For what runs the backward of a forward pass."""
        raise NotImplementedError

    def _body_maker(self) -> BodyMaker | None:
        """Return what graphs a listing's steady lines; or None, if calls are not to be listed."""
        raise NotImplementedError

    def _widen(self) -> bool:
        """Carry more with each call. Every key changes, so the graphs go."""
        with self._fast_path_lock:
            carried = (
                None
                if self.frozen
                else self._carrying.wider(self.builder.carried, self.builder.missing)
            )
            if carried is not None:
                self._start_over(carried)
            return carried is not None

    def dispatch(self, request: Request, builder: Builder) -> Any:
        place = fallback = None
        try:
            if self._disabled:
                self.report.count("UNIGRAPH_DISABLE is set")
            elif nesting.depth or current_capture():
                self.report.count(_INLINE)
            else:
                call, place = self.keying.placed(request.arguments)
                request.may_bypass &= place.backend.capabilities.thread_streams
                with placement.own_stream(place):
                    if not placement.must_inline(place):
                        placement.require_chosen(place, self.options.backend)
                        return self._run(request, builder, call, place)
                self.report.count(_INLINE)
        except Refusal as refused:
            fallback = refused.fallback
        with placement.own_stream(place):
            return self.run_eagerly(request, fallback)

    def _run(self, request: Request, builder: Builder, call: Call, place: Placement) -> Any:
        modes, device = place.backend.semantics.modes(), place.backend.device(place.device)
        awaiting, entry, has_moved = 0, None, False
        kinds: tuple[Hashable, ...] = ()
        while True:
            key = call.key(modes, device, awaiting)
            key = key._replace(kinds=kinds) if kinds else key
            entry = entry or self._find(request, builder, key)
            if entry and (told := with_arrays_in_place(call, entry.guards)):
                call, entry = told, None
                continue
            if entry and (own := entry.state_among(call.arguments)):
                call, entry = self._rekeyed(request, call.arguments.closing(own)), None
                continue
            match entry.state if entry else None:
                case Eager(fallback):
                    self.keying.structures.close_unless_used(call)
                    return self.run_eagerly(request, fallback, is_final=True)
                case AwaitingBackward():
                    builder.require_room_to_await(key)
                    awaiting, entry = awaiting + 1, None
                case Ready(executable) if executable.is_second_order and request.line:
                    with builder.locked():
                        entry = builder.give_up(request.line, second_order.FALLBACK, None)
                case Ready(executable) if executable.kinds and executable.kinds != call.kinds():
                    kinds, entry = call.kinds(), None
                case Ready(executable) if entangled := executable.entangled(call):
                    call, entry = call.with_pinned(entangled), None
                case Ready(is_due=True) as ready if not (has_moved or self.frozen):
                    assert entry
                    self._move(request, builder, key, entry, ready, call, place)
                    has_moved, entry = True, None
                case Ready() as ready:
                    assert entry
                    try:
                        return self._replay(request, builder, key, entry, ready, call)
                    except GuardFailure as stop:
                        request.taken.note(stop)
                    entry = None
                case None if off_path := builder.refuses_exit(request):
                    return self._run_off_path(request, off_path)
                case None if not request.line and (again := self.keying.note_new_key(call)):
                    call = self._rekeyed(request, again)
                case _:
                    outcome = self._without_graph(request, builder, key, call, place)
                    if not isinstance(outcome, _Again):
                        return outcome
                    entry = outcome.entry

    def _without_graph(
        self, request: Request, builder: Builder, key: CallKey, call: Call, place: Placement
    ) -> Any:
        """Make a call that has no graph and return its result, or enter it and return `_Again`."""
        if self.frozen and self.router.hands_over_debt(
            request.arguments.args, request.arguments.keywords
        ):
            self.policy.owe(_case(request, key))
        if self.frozen and not self.policy.owes(_case(request, key)):
            return self._run_frozen(request)
        if (result := self._offer_to_router(request, place)) is not PASSED:
            builder.siblings.note_run(key)
            return result
        if builder.relief.is_waiting():
            return self._run_short_of_memory(request, place)
        # With `buckets=`, or a `warmup=` of the user's, every size has its own watched warm-up.
        may_share = self.options.warmup == 1 and not (self.options.buckets or request.line)
        if may_share and (sibling := builder.siblings.find(key, call)):
            return self._new_size(request, builder, key, call, place, sibling)
        subject = self._subject(builder, call, place)
        with shield, builder.locked():
            is_due = builder.missing.slots and self._carrying.may_widen and not self.frozen
            if is_due or builder is not self.builder:
                raise Refusal(_OUTDATED)
            entry, wait = self._try_for_graph(request, builder, key, subject)
            if not wait and (not entry or isinstance(entry.settled, Warming)):
                return self._warm_up(request, builder, key, entry, subject)
        if wait and not request.taken.side_exit:
            raise Refusal(wait)
        return self._run_off_path(request, wait) if wait else _Again(entry)

    def _offer_to_router(self, request: Request, place: Placement) -> Any:
        """Have the router make the call, if its sizes keep changing. Otherwise give `PASSED`."""
        was_offered, request.was_offered = request.was_offered, True
        args, kwargs = request.arguments.args, request.arguments.keywords
        if (
            was_offered
            or request.taken.side_exit
            or not self.router.takes_over(args, kwargs, place)
        ):
            return PASSED
        return self.router.call(args, kwargs, self._call_plainly)

    def _call_plainly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.report.count(reason)
        return self._timed(self.function, args, kwargs)

    def _new_size(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        call: Call,
        place: Placement,
        sibling: Sibling,
    ) -> Any:
        """Make a size's first call with no watcher. At its next, enter it as warm."""
        with shield, builder.locked():
            has_run = builder.siblings.has_run(key)
            wait = self._wait_as_new(key, call, is_warm=has_run, is_free=not has_run)
            if has_run and not wait:
                builder.share_warm_up(key, call, sibling)
                return _Again(None)
        request.is_first = not has_run
        device = place.backend.device(place.device)
        with nullcontext() if wait else inline(), builder.relief.own_call():
            if not wait and isinstance(device, GpuDevice) and device.is_half_full():
                result = self._run_short_of_memory(request, place)
            else:
                result = self.run_eagerly(request, wait)
        builder.siblings.note_run(key)
        return result

    def _run_frozen(self, request: Request) -> Any:
        remedy = "Make such a call before freeze()"
        if not (side_exit := request.taken.side_exit):
            raise refusal(Code.LIMIT, "it is frozen, and has no graph for this call", remedy)
        reason = "it is frozen, and has no graph for the path that this call takes"
        return self._run_off_path(request, Fallback(Code.LIMIT, reason, remedy, side_exit.where))

    def _run_short_of_memory(self, request: Request, place: Placement) -> Any:
        """Run eagerly. If others have graphs to drop, a watcher retries an operator that fails."""
        is_watched = pressure.can_give_way(place.device)
        with place.backend.semantics.watch(CallObserver()) if is_watched else nullcontext():
            return self.run_eagerly(request, None)

    def _run_off_path(self, request: Request, fallback: Fallback) -> Any:
        self.report.leave_path(fallback)
        if fallback.code is Code.LIMIT and not fallback.may_pass and request.may_bypass:
            self.fast_path.launchers.clear()
            self._bypass.after_fallback(fallback)
        return self.run_eagerly(request, None)

    def _rekeyed(self, request: Request, arguments: Arguments) -> Call:
        request.take_as(arguments)
        return self.keying.placed(arguments)[0]

    def _find(self, request: Request, builder: Builder, key: CallKey) -> CacheEntry | None:
        line = request.line = builder.cache.lines.get(key)
        entry = builder.cache.match(line, request.taken) if line else None
        if line:
            self._admission.note_known_signature()
            self.keying.varying.note_reuse()
        if line and entry:
            request.guards, state = entry.guards, entry.settled
            if isinstance(state, Ready) and (damage := state.executable.program.damage()):
                self.report.recapture(damage)
                builder.cache.transition(line, entry, state.warming)
        return entry

    def _subject(self, builder: Builder, call: Call, place: Placement) -> Subject:
        roots = roots_of(self.report.name, self.function, call, self.options, builder.carried)
        return Subject(
            self.function, call, place, roots, self.options, builder.carried, self.ground
        )

    def _try_for_graph(
        self, request: Request, builder: Builder, key: CallKey, subject: Subject
    ) -> tuple[CacheEntry | None, Fallback | None]:
        """Capture the call if it is due. Return its entry, and why it waits if the policy says so.

        If it neither waits nor has left `Warming`, it is to be a warm-up.
        """
        entry = self._find(request, builder, key)
        if entry and not isinstance(entry.settled, Warming):  # another thread has decided
            return entry, None
        if not can_monitor():
            reason = "a debugger, a profiler or a coverage tool keeps its code from being watched"
            raise refusal(Code.STATE, reason)
        if wait := self._wait(request, builder, key, entry, subject):
            return None, wait
        line = request.line = request.line or builder.cache.add_line(key, subject.call)
        if not (entry or request.taken.side_exit):
            builder.note_miss(line, subject)
        state = functools.cache(partial(survey, subject.roots, subject.place))
        is_warm = request.may_capture(subject, state) and builder.is_warm(subject, line, entry)
        is_warm &= bool(entry or not request.taken.side_exit)  # a new path is always warmed up
        if is_warm and (decided := self._capture(request, builder, key, entry, subject)):
            request.guards = decided.guards
            return decided, None
        return entry, None

    def _wait(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry | None,
        subject: Subject,
    ) -> Fallback | None:
        self.policy.is_modelled |= subject.place.has_modelled_costs
        if not (line := request.line):
            return self._wait_as_new(key, subject.call)
        self._timings.collect()
        is_new = not (entry or line.moving_calls)
        wait = self._admission.for_line(key, line, request.taken.side_exit, is_new)
        return wait and builder.advised(line, wait)

    def _wait_as_new(
        self, key: CallKey, call: Call, is_warm: bool = False, is_free: bool = False
    ) -> Fallback | None:
        self._timings.collect()
        untraced = self.keying.varying.refusals(call.arguments)
        return self._admission.for_signature(key, call, untraced, is_warm, is_free)

    def _capture(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry | None,
        subject: Subject,
    ) -> CacheEntry | None:
        assert request.line
        case, hooks = _case(request, key), self.ground.hooks.generation
        with self._attempt(Attempt.CAPTURE, case):
            decided = builder.capture(key, request.line, entry, subject)
        match decided and decided.settled:
            case Ready() as ready:
                self.policy.is_modelled |= ready.executable.uses_collectives
                self._admission.note_capture(case, ready)
            case Eager(fallback):
                self._admission.note_failure(case, fallback)
            case _:
                # Meeting new code or hooking a site is progress, of which there is a finite amount.
                has_learnt = self.ground.stops or hooks != self.ground.hooks.generation
                self.policy.note_retry(case, is_setback=not has_learnt)
        return decided

    @contextmanager
    def _attempt(self, kind: Attempt, case: Hashable) -> Iterator[None]:
        before = self.policy.seconds_spent
        try:
            with self.policy.attempt(kind, case):
                yield
        finally:
            self.report.charge(self.policy.seconds_spent - before)

    def _move(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry,
        ready: Ready,
        call: Call,
        place: Placement,
    ) -> None:
        """The call has a graph, so it waits for no other thread."""
        executable = ready.executable
        if request.objection(executable) or sharing_fallback(executable, call, entry.guards):
            return
        with shield:
            if can_monitor() and builder.lock.acquire(blocking=False):
                try:
                    with self._attempt(Attempt.CAPTURE, None):
                        builder.move(key, entry, ready, self._subject(builder, call, place))
                finally:
                    builder.lock.release()

    def _warm_up(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry | None,
        subject: Subject,
    ) -> Any:
        line = request.line
        assert line
        builder.check_split_ops(subject)
        self.report.eager_calls += 1
        seed, side_exit = self._seed.joined(line.seed), request.taken.side_exit
        case, is_first = _case(request, key), not (line.entries or line.moving_calls)
        with self._attempt(Attempt.WARM_UP, case):
            done = warm_up(subject, request.eager_arguments(), seed, request.taken.reads)
        request.guards = done.guards
        self.router.note_warm_up(done, request.arguments, subject.place)
        if done.needs_identity:
            self.keying.structures.close(subject.call)
        self._bypass.after_warm_up(any(builder.cache.graphs()) or done.is_promising)
        counts = request.review(done)
        if isinstance(counts, Fallback):
            done = done._replace(fallback=done.fallback or counts)
        builder.missing.gradients += subject.missing_gradients(done.guards)
        if builder.missing.gradients and not (
            done.fallback or builder.missing.slots or done.findings.moved_by_methods
        ):
            if builder is self.builder and self._widen():
                # Filed under the key that the call would have had, so that it counts.
                builder, call = self.builder, subject.call
                before = builder.carried.before(call.arguments, done.gradients)
                call = call.with_arguments(call.arguments.carrying(before))
                key, entry, side_exit = call.key(key.modes, key.device, key.awaiting), None, None
                cache = builder.cache
                line = cache.lines.get(key) or cache.add_line(key, call)
            elif builder is self.builder:
                reason, remedy = "it keeps reaching new gradients", "Reuse its parameters"
                done = done._replace(fallback=Fallback(Code.GRADIENTS, reason, remedy))
        may_carry = self._carrying.may_add_slots(subject.call)
        if done.findings.rebound and line.moving_calls and not may_carry:
            self.keying.structures.note_changes(subject.call)
        builder.file(key, line, entry, done, counts is True, side_exit, may_carry)
        if self._extension and done.guards.caches is not None:  # a capture checks them many times
            install_guards(self._extension, done.guards)
        if builder.missing.slots:
            self._carrying.note_slots(subject.call)
        if line.entries and isinstance(state := line.entries[0].settled, Eager):
            self._admission.note_failure(case, state.fallback)
        else:
            self._admission.note_warm_up(case, done, is_first)
        return done.result

    def run_eagerly(
        self, request: Request, fallback: Fallback | None, is_final: bool = False
    ) -> Any:
        if fallback and fallback.code is Code.LIMIT and fallback.may_pass:
            self.report.count(fallback.summary)
        elif fallback:
            self.report.fall_back(fallback)
            if request.may_bypass and self._loses_no_replays():
                self._bypass.after_fallback(fallback, is_final)
        with splitting_for_outer(self.options.split_ops):
            arguments = request.eager_arguments()
            return self._timed(arguments.call, (self.function,), {}, request.is_first)

    def _timed(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_first: bool = False
    ) -> Any:
        """Make an eager call that is not watched.

        It shows what a replay would save, unless it raises or `is_first` and sets libraries up.
        """
        self.report.eager_calls += 1
        start, is_typical = self.policy.clock(), False
        try:
            with lending.kept_off:
                result = function(*args, **kwargs)
            is_typical = not is_first
            return result
        finally:
            self.policy.note_eager_call(seconds := self.policy.clock() - start, is_typical)
            self.report.charge(seconds)

    def _loses_no_replays(self) -> bool:
        """Return whether a bypass would skip no replay. The native launcher runs during one."""
        graphs, report = self.builder.cache.graphs(), self.report
        is_rare = report.eager_calls > thresholds.EAGER_CALLS_A_REPLAY * max(report.replays, 16)
        if is_rare and not self.builder.carried:
            return len(list(graphs)) in (0, len(self.fast_path.launchers))
        return not any(graphs)

    def _replay(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry,
        ready: Ready,
        call: Call,
    ) -> Any:
        report, every, executable, line = (
            self.report,
            self.options.verify,
            ready.executable,
            request.line,
        )
        assert line
        if fallback := request.objection(executable) or sharing_fallback(
            executable, call, entry.guards
        ):
            return self.run_eagerly(request, fallback)
        has_paths = executable.playback and executable.playback.last_check >= 0
        line.trusted = entry if self._trusts(entry) and not has_paths else None
        ready.last_used = report.replays
        if every and (report.replays + 1) % every == 0:
            return self._verify(builder, line, entry, executable, call)
        stop = None
        try:
            with _UNTIMED if ready.is_timed else self._timings.first_replay(ready):
                result = executable.replay(call)
        except DriverError as error:
            if executable.replays or executable.program.has_breaks:  # or some of it may have run
                raise
            fallback = Fallback(Code.CAPTURE, f"the driver refused its graph. {error}")
            with builder.locked():
                builder.give_up(line, fallback, entry.guards)
            raise Refusal(fallback) from error
        except ReplayDiverged as raised:
            stop = raised
        if stop:
            return self.resume(stop, call.arguments)
        self.fast_path.replays += 1
        self._bypass.after_replay()
        self.keying.structures.note_replay(call, executable.bytes_copied_back)
        may_judge = request.may_bypass and not self.options.split_ops and is_doubtful(executable)
        veto, cache = self._judge.holds_back if may_judge else None, self.builder.cache
        if veto:
            veto()
        if self._extension and not every and (self.frozen or not ready.is_due):
            with self._fast_path_lock:
                install(self._extension, cache, key, entry, ready, call, self._trusts(entry), veto)
        written = (each.leaf for each in executable.inputs if each.may_be_written)
        request.written = [*written, *call.in_place]
        return result

    def _verify(
        self,
        builder: Builder,
        line: CacheLine,
        entry: CacheEntry,
        executable: Executable,
        call: Call,
    ) -> Any:
        """Make a call that the option `verify` has picked, and return the eager call's result."""
        with inline(), lending.kept_off:
            verdict = verify(executable, call, entry.guards, self.function, self.options)
        self.fast_path.replays += 1
        if verdict.mismatch and self.options.on_verify:
            self._on_mismatch(verdict.eager, verdict.graph)
        elif verdict.mismatch:
            with builder.lock:
                builder.give_up(line, mismatch_fallback(), entry.guards)
            raise mismatch_error(self.report.name, verdict.mismatch)
        return verdict.eager

    def _trusts(self, entry: CacheEntry) -> bool:
        """Whether its guards are skipped. A guest's modes are among them, and not in the key."""
        return self.frozen and not entry.guards.usage.guests

    def resume(self, stop: ReplayDiverged, arguments: Arguments) -> Any:
        """Finish a call whose replay has stopped after an eager call."""
        self.report.eager_calls += 1
        builder = self.builder
        found = find_stopped(stop, builder.cache)
        try:
            with self.ground.hooks.installed():
                return resume(
                    stop, self.function, arguments, found and found[1].guards, self.options
                )
        finally:  # only now, since the replay may hold a lock that a warm-up is waiting for
            if found:
                note_stop(stop, *found, builder, self.report, self.ground.hooks)


def _case(request: Request, key: CallKey) -> Hashable:
    return case_of(key, request.taken.side_exit)
