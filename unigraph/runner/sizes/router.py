"""Takes over the calls whose sizes keep changing, and makes routines for them when that pays."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from unigraph.capture.session import current_capture
from unigraph.interrupts import shield
from unigraph.runner.cache.install import install_guards
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.ground import Ground
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.monitor import can_monitor
from unigraph.runner.guards.slot import Slot
from unigraph.runner.nesting import inline, nesting
from unigraph.runner.options import Options, Parameters
from unigraph.runner.policy import Attempt, Policy, thresholds
from unigraph.runner.record.subject import Subject, roots_of
from unigraph.runner.record.warmup import WarmUp, warm_up
from unigraph.runner.replay import native
from unigraph.runner.signature import placement
from unigraph.runner.signature.arguments import REBOUND
from unigraph.runner.signature.call import Call
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes import maker
from unigraph.runner.sizes.dry_run import Listed, list_call
from unigraph.runner.sizes.eligibility import growing_slots, objection, shared_with_state
from unigraph.runner.sizes.family import Family
from unigraph.runner.sizes.lister import OTHER_PATH, Survey, changes_in
from unigraph.runner.sizes.routine import MISSED, UNCAPTURED, Routine
from unigraph.runner.sizes.sample import Sample
from unigraph.runner.sizes.size_graphs import SizeGraphs
from unigraph.runner.state import rebinding
from unigraph.runner.state.gradients import Carried
from unigraph.runner.stats import Report, log

PASSED: Any = object()
"""The call has not been made, and is left to the dispatcher."""
EagerCaller = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]
"""Makes a plain call of the function, and counts it under a reason."""

_WAITING = "its sizes change, and such calls have not come often enough to be listed"
_NEW_SIZE = "its sizes change, and only those that come again are captured"
_SHARED = Fallback(Code.STATE, "an argument is also a part of its state")
_DIFFERS = Fallback(Code.MISMATCH, "a replay of its listing differed from eager")


class Router:
    """The calls of one function whose sizes change.

    1. `note_warm_up` learns from the dispatcher's warm-ups whether the function could be listed.
    2. `takes_over` is offered each call that has no graph, and takes families that keep changing.
    3. `call` replays those. A path's first call is watched and surveyed, and one at another size
       is listed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        parameters: Parameters,
        report: Report,
        make_body: maker.BodyMaker | None,
    ) -> None:
        self.is_in_use = self.is_frozen = False
        self.policy = Policy(lambda: self._replays)
        self._function, self._options, self._parameters = function, options, parameters
        self._report, self._make_body = report, make_body
        uses_memory = options.static or options.pool or options.max_bytes
        if uses_memory or options.verify or options.buckets or options.split_ops:
            self._make_body = None
        self._place: Placement | None = None  # once a warm-up has shown that it could be listed
        self._families: dict[Hashable, Family] = {}
        self._ground = Ground(makes_host_calls=False)
        self._slots: list[Slot] = []  # the growing state that is not among its arguments
        self._closed: dict[int, Any] = {}  # the arguments that are state too
        self._grows, self._replays = False, 0
        self._lock = threading.RLock()

    def routines(self) -> list[Routine]:
        return [each for family in list(self._families.values()) for each in family.routines]

    def freeze(self) -> None:
        self.is_frozen = True
        for each in self.routines():
            if isinstance(each.graphs, SizeGraphs):
                each.graphs.may_capture = False
            else:
                each.graphs.freeze()

    def note_warm_up(self, done: WarmUp, place: Placement) -> None:
        if not (self._make_body and place.backend.semantics.lists_calls) or self.is_in_use:
            return
        is_fit = not objection(done) and done.findings.operators >= thresholds.LEAST_LISTED
        self._place = place if is_fit else None
        self._grows = is_fit and (done.has_grown or bool(growing_slots(done, place.backend)))

    def takes_over(self, args: tuple[Any, ...], kwargs: dict[str, Any], place: Placement) -> bool:
        """Note a call that has no graph, and return whether its family is now this one's."""
        if place != self._place or self.is_frozen:
            return False
        if (sample := self._sample(args, kwargs)).family is None:
            return False
        family = self._family_of(sample)
        if family.is_taken:  # and `call` has passed it on
            return False
        family.note_sizes(sample.sizes())
        family.is_taken = self._grows or family.keeps_changing
        family.calls = 0 if self._grows else thresholds.CALLS_BEFORE_LISTING
        self.is_in_use |= family.is_taken
        return family.is_taken

    def _sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
        assert self._place
        names, semantics = self._parameters.names(len(args)), self._place.backend.semantics
        return Sample(args, kwargs, names, self._slots, self._closed.keys(), semantics)

    def _family_of(self, sample: Sample) -> Family:
        families, key = self._families, sample.family
        if key not in families:
            forget = partial(_forget, weakref.ref(self), key)
            watchers = [
                weakref.ref(each, forget) if type(each).__weakrefoffset__ else each
                for each in sample.objects
            ]
            families[key] = Family(watchers)
            if len(families) > thresholds.MOST_FAMILIES:
                families.pop(min(families, key=lambda each: bool(families[each].routines)), None)
        return families.get(key) or Family([])

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], eagerly: EagerCaller) -> Any:
        """Make a call of a family that it has taken. Return `PASSED` for any other."""
        assert self._place
        if nesting.depth or current_capture() or placement.must_inline(self._place):
            return PASSED
        if not self._slots:
            return self._call(args, kwargs, eagerly)
        with self._lock:  # one call at a time reads the slots and writes them back
            return self._call(args, kwargs, eagerly)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], eagerly: EagerCaller) -> Any:
        sample = self._sample(args, kwargs)
        family = self._families.get(sample.family)
        if not (family and family.is_taken):
            return PASSED
        for routine in family.routines:
            if isinstance(routine.graphs, SizeGraphs) and _is_promoted(family, sample):
                return PASSED
            result = self._replay(family, routine, sample)
            if result is UNCAPTURED:
                return self._eagerly(eagerly, _NEW_SIZE, sample, routine.graphs.policy)  # type: ignore[union-attr]
            if result is not MISSED:
                return result
        if family.is_given_up or self.is_frozen:
            return PASSED
        family.calls += 1
        if family.calls > thresholds.CALLS_BEFORE_LISTING and can_monitor():
            if family.surveyed and family.surveyed[2] == sample.sizes():  # they have settled
                return PASSED
            if self._lock.acquire(blocking=False):
                try:
                    if (result := self._advance(family, sample, eagerly)) is not PASSED:
                        return result
                finally:
                    self._lock.release()
        return self._eagerly(eagerly, _WAITING, sample, self.policy)

    def _eagerly(self, eagerly: EagerCaller, reason: str, sample: Sample, policy: Policy) -> Any:
        start = policy.clock()
        result = eagerly(reason, sample.args, sample.kwargs)
        policy.note_eager_call(policy.clock() - start)
        return result

    def _replay(self, family: Family, routine: Routine, sample: Sample) -> Any:
        guards, before = routine.guards, sample.state.copy()
        if not (self.is_frozen or guards.check()):
            if any(each.frees for each in guards.changes()):
                family.drop(routine)
            return MISSED
        if shared_with_state(sample.arguments, guards):
            return MISSED
        try:
            result = routine.run(sample.arguments.parts)
        except Exception as error:  # the eager call raises it again, if it is the function's
            log.info("%s drops a listing: %s", self._report.name, error)
            family.drop(routine)
            family.failures += 1
            return MISSED
        if result is MISSED or result is UNCAPTURED:
            return result
        if sample.slots:
            rebinding.write(sample.slots, list(sample.state.values()), (), before)
        if family.routines[:1] != [routine]:
            family.prefer(routine)
        if routine.has_replayed:
            self._replays += not isinstance(routine.graphs, SizeGraphs)
            self._report.listed_replays += 1
        else:
            self._report.eager_calls += 1
        return result

    # Making routines

    def _advance(self, family: Family, sample: Sample, eagerly: EagerCaller) -> Any:
        """Take a family a step towards a routine, if the policy allows. Otherwise give `PASSED`."""
        assert self._place
        self.policy.is_modelled |= self._place.has_modelled_costs
        if self.policy.delay(case := id(family), is_new=False):
            return PASSED
        try:
            subject = self._subject(sample)
        except Refusal as refused:
            self._note_failure(family, refused.fallback)
            return PASSED
        known: list[tuple[Survey, GuardSet, Routine | None]]
        known = [(each.survey, each.guards, each) for each in family.routines]
        known = [(*family.surveyed[:2], None)] if family.surveyed else known
        with shield:
            for survey, guards, narrower in [each for each in known if each[1].check()]:
                with self.policy.attempt(Attempt.CAPTURE, case):
                    listed = list_call(subject, sample.arguments, guards, survey)
                    if listed is not OTHER_PATH:
                        family.surveyed = None
                        return self._build(family, sample, listed, narrower, eagerly)
            with self.policy.attempt(Attempt.WARM_UP, case):
                return self._survey(family, sample, subject)

    def _subject(self, sample: Sample) -> Subject:
        assert self._place
        call, carried = Call(sample.arguments, ()), Carried((), sample.slots)
        roots = roots_of(self._report.name, self._function, call, self._options, carried)
        return Subject(
            self._function, call, self._place, roots, self._options, carried, self._ground
        )

    def _survey(self, family: Family, sample: Sample, subject: Subject) -> Any:
        """Make the call, watched. If it is pure, run it again to note its path and its layouts."""
        before, sizes = sample.arguments.with_leaves(sample.arguments.leaves), sample.sizes()
        self._report.eager_calls += 1
        done = warm_up(subject, sample.arguments, Usage(), ())
        family.failures += bool(family.surveyed)  # two paths in a row, which may never end
        family.surveyed = None
        if shared := shared_with_state(sample.arguments, done.guards):
            self._note_failure(family, _SHARED)
            if len(self._closed) < thresholds.MOST_FAMILIES:  # those start a family of their own
                self._closed |= {id(each): each for each in shared}
        elif slots := growing_slots(done, subject.place.backend):
            self._carry(slots, done.guards)
        elif fallback := objection(done) or done.fault:
            self._note_failure(family, fallback, is_final=bool(objection(done)))
        elif isinstance(listed := list_call(subject, before, done.guards, None), Fallback):
            self._note_failure(family, listed, is_final=not listed.may_pass)
        else:
            family.surveyed = listed.survey, listed.guards, sizes
        return done.result

    def _carry(self, slots: list[Slot], guards: GuardSet) -> None:
        """Pass growing state with each call. Every key changes, so the routines go."""
        reached = {id(each.namespace) for each in guards.namespaces} | guards.ids.keys()
        kept = [e for e in self._slots if id(e.holder) in reached or not isinstance(e.holder, dict)]
        self._slots, self._grows = Carried((), [*kept, *slots]).slots, True
        self._families.clear()
        if kept:
            self.policy.note_setback()

    def _build(
        self,
        family: Family,
        sample: Sample,
        listed: Listed | Fallback,
        narrower: Routine | None,
        eagerly: EagerCaller,
    ) -> Any:
        """Make a routine and then the call, eagerly. Keep the routine if the two agree."""
        assert self._place and self._make_body
        made = listed if isinstance(listed, Fallback) else self._captured(listed, sample, narrower)
        if isinstance(made, Fallback):
            self._note_failure(family, made, is_final=not (made.may_pass or family.routines))
            return PASSED
        routine, replayed, copy = made
        with inline():
            result = eagerly(
                "it is compared with a replay of its listing", sample.args, sample.kwargs
            )
        state = {REBOUND: {each.path: each.get() for each in sample.slots}} if sample.slots else {}
        ours, theirs = (
            (result, sample.args, sample.kwargs | state),
            (replayed, copy.args, copy.kwargs),
        )
        closed = routine.guards.ids.keys() | sample.arguments.closed
        if not maker.are_alike(ours, theirs, closed, self._place.backend.semantics):
            self._note_failure(family, _DIFFERS, is_final=True)
            return result
        if extension := native.load()[0]:
            install_guards(extension, routine.guards)
        if narrower and changes_in(routine.survey) > changes_in(narrower.survey):
            family.drop(narrower)  # or else the two take different branches
        family.prefer(routine)
        family.calls = thresholds.CALLS_BEFORE_LISTING - thresholds.MISSES_BEFORE_LISTING
        self._report.captures += not isinstance(routine.graphs, SizeGraphs)
        self.policy.note_capture(id(family))
        self.policy.note_reuse()
        return result

    def _captured(
        self, listed: Listed, sample: Sample, narrower: Routine | None
    ) -> tuple[Routine, Any, Any] | Fallback:
        assert self._place and self._make_body
        # A size that changes only now and then, as a prompt's length does, may well be pinned.
        listed = listed._replace(pin=None) if narrower else listed
        routine = maker.routine_of(
            listed, self._place, self._options, self._report, self._make_body
        )
        if isinstance(routine, Fallback):
            return routine
        try:
            first = maker.first_replay(routine, sample.arguments)
        except Exception as error:
            return Fallback(Code.CAPTURE, f"its listing cannot be captured: {error}")
        return first if isinstance(first, Fallback) else (routine, *first)

    def _note_failure(self, family: Family, fallback: Fallback, is_final: bool = True) -> None:
        family.failures += thresholds.MOST_FAILURES if is_final else 1
        self._report.count(f"its sizes change, and {fallback.summary}")
        log.info("%s has no listing: %s", self._report.name, fallback)
        if family.is_given_up:
            self.policy.note_failure(id(family))


def _is_promoted(family: Family, sample: Sample) -> bool:
    """Count a call, and return whether its size is common enough to deserve a native launcher."""
    family.note_sizes(sizes := sample.sizes())
    is_plain = not (sample.slots or sample.arguments.records())
    return is_plain and family.sizes[sizes] > thresholds.REPLAYS_BEFORE_PROMOTION


def _forget(router: weakref.ref[Router], key: Hashable, _: object) -> None:
    with suppress(AttributeError):  # the router has gone first
        router()._families.pop(key, None)  # type: ignore[union-attr]
