"""Takes an entry from `Warming` to `Ready` or `Eager`: when to capture, and when to give up."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unigraph.backend.capture_lock import capture_lock
from unigraph.capture import Pool
from unigraph.location import warn
from unigraph.runner.autograd.backward import Child
from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import CacheEntry, CacheLine, Eager, Ready, Warming
from unigraph.runner.cache.packing import Packing
from unigraph.runner.cache.paths import too_many_paths
from unigraph.runner.cache.pools import Pools
from unigraph.runner.cache.relief import Relief
from unigraph.runner.cache.siblings import Sibling, Siblings
from unigraph.runner.capturer import Capturer, Try
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.host.counting import Counting
from unigraph.runner.host.script import SideExit
from unigraph.runner.options import Options
from unigraph.runner.passes.allowance import Allowance
from unigraph.runner.policy import thresholds
from unigraph.runner.record.capture import Captured
from unigraph.runner.record.failures import moving_state, with_advice
from unigraph.runner.record.subject import Subject, survey
from unigraph.runner.record.warmup import WarmUp
from unigraph.runner.replay.executable import Executable
from unigraph.runner.request import Request
from unigraph.runner.signature.arguments import REBOUND
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.signature.numbers import Varying
from unigraph.runner.state.carrying import Missing
from unigraph.runner.state.gradients import Carried
from unigraph.runner.state.rebinding import changed_slots
from unigraph.runner.stats import Report
from unigraph.values import is_number


def _warming(entry: CacheEntry | None) -> Warming:
    """Return what an entry's warm-ups have shown, which is nothing if it has had none."""
    return entry.settled if entry and isinstance(entry.settled, Warming) else Warming()


class Builder:
    """Builds one function's graphs, for one set of carried state. Its methods need `lock`."""

    def __init__(
        self,
        options: Options,
        report: Report,
        carried: Carried,
        varying: Varying,
        make_child: Callable[[Pool, Usage, Any], Child],
    ) -> None:
        self.carried, self._varying = carried, varying
        self.missing = Missing()
        self._changes: Counter[tuple[int, Any]] = Counter()
        self._values: dict[tuple[int, Any], Any] = {}
        self._turned_away = self._crowded_out = 0
        self._counting = Counting()
        self.lock = threading.RLock()
        self.cache = Cache(options.max_graphs, report.fast_path.launchers)
        self.pools = Pools(self.cache, options)
        self.siblings = Siblings(self.cache)
        self.packing = Packing(self.cache, self.pools)
        self.relief = Relief(self.cache, self.pools, self.lock, report)
        self._options, self._report = options, report
        self._capturer = Capturer(options, report, varying, self.pools, self.packing, make_child)

    def try_methods(self, guards: GuardSet) -> bool:
        """Return whether the call might be captured if spare methods ran as eager breaks."""
        spare = {name for each in guards.needs for name in each.spare_methods} & guards.usage.names
        is_allowed = not (self.carried.diverts_all or self._options.verify or self._options.buckets)
        is_new = (
            bool(spare) and is_allowed and self._report.hits <= 0 and not self.missing.eager_methods
        )
        self.missing.eager_methods |= is_new
        return is_new

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold `lock`, or refuse the call after a timeout.

        The holder runs the user's function, which may itself be waiting for this thread.
        """
        if not self.lock.acquire(timeout=thresholds.LOCK_SECONDS):
            raise Refusal(Fallback(Code.LIMIT, "another thread is capturing it", may_pass=True))
        try:
            with self.relief.own_call():
                yield
        finally:
            self.lock.release()

    def note_miss(self, line: CacheLine, subject: Subject) -> None:
        """Note what has changed, for a call whose state no entry matches."""
        previous = line.entries[0] if line.entries and not line.moving_calls else None
        if not (previous and (change := previous.guards.change())):
            return
        if any(isinstance(each.settled, Ready) for each in line.entries):
            self._report.recapture(str(change))
        if len(line.changes) < thresholds.MOST_STATES or str(change) in line.changes:
            line.changes[str(change)] += 1
        self._note_numbers(previous.guards, subject)

    def _note_numbers(self, guards: GuardSet, subject: Subject) -> None:
        """Carry the numbers that the caller keeps setting between calls, as a scheduler does."""
        slots = changed_slots(guards, subject.place.backend).values()
        numbers = [each for each in slots if is_number(each.get()) and not self._options.buckets]
        for each in numbers:  # every signature misses after one change, which still counts once
            if self._values.get(each.identity) != (value := each.get()):
                self._values[each.identity] = value
                self._changes[each.identity] += 1
        self.missing.slots += (
            each for each in numbers if self._changes[each.identity] >= thresholds.OUTSIDE_CHANGES
        )

    def require_room_to_await(self, key: CallKey) -> None:
        """Replays do not pay once a third of the calls find every graph awaiting its backward."""
        if key.awaiting + 1 < min(thresholds.MOST_AWAITING, self._options.max_graphs or math.inf):
            return
        reason = f"{key.awaiting + 1} earlier calls still await their backward"
        remedy = "Graph the function that makes them all, or call it under no_grad()"
        fallback = Fallback(Code.GRADIENTS, reason, remedy, stops_parts=True)
        self._turned_away += 1
        if self._turned_away > max(self._report.replays // 2, thresholds.LEAST_TURNED_AWAY):
            with self.locked():
                for awaiting in range(key.awaiting + 1):
                    if line := self.cache.lines.get(key._replace(awaiting=awaiting)):
                        self.give_up(line, fallback, None)
        raise Refusal(fallback)

    def refuses_exit(self, request: Request) -> Fallback | None:
        """Return why the call's path can have no graph, if it leaves those that have one."""
        line, side_exit = request.line, request.taken.side_exit
        if not (line and side_exit):
            return None
        if self._report.hits <= 0 and (why := self._counting.note(side_exit, self._report.replays)):
            with self.locked():
                self.give_up(line, why, None)
            return why
        graphs = sum(isinstance(each.settled, Ready) for each in line.entries)
        fallback = line.failed_paths.get(side_exit) or too_many_paths(side_exit, graphs)
        return fallback and self.advised(line, fallback)

    def advised(self, line: CacheLine, fallback: Fallback) -> Fallback:
        """Add advice to a line's fallback; or let it pass, if eager methods are yet to be tried."""
        guards = next((each.guards for each in line.entries), None)
        if guards and not fallback.may_pass and self.try_methods(guards):
            return replace(fallback, may_pass=True)
        return with_advice(fallback, guards)

    def give_up(
        self,
        line: CacheLine,
        fallback: Fallback,
        guards: GuardSet | None,
        side_exit: SideExit | None = None,
    ) -> CacheEntry:
        """Make a key run eagerly from now on; or with a side exit, that path alone."""
        state = Eager(with_advice(fallback, guards))
        entry = CacheEntry(GuardSet.empty(), state)
        if side_exit:
            line.failed_paths[side_exit], line.moving_calls, line.failures = state.fallback, 0, 0
            for each in line.entries:
                if isinstance(each.settled, Warming) and each.settled.side_exit == side_exit:
                    self.cache.transition(line, each, None)
            return entry
        # An effect may end with the state that led to it, such as a logger's level.
        if is_bound := fallback.code is Code.EFFECT and guards and guards.check():
            line.moving_calls, line.failures = 0, 0
        self.cache.transition(line, entry, state, guards if is_bound else None)
        self.pools.drop_idle()
        return entry

    def give_up_after(
        self,
        line: CacheLine,
        fallback: Fallback,
        guards: GuardSet | None,
        side_exit: SideExit | None = None,
    ) -> None:
        """Like `give_up`, for a call that has been made already, whose result must not be lost."""
        state = self.give_up(line, fallback, guards, side_exit).settled
        assert isinstance(state, Eager)
        self._report.count(fallback.summary)
        self._report.tell(state.fallback)

    # Warm-up

    def check_split_ops(self, subject: Subject) -> None:
        backend = subject.place.backend
        for name in () if self._report.eager_calls else self._options.split_ops:
            if not backend.semantics.is_operator(name):
                warn(
                    f"split_ops names {name!r}, which is no operator of the {backend.name} "
                    "backend. Write it as 'namespace::name', and register it before the first call."
                )

    def file(
        self,
        key: CallKey,
        line: CacheLine,
        entry: CacheEntry | None,
        done: WarmUp,
        counts: bool,
        side_exit: SideExit | None,
        may_carry: bool,
    ) -> None:
        """Enter what a warm-up has shown."""
        findings, guards = done.findings, done.guards
        if done.is_outdated:
            self._report.retry("its effects are to be intercepted")
            line.moving_calls, line.seed = 0, None
        elif done.fallback:
            self.give_up_after(line, done.fallback, guards, side_exit)
        elif findings.moved_by_methods and may_carry:
            self.missing.slots += findings.moved_by_methods
        elif findings.mutations:
            if entry and not line.failures:  # or its capture stopped at this, a rarer branch
                self.cache.transition(line, entry, None)
            self._report.retry(f"the call changed state: {findings.mutations[0]}")
            line.moving_calls, line.seed = line.moving_calls + 1, None
            is_habit = line.moving_calls == thresholds.MOST_MOVING_CALLS - 1  # once is set-up
            rebound = {each.identity for each in findings.rebound}
            is_again, line.rebound = not rebound.isdisjoint(line.rebound), rebound
            if findings.rebound and (is_habit or is_again) and may_carry:
                self.missing.slots += findings.rebound
            elif is_habit and self.try_methods(guards):
                return
            elif line.moving_calls >= thresholds.MOST_MOVING_CALLS:
                self.give_up_after(line, moving_state(findings.mutations[0]), guards, side_exit)
        else:
            counts &= done.is_conclusive
            line.moving_calls, line.seed = 0, None if done.is_conclusive else guards.usage
            old = _warming(entry)
            earlier = (
                (old.findings, *old.earlier)[: thresholds.MOST_FAILURES]
                if old.findings and line.failures
                else ()
            )
            threads = old.threads | {threading.get_ident()}
            state = Warming(findings, old.calls + counts, threads, side_exit, earlier)
            guards = self.cache.adopt(key, line, guards)
            self.cache.transition(line, entry or CacheEntry(guards, state), state, guards)

    def share_warm_up(self, key: CallKey, call: Call, sibling: Sibling) -> None:
        """Enter a new size as warm, with the findings of another."""
        if key not in self.cache.lines:  # or another thread has been quicker
            line, state = (
                self.cache.add_line(key, call),
                Warming(sibling.findings, 1, is_shared=True),
            )
            guards = self.cache.adopt(key, line, sibling.guards)
            self.cache.transition(line, CacheEntry(guards, state), state)

    # Capture

    def is_warm(self, subject: Subject, line: CacheLine, entry: CacheEntry | None) -> bool:
        state = _warming(entry)
        if state.calls < max(self._options.warmup, bool(line.moving_calls or state.findings)):
            return False
        if state.findings and state.findings.hooks != subject.ground.hooks.generation:
            return False
        if line.failures and threading.get_ident() not in state.threads:
            return False  # libraries set themselves up for each thread, which may fail a capture
        guards = entry.guards if entry else survey(subject.roots, subject.place)
        if not state.findings and not subject.may_skip_warm_up(guards):
            return False
        self.missing.gradients += subject.missing_gradients(guards)
        least_calls = max((each.eager_calls for each in guards.needs), default=0)
        return not self.missing.gradients and self._report.eager_calls >= least_calls

    def capture(
        self, key: CallKey, line: CacheLine, entry: CacheEntry | None, subject: Subject
    ) -> CacheEntry | None:
        """Capture a call, and return its `Ready` or `Eager` entry; or None, to warm up again."""
        state = _warming(entry)
        self.cache.make_room()
        if not (self._report.captures or line.failures):
            with capture_lock:  # no memory can be freed during another thread's capture
                subject.place.backend.semantics.trim_cache(subject.place.device)
        known, hooks = entry.guards if entry else GuardSet(), subject.ground.hooks
        generation = hooks.generation
        for findings in (state.findings, *(state.earlier if subject.call.traced else ())):
            attempt = self._capturer.with_room(subject, findings, known)
            outcome = attempt.outcome
            is_unforeseen = isinstance(outcome, Fallback) and outcome.code is Code.UNFORESEEN
            if not is_unforeseen or hooks.generation != generation:
                break
        if outcome is None:
            return None
        if isinstance(outcome, Captured):
            guards, line.failures = self.cache.adopt(key, line, attempt.guards), 0
            self._report.captures, self._crowded_out = self._report.captures + 1, 0
            ready = Ready(outcome.executable, state)
            entry = self.cache.transition(line, entry or CacheEntry(guards, ready), ready, guards)
            self.packing.note_capture(ready)
            self.siblings.note_capture(state.is_shared)
            return entry
        self.pools.drop_idle()  # the eager call that follows may need what the attempt has taken
        is_crowded_out = outcome.code is Code.LIMIT and outcome.may_pass
        if is_crowded_out:
            self._note_crowding(outcome)
        if is_crowded_out or hooks.generation != generation:
            self._report.retry(outcome.summary)  # the function is not to blame
            return None
        if state.is_shared:
            self._report.retry(f"another size's findings do not suit it: {outcome.summary}")
            self.siblings.note_failure()
            return None
        return self._after_failure(key, line, entry, subject, attempt)

    def _note_crowding(self, fallback: Fallback) -> None:
        """Count a capture that another thread has kept off, and warn if that goes on."""
        self._report.count(fallback.summary)
        self._crowded_out += 1
        if self._crowded_out >= thresholds.MOST_FAILURES:
            self._report.tell(replace(fallback, remedy="Make its first calls while that is idle"))

    def _after_failure(
        self,
        key: CallKey,
        line: CacheLine,
        entry: CacheEntry | None,
        subject: Subject,
        attempt: Try,
    ) -> CacheEntry | None:
        """Find another way to capture a call whose own attempt has failed, or else give it up."""
        state = _warming(entry)
        outcome, guards, has_tracers, blamed = attempt
        assert isinstance(outcome, Fallback)
        self.missing.gradients += subject.missing_gradients(guards)
        line.failures += 1
        line.seed = Usage(reads_gradients=guards.usage.reads_gradients)
        is_state_blamed = any(subject.call.arguments.owners[at] == REBOUND for at in blamed)
        if is_state_blamed and self.try_methods(guards):
            return None
        # Whatever keeps failing among tracers is tried without them, if no other path needs them.
        is_unforeseen = outcome.code is Code.UNFORESEEN
        tries = thresholds.MOST_FAILURES if is_unforeseen else thresholds.FAILURES_AMONG_TRACERS
        is_suspect = outcome.code is Code.HOST or line.failures >= tries
        if (
            has_tracers
            and is_suspect
            and not state.side_exit
            and self._varying.refuse(subject.call, blamed, outcome)
        ):
            self._report.retry(f"a changing value cannot be traced: {outcome.summary}")
            line.failures = 0
            return None
        if blamed:
            label = subject.call.arguments.labels()[min(blamed)]
            outcome = replace(outcome, reason=f"{label} changes, and {outcome.reason}")
        is_cold = threading.get_ident() not in state.threads and outcome.code is not Code.LIMIT
        if line.failures < thresholds.MOST_FAILURES and (outcome.may_pass or is_cold):
            self._report.retry(outcome.summary)
            return None
        return self.give_up(line, outcome, guards, state.side_exit)

    def move(self, key: CallKey, entry: CacheEntry, ready: Ready, subject: Subject) -> None:
        """Capture a graph again, to save memory. If that fails, the old one goes on."""
        report = self._report

        def capture_in(pool: Pool) -> Executable | None:
            parallel_bytes = report.parallel_bytes
            captured = self._capturer.again(subject, entry, ready, pool)
            report.parallel_bytes = parallel_bytes  # counted at its first capture
            return captured.executable if captured else None

        if self.packing.move(key, entry, ready, capture_in):
            report.captures += 1
            report.recapture("it moves to a smaller pool")

    def optimize(
        self, key: CallKey, entry: CacheEntry, ready: Ready, subject: Subject, allowance: Allowance
    ) -> tuple[Ready, bool]:
        """Optimize a graph unasked. Return the one that now serves, and whether it has branches."""
        subject = subject._replace(options=subject.options.but(optimize=True))
        best = self._capturer.again(subject, entry, ready, ready.executable.pool, allowance)
        # A plain graph replaces only one whose branches have since been found slower.
        was_parallel = ready.stream_choices[-1:] == (True,)
        if not (best and (best.trace.is_rewritten or was_parallel)):
            return ready, was_parallel
        if ready.executable.fused and not best.executable.fused:
            return ready, was_parallel
        if allowance.is_exceeded or not self.cache.is_current(key, entry, ready):
            return ready, was_parallel
        optimized = Ready(best.executable, ready.warming, ready.recency(), is_timed=True)
        optimized.stream_choices = ready.stream_choices
        self.cache.transition(self.cache.lines[key], entry, optimized)
        return optimized, best.trace.is_scheduled
