"""Takes a family from its first watched call to a routine, or gives it up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unigraph.collector import collector_paused
from unigraph.interrupts import shield
from unigraph.runner.cache.install import install_guards
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.ground import Ground
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.nesting import inline
from unigraph.runner.options import Options
from unigraph.runner.policy import Attempt, Policy, Work, thresholds
from unigraph.runner.record.subject import Subject, roots_of
from unigraph.runner.record.warmup import warm_up
from unigraph.runner.replay import native
from unigraph.runner.signature.call import Call
from unigraph.runner.sizes import maker
from unigraph.runner.sizes.dry_run import Listed, list_call
from unigraph.runner.sizes.eligibility import (
    growing_slots,
    objection,
    shares_with_state,
    writes_older,
)
from unigraph.runner.sizes.families import Families, Family, Surveyed
from unigraph.runner.sizes.lister import OTHER_PATH, Survey
from unigraph.runner.sizes.routine import Routine
from unigraph.runner.sizes.sample import Sample
from unigraph.runner.sizes.steady_graph import BodyMaker
from unigraph.runner.state.gradients import Carried
from unigraph.runner.stats import Report, log

PASSED: Any = object()
"""The call has not been made, and is left to the caller."""
EagerCaller = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]
"""Makes a plain call of the function, and counts it under a reason."""

_COMPARED = "it is compared with a replay of its listing"
_SHARED = Fallback(Code.STATE, "an argument is also a part of its state")
_DIFFERS = Fallback(Code.MISMATCH, "a replay of its listing differed from eager")
_NO_PATH_RECURS = Fallback(Code.UNFORESEEN, "it goes another way at each size")


class RoutineBuilder:
    """Makes one function's routines: it surveys a path's first call, and lists a later one."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        report: Report,
        policy: Policy,
        families: Families,
        make_body: BodyMaker,
    ) -> None:
        self._function, self._options, self._report = function, options, report
        self._policy, self._families, self._make_body = policy, families, make_body
        self._place, self._ground = families.place, Ground(makes_host_calls=False)

    def advance(self, family: Family, sample: Sample, eagerly: EagerCaller) -> Any:
        """Make a call as a step towards a routine, if the policy allows. Else give `PASSED`."""
        policy, case = self._policy, id(family)
        policy.is_modelled |= self._place.has_modelled_costs
        if policy.delay(case, is_new=False):
            return PASSED
        try:
            subject = self._subject(sample)
        except Refusal as refused:
            self._note_failure(family, refused.fallback)
            return PASSED
        with shield, collector_paused():  # a model's walks would set off several full collections
            for survey, guards, narrower in _known_paths(family):
                with policy.attempt(Attempt.CAPTURE, case):
                    listed = list_call(subject, sample.arguments, guards, survey)
                    if listed is not OTHER_PATH and survey is None:
                        self._note_survey(family, listed, sample.sizes)
                        return PASSED
                    if listed is not OTHER_PATH:
                        family.surveyed = None
                        del subject  # which holds the arguments' arrays
                        return self._build(family, sample, listed, narrower, eagerly)
            with policy.attempt(Attempt.WARM_UP, case) as work:
                return self._survey(family, sample, subject, work)

    def _subject(self, sample: Sample) -> Subject:
        call, carried = Call(sample.arguments, (), traced=sample.sealed), Carried((), sample.slots)
        function, options = self._function, self._options
        roots = roots_of(self._report.name, function, call, options, carried)
        return Subject(function, call, self._place, roots, options, carried, self._ground)

    def _survey(self, family: Family, sample: Sample, subject: Subject, work: Work) -> Any:
        """Make the call, watched. Then run it again, to note its path and its layouts.

        One that has written its state cannot be repeated, so that is left to its next call.
        """
        before, sizes = sample.arguments.with_leaves(sample.arguments.leaves), sample.sizes
        self._report.eager_calls += 1
        done = warm_up(subject, sample.arguments, Usage(), ())
        work.operators = done.findings.operators
        counters = list(done.findings.rebound) if self._families.counts_numbers else []
        if family.surveyed:
            family.surveyed = None
            self._note_failure(family, _NO_PATH_RECURS, is_final=False)
        if shares_with_state(sample.parts, done.guards):
            self._note_failure(family, _SHARED, is_final=False)
        elif slots := growing_slots(done, self._place.backend) or counters:
            if sample.slots:  # state that keeps moving must not be chased for free
                self._policy.note_setback()
            self._families.carry(slots, done.guards)
        elif fallback := objection(done):
            self._note_failure(family, fallback)
        elif fallback := done.fault:
            self._note_failure(family, fallback, is_final=False)
        elif writes_older(done, sample.arguments.leaves, self._place.backend.semantics):
            family.surveyed = Surveyed(None, done.guards, None)
        else:
            self._note_survey(family, list_call(subject, before, done.guards, None), sizes)
        return done.result

    def _note_survey(self, family: Family, listed: Listed | Fallback, sizes: int) -> None:
        if isinstance(listed, Fallback):
            family.surveyed = None
            self._note_failure(family, listed, is_final=not listed.may_pass)
        else:
            family.surveyed = Surveyed(listed.survey, listed.guards, sizes)

    def _build(
        self,
        family: Family,
        sample: Sample,
        listed: Listed | Fallback,
        narrower: Routine | None,
        eagerly: EagerCaller,
    ) -> Any:
        """Make a routine and then the call, eagerly. Keep the routine if the two agree."""
        if narrower and isinstance(listed, Listed):
            listed = listed._replace(pin=None)  # a size that seldom changes may well be pinned
        trial = listed if isinstance(listed, Fallback) else self._trial(listed, sample)
        if isinstance(trial, Fallback):
            self._note_failure(family, trial, is_final=not (trial.may_pass or family.routines))
            return PASSED
        sample.release()
        with inline():
            result = eagerly(_COMPARED, sample.args, sample.kwargs)
        try:
            agrees = trial.agrees_with(result, sample, self._place.backend.semantics)
        except Exception as error:  # as for want of memory; the call's result must not be lost
            self._note_failure(family, Fallback(Code.LIMIT, f"it cannot be compared: {error}"))
            return result
        if not agrees:
            self._note_failure(family, _DIFFERS)
            return result
        routine = trial.routine
        if extension := native.load()[0]:
            install_guards(extension, routine.guards)
        # The new routine covers a narrower one's sizes, but would have to capture each again.
        if narrower and routine.is_steady and routine.changes > narrower.changes:
            family.drop(narrower)
        self._families.add_routine(family, routine)
        self._report.captures += routine.is_steady
        self._policy.note_capture(id(family))
        self._policy.note_reuse()
        return result

    def _trial(self, listed: Listed, sample: Sample) -> maker.Trial | Fallback:
        routine = maker.routine_of(
            listed, self._place, self._options, self._report, self._make_body
        )
        if isinstance(routine, Fallback):
            return routine
        try:
            return maker.trial_of(routine, sample.arguments)
        except Exception as error:
            return Fallback(Code.CAPTURE, f"its listing cannot be captured: {error}")

    def _note_failure(self, family: Family, fallback: Fallback, is_final: bool = True) -> None:
        family.failures += thresholds.MOST_FAILURES if is_final else 1
        self._report.count(f"its sizes change, and {fallback.summary}")
        log.info("%s has no listing: %s", self._report.name, fallback)
        if family.is_given_up:
            self._policy.note_failure(id(family))


def _known_paths(family: Family) -> list[tuple[Survey | None, GuardSet, Routine | None]]:
    """Return the surveys that a call might follow, each with its guards and any routine."""
    known: list[tuple[Survey | None, GuardSet, Routine | None]]
    widest_first = sorted(family.routines, key=lambda each: -each.changes)
    known = [(each.survey, each.guards, each) for each in widest_first]
    if family.surveyed:
        known = [(family.surveyed.survey, family.surveyed.guards, None)]
    return [each for each in known if each[1].check()]
