"""Takes over the calls whose sizes keep changing, and replays them through routines."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from itertools import chain
from types import SimpleNamespace
from typing import Any

from unigraph.capture.session import current_capture
from unigraph.runner.guards.hold import BrokenHoldError
from unigraph.runner.guards.monitor import can_monitor
from unigraph.runner.nesting import nesting
from unigraph.runner.options import Options, Parameters
from unigraph.runner.policy import Policy, thresholds
from unigraph.runner.record.warmup import WarmUp
from unigraph.runner.replay import stalls
from unigraph.runner.signature import placement
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.builder import PASSED, EagerCaller, RoutineBuilder
from unigraph.runner.sizes.eligibility import (
    growing_slots,
    objection,
    shares_with_state,
    writes_older,
)
from unigraph.runner.sizes.families import Families, Family
from unigraph.runner.sizes.routine import CROWDED, MISSED, UNCAPTURED, Routine
from unigraph.runner.sizes.sample import Parts, Sample
from unigraph.runner.sizes.steady_graph import BodyMaker
from unigraph.runner.state import rebinding
from unigraph.runner.stats import Report, log

_WAITING = "its sizes change, and such calls have not come often enough to be listed"
_BUSY = "its sizes change, and another thread's call has its state"
_NO_GRAPH = "its sizes change, and its listing has no graph for this call"
_NEW_SIZE = "its sizes change, and only those that come again are captured"


class Router:
    """Sends one function's calls to routines, once their sizes keep changing.

    1. `note_warm_up` learns from the dispatcher's warm-ups whether the function could be listed.
    2. `takes_over` is offered each call that has no graph, and takes families that keep changing.
    3. `call` replays those, and has `RoutineBuilder` make the routines that they lack.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        parameters: Parameters,
        report: Report,
        make_body: BodyMaker | None,
    ) -> None:
        self.is_in_use = False
        self._steady = steady = SimpleNamespace(replays=0)  # so that the policy makes no cycle
        self.policy = options.new_policy(lambda: steady.replays)
        self.policy.grace_as_member = math.inf  # its routines' own policies count what is saved
        self._function, self._options, self._parameters = function, options, parameters
        # These ask for what a listing cannot give: arguments in place, shared or bounded memory.
        is_ruled_out = options.static or options.pool or options.max_bytes or options.split_ops
        self._make_body = None if is_ruled_out or options.verify or options.buckets else make_body
        self._report, self._is_frozen = report, False
        self._families: Families | None = None  # once a warm-up has shown that it could be listed
        self._builder: RoutineBuilder | None = None
        self._lock = threading.RLock()

    def routines(self) -> list[Routine]:
        return self._families.routines() if self._families else []

    @property
    def has_position(self) -> bool:
        """Whether it has taken calls that write their state at a position which keeps changing."""
        return bool(self._families and self._families.counts_numbers)

    def freeze(self) -> None:
        self._is_frozen = True
        for each in self.routines():
            each.graphs.freeze()
        if self._families:
            self._families.freeze()

    def hands_over_debt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return, once, whether a call's size came twice before `freeze()` and is owed a graph."""
        if not (families := self._families) or not self.is_in_use:
            return False
        family = families.find(sample := families.sample(args, kwargs))
        if not family or sample.sizes not in family.owed:
            return False
        family.owed.remove(sample.sizes)
        return True

    def note_warm_up(self, done: WarmUp, arguments: Arguments, place: Placement) -> None:
        if not (self._make_body and place.backend.semantics.lists_calls) or self.is_in_use:
            return
        # A first call that sets libraries up is not typical, and the next warm-up may be far off.
        findings = done.findings
        is_set_up = self._report.eager_calls == 1 and findings.mutations and not findings.rebound
        is_lasting = findings.needs_gradients or done.is_whole_loop
        is_ruled_out = is_lasting if is_set_up else objection(done)
        if is_ruled_out or findings.operators < thresholds.LEAST_LISTED:
            self._families = self._builder = None
            return
        families = known = self._families
        if not families or families.place != place:
            self._families = families = Families(place, self._parameters)
            self._builder = RoutineBuilder(
                self._function, self._options, self._report, self.policy, families, self._make_body
            )
        if (sample := families.sample(arguments.args, arguments.keywords)).key is not None:
            family = families.add(sample)
            family.writes |= writes_older(done, sample.arguments.leaves, place.backend.semantics)
            if families is not known:  # it was offered too early
                family.note_sizes(sample.sizes)
        families.grows = done.has_grown or bool(growing_slots(done, place.backend))

    def takes_over(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], place: Placement, untraced: list[Any]
    ) -> bool:
        """Count a call that has no graph, and return whether the router now takes its family.

        `untraced` has those of its changing numbers for which each value needs a graph.
        """
        if not (families := self._families) or place != families.place or self._is_frozen:
            return False
        if (sample := families.sample(args, kwargs)).key is None:
            return False
        if (family := families.add(sample)).is_taken:  # `call` has already declined it
            return False
        has_position = family.writes and bool(untraced)
        sizes = hash((sample.sizes, *untraced)) if has_position else sample.sizes
        family.note_sizes(sizes)
        if family.writes and not (families.grows or has_position):
            family.note_holder(sample)
        if families.grows or family.keeps_changing(has_position):
            families.counts_numbers |= has_position
            family.take(families.grows, sizes)
            self.is_in_use = True
        return family.is_taken

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], eagerly: EagerCaller) -> Any:
        """Make a call of a family that it has taken. Return `PASSED` for any other."""
        if not (families := self._families) or nesting.depth or current_capture():
            return PASSED
        if placement.must_inline(families.place):
            return PASSED
        tried = None
        if found := families.match_latest(args, kwargs):
            tried = next((each for each in found[0].routines if each.is_steady), None)
            if tried and (result := self._replay(found[0], tried, found[1])) is not MISSED:
                return result
        del found
        if not families.slots:
            return self._call(families, families.sample(args, kwargs), eagerly, tried)
        # One call at a time reads the slots and writes them back, unless it waits for this one.
        if not stalls.acquire(self._lock, thresholds.LOCK_SECONDS):
            return eagerly(_BUSY, args, kwargs)
        try:
            return self._call(families, families.sample(args, kwargs), eagerly, tried)
        finally:
            self._lock.release()

    def _call(
        self, families: Families, sample: Sample, eagerly: EagerCaller, tried: Routine | None
    ) -> Any:
        if not (family := families.find(sample)):
            return PASSED
        if family.leaves_to_dispatcher(sample):
            return PASSED
        before = sample.state.copy()
        for routine in [each for each in family.routines if each is not tried]:
            result = self._replay(family, routine, sample.parts)
            if result is UNCAPTURED and self._is_frozen:
                return PASSED
            if result is UNCAPTURED:
                before.clear()
                return _timed(eagerly, _NEW_SIZE, sample, routine.graphs.policy)
            if result is not MISSED:
                rebinding.write(sample.slots, list(sample.state.values()), (), before)
                families.note_replay(family, routine, sample)
                return result
        before.clear()
        if family.is_given_up and not self._is_frozen:
            self.is_in_use = families.are_in_use()
        if family.is_given_up or self._is_frozen or families.has_settled(family, sample):
            return PASSED
        if (result := self._advance(family, sample, eagerly)) is not PASSED:
            return result
        return _timed(eagerly, _WAITING, sample, self.policy)

    def _advance(self, family: Family, sample: Sample, eagerly: EagerCaller) -> Any:
        if not (family.note_miss() and can_monitor() and self._lock.acquire(blocking=False)):
            return PASSED
        try:
            return self._builder.advance(family, sample, eagerly) if self._builder else PASSED
        finally:
            self._lock.release()

    def _replay(self, family: Family, routine: Routine, parts: Parts) -> Any:
        guards = routine.guards
        if not ((self._is_frozen and self._options.may_trust) or guards.check()):
            if any(each.frees for each in guards.changes()):
                family.drop(routine)
            return MISSED
        if shares_with_state(parts, guards):
            return MISSED
        vain_calls = routine.vain_calls
        try:
            result, has_replayed = routine.run(list(chain(*parts)))
        except BrokenHoldError:  # the call may have been made
            raise
        except Exception as error:  # the eager call raises it again, if it is the function's
            log.info("%s drops a listing: %s", self._report.name, error)
            family.drop(routine)
            family.failures += 1
            return MISSED
        family.note_run(has_replayed, is_vain=routine.vain_calls > vain_calls or result is CROWDED)
        if result is CROWDED:
            return MISSED
        family.covered += result is not MISSED
        if has_replayed:
            self._steady.replays += routine.is_steady
            self._report.listed_replays += 1
        elif result is not MISSED and result is not UNCAPTURED:
            self._report.eager_calls += 1
            self._report.count(_NO_GRAPH)
        return result


def _timed(eagerly: EagerCaller, reason: str, sample: Sample, policy: Policy) -> Any:
    sample.release()
    start = policy.clock()
    result = eagerly(reason, sample.args, sample.kwargs)
    policy.note_eager_call(policy.clock() - start)
    return result
