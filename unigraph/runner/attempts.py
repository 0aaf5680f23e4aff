"""The warm-ups and captures of a graphed function."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from unigraph.interrupts import shield
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import (
    CacheEntry,
    Eager,
    Ready,
    Warming,
)
from unigraph.runner.cache.install import install_guards
from unigraph.runner.fallback import Code, Fallback, refusal
from unigraph.runner.function_state import FunctionState
from unigraph.runner.guards.monitor import can_monitor
from unigraph.runner.policy import Attempt, Work
from unigraph.runner.record.subject import Subject, roots_of, survey
from unigraph.runner.record.warmup import warm_up
from unigraph.runner.replay.privacy import sharing_fallback
from unigraph.runner.request import Request
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.signature.placement import Placement


class Attempts(FunctionState):
    """The part of `Dispatcher` that asks the policy for an attempt, makes it, and reports back.

    What a warm-up or a capture leads to is left to `Builder`.
    """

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
        case, hooks = request.case(key), self.ground.hooks.generation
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
    def _attempt(self, kind: Attempt, case: Hashable) -> Iterator[Work]:
        before = self.policy.seconds_spent
        try:
            with self.policy.attempt(kind, case) as work:
                yield work
        finally:
            self.report.charge(self.policy.seconds_spent - before)

    def _is_due(self, entry: CacheEntry, ready: Ready) -> bool:
        """Return whether a graph should be captured again: in another pool, or optimized."""
        return not self.frozen and (ready.is_due or self._tiering.picks(entry, ready))

    def _replace(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry,
        ready: Ready,
        call: Call,
        place: Placement,
    ) -> None:
        """Recapture a graph to move or optimize it, unless another thread is capturing."""
        executable = ready.executable
        if request.objection(executable) or sharing_fallback(executable, call, entry.guards):
            return
        with shield:
            if can_monitor() and builder.lock.acquire(blocking=False):
                try:
                    subject = self._subject(builder, call, place)
                    if ready.is_due:
                        with self._attempt(Attempt.CAPTURE, None):
                            builder.move(key, entry, ready, subject)
                    else:
                        self._optimize(builder, key, entry, ready, subject)
                finally:
                    builder.lock.release()

    def _optimize(
        self, builder: Builder, key: CallKey, entry: CacheEntry, ready: Ready, subject: Subject
    ) -> None:
        if not (allowance := self._tiering.begin(entry, ready)):
            return
        start = self.policy.clock()
        try:
            ready, is_parallel = builder.optimize(key, entry, ready, subject, allowance)
        finally:
            self.policy.note_optimization(self.policy.clock() - start, not allowance.is_exceeded)
        self._tiering.end(ready, allowance, is_parallel)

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
        case, is_first = request.case(key), not (line.entries or line.moving_calls)
        with self._attempt(Attempt.WARM_UP, case) as work:
            done = warm_up(subject, request.eager_arguments(), seed, request.taken.reads)
            work.operators = done.findings.operators
        request.guards = done.guards
        self.parts.note_reach(done.guards, request.arguments, subject.place)
        self.router.note_warm_up(done, request.arguments, subject.place)
        if done.needs_identity:
            self.keying.structures.close(subject.call)
        self._bypass.after_warm_up(any(builder.cache.graphs()) or done.is_promising)
        counts = request.review(done)
        if isinstance(counts, Fallback):
            done = done._replace(fallback=done.fallback or counts)
        if objection := self._admission.objection(subject.call, done):  # which holds for all paths
            done, side_exit = done._replace(fallback=done.fallback or objection), None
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
            self._admission.note_warm_up(case, done, is_first, self.parts.has_modules)
        return done.result
