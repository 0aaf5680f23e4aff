"""Makes one try at a capture: takes its locks, records it, optimizes it and checks its size."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

from unigraph.backend import pressure
from unigraph.capture import Pool
from unigraph.capture.failure import is_out_of_memory
from unigraph.capture.inspecting import dump_folder, dump_into
from unigraph.collector import collector_paused
from unigraph.interrupts import signals_held
from unigraph.runner.autograd.backward import Child
from unigraph.runner.autograd.lending import lending
from unigraph.runner.cache.entry import CacheEntry, Ready
from unigraph.runner.cache.packing import Packing
from unigraph.runner.cache.pools import Pools
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.nesting import inline
from unigraph.runner.options import Options
from unigraph.runner.passes.allowance import Allowance
from unigraph.runner.passes.optimize import Optimizer
from unigraph.runner.policy import thresholds
from unigraph.runner.record import cached_casts
from unigraph.runner.record.capture import Captured, Recorder
from unigraph.runner.record.confirm import objection_to_tracers
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.subject import Subject
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.numbers import Varying
from unigraph.runner.stats import Report
from unigraph.runner.trace.trace import Trace


class Try(NamedTuple):
    """The outcome of one try at a capture, with what is needed to blame a failure."""

    outcome: Captured | Fallback | None
    """None if it is to be made again at a later call."""
    guards: GuardSet
    has_tracers: bool = False
    blamed: Collection[int] = ()
    """The arguments that cannot be traced."""


@contextmanager
def _locks_of(findings: Findings | None) -> Iterator[bool]:
    """Hold the user's locks, so that no thread which takes one finds a capture's stand-ins.

    Yield whether all of them could be taken in time.
    """
    locks = dict.fromkeys(each.lock for each in (findings.host_calls if findings else ()))
    with ExitStack() as held:
        for lock in filter(None, locks):
            if not lock.acquire(timeout=thresholds.USER_LOCK_SECONDS):
                yield False
                return
            held.callback(lock.release)
        yield True


class Capturer:
    """Runs the captures that a `Builder` has decided on. It changes no entry."""

    def __init__(
        self,
        options: Options,
        report: Report,
        varying: Varying,
        pools: Pools,
        packing: Packing,
        make_child: Callable[[Pool, Usage, Any], Child],
    ) -> None:
        self._options, self._report, self._varying = options, report, varying
        self._pools, self._packing, self._make_child = pools, packing, make_child
        self._evictions = 0

    def with_room(self, subject: Subject, findings: Findings | None, known: GuardSet) -> Try:
        """Attempt a capture. No memory can be freed during one, so a second follows if need be."""
        attempt = self.make(subject, findings, known)
        if not (isinstance(attempt.outcome, Fallback) and is_out_of_memory(attempt.outcome.reason)):
            return attempt
        backend, device = subject.place
        pressure.give_way(device)
        self._pools.drop_idle()
        backend.release_cache(device, only_if_short=False)
        return self.make(subject, findings, known)

    def again(
        self,
        subject: Subject,
        entry: CacheEntry,
        ready: Ready,
        pool: Pool,
        allowance: Allowance | None = None,
    ) -> Captured | None:
        """Return another capture of a graph's call, if that succeeds under the same guards."""
        known = entry.guards
        outcome, guards, *_ = self.make(subject, ready.warming.findings, known, pool, allowance)
        is_alike = isinstance(outcome, Captured) and (guards is known or guards.is_twin_of(known))
        return cast(Captured, outcome) if is_alike else None

    def make(
        self,
        subject: Subject,
        findings: Findings | None,
        known: GuardSet,
        pool: Pool | None = None,
        allowance: Allowance | None = None,
    ) -> Try:
        is_taped = findings and findings.is_differentiable
        if findings and not self._varying.traces_reads:
            findings = replace(findings, host=findings.host._replace(may_be_traced=False))
        lease = lending.borrowed() if is_taped else nullcontext(True)
        semantics = subject.place.backend.semantics
        if stale := cached_casts.objection(semantics, known):
            return Try(stale, known)
        # The capture empties the cache, so this cannot wait.
        hazard = semantics.cast_hazard(cached_casts.weights_of(semantics, known))
        # A whole step cannot be captured while an older history holds its parameters.
        is_step = findings and findings.tracks_gradients and semantics.gradients_enabled()
        sums = nullcontext() if is_step and not is_taped else semantics.keeping_sums()
        with (
            lease as is_free,
            _locks_of(findings) as has_locks,
            inline(),
            pressure.withheld(),
            signals_held(),
            sums,
            subject.ground.hooks.installed(),
        ):
            if not (is_free and has_locks):
                return Try(None, GuardSet.empty())
            pool = pool or self._pools.on(subject.place)
            # What a finalizer wrote meanwhile would be undone, as one of the capture's writes.
            if "collect" in known.usage.names:
                gc.collect()
            with collector_paused():
                recorder = Recorder(subject, pool, findings, known)
                outcome = recorder.run()
            tracers = recorder.has_tracers, recorder.untraceable
            attempt = Try(outcome, recorder.guards, *tracers)
            del recorder  # it holds the tracers
            if isinstance(outcome, Fallback):
                return attempt
            objection = outcome.holdings and outcome.holdings.release()
            objection = objection or objection_to_tracers(subject, pool, findings, known, outcome)
            finished = objection or self._finish(subject, outcome, allowance)
            if hazard and isinstance(finished, Captured):
                finished.executable.program.hazards.append(hazard)
            return attempt._replace(outcome=finished)

    def _finish(
        self, subject: Subject, captured: Captured, allowance: Allowance | None
    ) -> Captured | Fallback | None:
        options, usage = subject.options, captured.guards.usage
        if options.optimize:

            def recorder(pool: Pool, plan: Trace) -> Recorder:
                return Recorder(subject, pool, captured.findings, captured.guards, plan)

            optimizer = Optimizer(
                captured, subject.call, recorder, self._pools, options, self._report, allowance
            )
            captured = optimizer.best()
        executable = captured.executable
        if executable.backward:
            child = lambda function: self._make_child(executable.pool, usage, function)  # noqa: E731
            executable.backward.start(executable.program, subject.function, child)
        if options.max_bytes and (excess := self._excess(executable, options.max_bytes)):
            if self._pools.in_place_of(executable.pool) is not executable.pool:
                return excess  # nothing is given up for a spare
            may_fit_alone = self._pools.evict(executable.pool)
            self._evictions += 1
            is_thrashing = self._evictions > thresholds.FREE_CAPTURES + max(self._report.hits, 0)
            return None if may_fit_alone and not is_thrashing else excess
        if folder := dump_folder():
            dump_into(folder, executable.program, self._report.name)
        return captured

    def _excess(self, executable: Executable, limit: int) -> Fallback | None:
        def total() -> int:
            return self._pools.reserved_bytes(executable.pool) + executable.reserved_bytes

        reserved = total()
        if reserved > limit and self._pools.in_place_of(executable.pool) is executable.pool:
            self._packing.stop()  # spares go first
            reserved = total()
        if reserved <= limit:
            return None
        return Fallback(
            Code.LIMIT,
            f"its graph needs more memory than max_bytes, {limit}",
            f"Raise max_bytes to {reserved} or more, or capture the largest size first",
        )
